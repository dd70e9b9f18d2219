//! The stages among the ranks of one host, who go by their index there.

use super::stage::{Exchange, GRAIN, PARTIAL, Part, Stage, Transfer};
use crate::schedule::{Span, Topology};

/// Up to this many bytes from all of a host's ranks, one all-gather beats a send for each block.
const GATHERED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct Host<'a> {
    pub topology: &'a Topology,
    /// The pieces of a call use its halves in turn.
    pub workspace: Span,
}

impl Host<'_> {
    /// The bytes that a piece takes from each of a rank's `blocks`, which have up to `len`.
    pub fn piece(self, blocks: usize, len: usize, element: usize) -> usize {
        let each = blocks * (self.topology.widest() * element + PARTIAL);
        let most = self.workspace.len / 2 / each / GRAIN * GRAIN * element;
        let len = len.max(1);
        len.div_ceil(len.div_ceil(most)).next_multiple_of(GRAIN * element)
    }

    /// Has the rank that each of `blocks` names add it up over this host, and returns the stages
    /// with this rank's sums. The blocks have up to `stride` bytes, and may all lie in `whole`.
    pub fn sum(
        self,
        piece: usize,
        blocks: &[Transfer],
        whole: Option<Span>,
        stride: usize,
        element: usize,
    ) -> (Vec<Stage>, Vec<Span>) {
        let (members, half) = (self.topology.neighbours().len(), self.workspace.len / 2);
        let room = self.workspace.window(piece % 2 * half, half);
        // Sums are at most twice as wide as the terms, so each then fits half of the room.
        let is_short = |it: &Span| members > 1 && members * it.len <= GATHERED_BYTES.min(half / 4);
        match whole.filter(is_short) {
            Some(whole) => self.sum_whole(room, blocks, whole, element),
            None => self.sum_blocks(room, blocks, stride, element),
        }
    }

    /// Every rank gets all terms and adds them all.
    fn sum_whole(
        self,
        room: Span,
        blocks: &[Transfer],
        whole: Span,
        element: usize,
    ) -> (Vec<Stage>, Vec<Span>) {
        let (output, terms) = (room.addr, room.addr + room.len / 2);
        let stages = vec![
            Stage::HostGathers(vec![(whole.addr, Span { addr: terms, ..whole })]),
            Stage::HostSums { terms, stride: whole.len, own: vec![whole], output, step: room.len },
        ];
        let widened = |bytes| bytes / element * PARTIAL;
        let sum = |(_, it): &Transfer| Span {
            addr: output + widened(it.addr - whole.addr),
            len: widened(it.len),
        };
        (stages, blocks.iter().filter(|it| it.0 == self.topology.member()).map(sum).collect())
    }

    /// A rank gets only the terms of its own blocks.
    fn sum_blocks(
        self,
        room: Span,
        blocks: &[Transfer],
        stride: usize,
        element: usize,
    ) -> (Vec<Stage>, Vec<Span>) {
        let (me, members) = (self.topology.member(), self.topology.neighbours().len());
        let (mut exchange, mut own, mut sums) = (Exchange::default(), Vec::new(), Vec::new());
        let (terms, output) = (room.addr, room.addr + members * stride);
        let step = members * stride + stride / element * PARTIAL;
        for &(carrier, block) in blocks {
            if carrier != me {
                exchange.send(carrier, block);
                continue;
            }
            let offset = own.len() * step;
            for member in (0..members).filter(|member| *member != me) {
                exchange.receive(member, Span { addr: terms + offset + member * stride, ..block });
            }
            sums.push(Span { addr: output + offset, len: block.len / element * PARTIAL });
            own.push(block);
        }
        let mut stages = Vec::new();
        stages.extend((!exchange.is_empty()).then_some(Stage::HostExchange(exchange)));
        if own.iter().any(|block| block.len > 0) {
            stages.push(Stage::HostSums { terms, stride, own, output, step });
        }
        (stages, sums)
    }

    /// Gives all of the host's ranks the `parts`.
    pub fn spread(self, mut parts: &[Part], is_packed: bool) -> Vec<Stage> {
        let members = self.topology.neighbours().len();
        let (mut gathers, mut rest) = (Vec::new(), Vec::new());
        while let Some(first) = parts.first().filter(|_| members > 1) {
            let is_alike =
                |(member, it): (usize, &Part)| it.root == member && it.to.len == first.to.len;
            let row = parts.get(..members).filter(|row| row.iter().enumerate().all(is_alike));
            if is_packed && row.is_some() && first.to.len > 0 {
                gathers.push((parts[self.topology.member()].from, first.to));
                parts = &parts[members..];
            } else {
                rest.extend((first.to.len > 0).then_some(*first));
                parts = &parts[1..];
            }
        }
        let gathers = (!gathers.is_empty()).then_some(Stage::HostGathers(gathers));
        let broadcasts = (!rest.is_empty()).then_some(Stage::HostBroadcasts(rest));
        gathers.into_iter().chain(broadcasts).collect()
    }
}
