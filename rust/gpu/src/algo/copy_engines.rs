//! The GPU's copy engines move the bytes, so that its multiprocessors stay free.
//!
//! A rank copies a piece into its staging space while it copies the piece before out of its peers'.
//! Between two pieces, a kernel of one warp meets the peers.

use super::algorithm::{Algorithm, objection_to_queues};
use super::direct::Direct;
use super::launcher::Launcher;
use crate::bootstrap::{Member, MemoryKind};
use rsccl_core::{Buffer, Kind, Op, Rank, Result, stamp_with};

/// The first piece and the last have nothing to overlap with.
const LARGEST_PIECE: usize = 4 << 20;

pub struct CopyEngines;

impl Algorithm for CopyEngines {
    fn names(&self) -> &'static [&'static str] {
        &["copy_engines"]
    }

    fn objection(&self, op: &Op, size: usize) -> Option<&'static str> {
        match op.kind.reduces() || op.kind.is_point_to_point() {
            true => Some("it takes the collectives that reduce nothing"),
            false => objection_to_queues(op, size),
        }
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn link_bytes(&self, op: &Op, size: usize, memory: MemoryKind) -> Option<usize> {
        Direct.link_bytes(op, size, memory)
    }

    fn launch(&self, launcher: &Launcher, op: &Op, _: Option<usize>) -> Result<()> {
        let Member { device, rank, size, .. } = launcher.member;
        let (peer, main, stamp) = (launcher.peer(), launcher.stream, launcher.call.stamp());
        let (queues, (side, event)) = (&peer.link.queues, &peer.link.side);
        let is_published = matches!(op.kind, Kind::AllGather | Kind::Broadcast);
        let outboxes = if is_published { 1 } else { size };
        let piece = (queues.staging_bytes / 2 / outboxes / 4096 * 4096).min(LARGEST_PIECE);
        let staged = |sender: Rank, receiver: Rank, round: usize| {
            queues.staging(sender) + (2 * (receiver % outboxes) + round % 2) * piece
        };
        let bytes = |buffer: Buffer| buffer.bytes(op.dtype);
        let piece_of = |buffer: Buffer, round: usize| {
            (buffer.addr + round * piece, bytes(buffer).saturating_sub(round * piece).min(piece))
        };
        // Each starts with the next rank, so that no link has all readers at once.
        let peers = (1..size).map(|step| (rank + step) % size);
        let peers = peers.map(|peer| (peer, parts(op, rank, peer, size)));
        let rounds_with = |(sent, received)| bytes(sent).max(bytes(received)).div_ceil(piece);
        let rounds = peers.clone().map(|(_, parts)| rounds_with(parts)).max().unwrap_or(0);
        let meet = |round: usize| {
            let due = peers.clone().filter(|(_, parts)| round <= rounds_with(*parts));
            let stamp = |buffer| stamp_with(stamp, bytes(buffer) as u64);
            let stamps = due.map(|(peer, (sent, received))| (peer, stamp(sent), stamp(received)));
            queues.meet(main, peer.watch(), stamps)
        };
        let join = |first, then| {
            device.cuda.record(event.get(), first)?;
            device.cuda.wait(then, event.get())
        };

        for round in 0..=rounds {
            meet(round)?;
            join(main, side.get())?;
            for (receiver, (sent, _)) in peers.clone().take(outboxes) {
                let (from, bytes) = piece_of(sent, round);
                device.cuda.copy(side.get(), from, staged(rank, receiver, round), bytes)?;
            }
            if let Some(earlier) = round.checked_sub(1) {
                for (sender, (_, received)) in peers.clone() {
                    let (to, bytes) = piece_of(received, earlier);
                    launcher.copy(staged(sender, rank, earlier), to, bytes)?;
                }
            } else {
                let (input, output) = parts(op, rank, rank, size);
                launcher.copy(input.addr, output.addr, bytes(input))?;
            }
            join(side.get(), main)?;
        }
        // The first frees the staging space. A peer that was aborted there would go on copying into
        // it, so only the second proves that what this rank read was whole.
        meet(0).and_then(|()| meet(0))
    }
}

/// What `rank` sends to `peer`, and what it receives from it.
fn parts(op: &Op, rank: Rank, peer: Rank, size: usize) -> (Buffer, Buffer) {
    let (input, output) = (op.input.whole(), op.output.whole());
    let (input_part, output_part) =
        (|| op.input.part(peer, size, op.dtype), || op.output.part(peer, size, op.dtype));
    let (is_root, meets_root) = (op.peer == Some(rank), op.peer == Some(peer));
    let (sent, received) = match op.kind {
        Kind::Broadcast => (is_root.then_some(input), meets_root.then_some(output)),
        Kind::Gather => (meets_root.then_some(input), is_root.then(output_part)),
        Kind::Scatter => (is_root.then(input_part), meets_root.then_some(output)),
        Kind::AllGather => (Some(input), Some(output_part())),
        _ => (Some(input_part()), Some(output_part())),
    };
    (sent.unwrap_or_default(), received.unwrap_or_default())
}
