//! The messages of collectives: an envelope, then the payload.
//!
//! A receiver knows what it expects, reads just that much, straight into place, and compares the
//! envelopes. Only a long payload may come [compressed](super::compression), so the receiver reads
//! its header first.

use super::compression::{Decoder, Encoder, Stride, Width};
use super::{ConnectionManager, Link, Socket, Traffic};
use rsccl_core::schedule::{Envelope, Fault, PackedSignature, Span, Step};
use rsccl_core::{Compression, DType, Rank};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

/// An envelope as little-endian words, then whether the payload is in pieces, padded to a cache line.
/// The kernel copies a payload up to twice as slowly when the header shifts it by part of a line.
type Header = [u64; 8];
const HEADER: usize = size_of::<Header>();

pub struct Messages {
    rank: Rank,
    connections: Arc<ConnectionManager>,
    compression: Compression,
    peers: BTreeMap<Rank, Peer>,
    /// The peers for which anything is queued.
    busy: Vec<Rank>,
}

#[derive(Default)]
struct Peer {
    socket: Option<Socket>,
    sends: Queue,
    receives: Queue,
    encoder: Encoder,
    decoder: Decoder,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    /// How much of the first message has passed, its header included.
    passed: usize,
}

struct Message {
    envelope: Envelope,
    header: Header,
    payload: Span,
    framing: Framing,
}

/// How a payload follows its header.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Framing {
    Whole,
    /// The header will say.
    Unknown,
    Encoded(Width),
    Decoded,
}

impl Messages {
    pub fn new(rank: Rank, connections: Arc<ConnectionManager>, compression: Compression) -> Self {
        Self { rank, connections, compression, peers: BTreeMap::new(), busy: Vec::new() }
    }

    pub fn send(&mut self, peer: Rank, envelope: Envelope, addr: usize, dtype: DType) {
        let Peer { socket, sends, encoder, .. } = self.peer(peer);
        let width = encoder.plan(socket.as_ref(), dtype, envelope.bytes as usize);
        sends.push(envelope, addr, width.map_or(Framing::Whole, Framing::Encoded));
    }

    pub fn receive(&mut self, peer: Rank, envelope: Envelope, addr: usize) {
        let is_whole =
            self.compression == Compression::Off || envelope.bytes < Encoder::SHORTEST as u64;
        let framing = if is_whole { Framing::Whole } else { Framing::Unknown };
        self.peer(peer).receives.push(envelope, addr, framing);
    }

    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    pub fn waiting_for(&self) -> impl Iterator<Item = Rank> {
        self.busy.iter().copied()
    }

    /// Gives every busy socket one turn, and returns how many bytes moved.
    ///
    /// # Safety
    /// The queued payloads are valid.
    pub unsafe fn advance(&mut self, before_sleep: bool) -> Result<usize, Box<Fault>> {
        let mut moved = 0;
        for index in (0..self.busy.len()).rev() {
            let rank = self.busy[index];
            let peer = self.peers.get_mut(&rank).expect("a busy peer is known");
            if peer.socket.is_none() {
                let link = self.connections.link(Link::Collectives(rank), self.rank < rank);
                peer.socket = link.map_err(|detail| Fault::LinkLost(rank, detail))?;
            }
            let Peer { socket: Some(socket), sends, receives, encoder, decoder } = peer else {
                continue;
            };
            let lost = |cause: io::Error| Fault::LinkLost(rank, cause.to_string());
            if let Some((payload, Framing::Encoded(width))) = sends.in_pieces() {
                // SAFETY: the caller vouches for the payloads.
                let stride = unsafe { encoder.write(socket, payload, width) }.map_err(lost)?;
                moved += sends.pass_pieces(stride);
            } else if !sends.is_empty() {
                // SAFETY: as above, and the headers are the queue's.
                let bytes =
                    sends.with_spans(|spans| unsafe { socket.write(spans) }).map_err(lost)?;
                sends.pass(bytes, |_| Ok(()))?;
                moved += bytes;
            }
            if let Some((payload, _)) = receives.in_pieces() {
                // SAFETY: as above.
                let stride = unsafe { decoder.read(socket, payload) }.map_err(lost)?;
                moved += receives.pass_pieces(stride);
            } else if !receives.is_empty() {
                // SAFETY: as above.
                let bytes =
                    receives.with_spans(|spans| unsafe { socket.read(spans) }).map_err(lost)?;
                receives.pass(bytes, |message| message.check(self.rank, rank))?;
                moved += bytes;
            }
            if peer.is_idle() {
                self.busy.swap_remove(index);
            } else if let (true, Some(socket)) = (before_sleep, &peer.socket) {
                socket.watch(
                    Traffic::Collectives,
                    !peer.receives.is_empty(),
                    !peer.sends.is_empty(),
                );
            }
        }
        Ok(moved)
    }

    fn peer(&mut self, rank: Rank) -> &mut Peer {
        let fresh = || Peer { encoder: Encoder::new(self.compression), ..Peer::default() };
        let peer = self.peers.entry(rank).or_insert_with(fresh);
        if peer.is_idle() {
            self.busy.push(rank);
        }
        peer
    }
}

impl Peer {
    fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }
}

impl Queue {
    fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    fn push(&mut self, envelope: Envelope, addr: usize, framing: Framing) {
        let Envelope { signature: PackedSignature([codes, count, splits]), bytes } = envelope;
        let is_in_pieces = matches!(framing, Framing::Encoded(_)).into();
        let header = [codes, count, splits, bytes, is_in_pieces, 0, 0, 0].map(u64::to_le);
        self.messages.push_back(Message {
            envelope,
            header,
            payload: Span { addr, len: bytes as _ },
            framing,
        });
    }

    /// The payload that is next on the wire, if it travels in pieces.
    fn in_pieces(&self) -> Option<(Span, Framing)> {
        let first = self.messages.front().filter(|_| self.passed == HEADER)?;
        (first.framing != Framing::Whole).then_some((first.payload, first.framing))
    }

    fn pass_pieces(&mut self, stride: Stride) -> usize {
        if stride.is_last {
            self.messages.pop_front();
            self.passed = 0;
        }
        stride.bytes
    }

    /// Calls `transfer` with what is next on the wire, up to any payload that may be in pieces.
    fn with_spans<R>(&mut self, transfer: impl FnOnce(&[Span]) -> R) -> R {
        let (mut spans, mut skip) = ([Span::EMPTY; Socket::MAX_SPANS], self.passed);
        let mut used = 0;
        for (pair, message) in spans.chunks_exact_mut(2).zip(&mut self.messages) {
            let header = Span { addr: &raw mut message.header as usize, len: HEADER };
            pair[0] = header.window(skip, usize::MAX);
            used += 2;
            if message.framing != Framing::Whole {
                break;
            }
            pair[1] = message.payload.window(skip.saturating_sub(HEADER), usize::MAX);
            skip = 0;
        }
        transfer(&spans[..used])
    }

    /// Notes that `bytes` have passed, and shows `check` each message whose header has.
    fn pass(&mut self, bytes: usize, check: impl Fn(&mut Message) -> Step) -> Step {
        self.passed += bytes;
        while let Some(message) = self.messages.front_mut().filter(|_| self.passed >= HEADER) {
            check(message)?;
            let Some(beyond) = self.passed.checked_sub(HEADER + message.payload.len) else { break };
            self.passed = beyond;
            self.messages.pop_front();
        }
        Ok(())
    }
}

impl Message {
    /// Compares the header that has come with the envelope, and takes the framing from it.
    fn check(&mut self, receiver: Rank, sender: Rank) -> Step {
        let [codes, count, splits, bytes, is_in_pieces, ..] = self.header.map(u64::from_le);
        self.envelope.check(
            receiver,
            sender,
            Envelope { signature: PackedSignature([codes, count, splits]), bytes },
        )?;
        self.framing = match (is_in_pieces, self.framing) {
            (0, _) => Framing::Whole,
            (1, Framing::Unknown) => Framing::Decoded,
            _ => return Err(Fault::LinkLost(sender, "it sent a malformed message".into()).into()),
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rsccl_core::{Op, Signature};

    /// Moves at most `limit` bytes from the front of one queue to the front of the other.
    fn relay(sends: &mut Queue, receives: &mut Queue, limit: usize, flip: Option<usize>) -> Step {
        let addresses = |spans: &[Span]| -> Vec<usize> {
            spans.iter().flat_map(|span| span.addr..span.addr + span.len).take(limit).collect()
        };
        let (from, to) = (sends.with_spans(addresses), receives.with_spans(addresses));
        for (index, (&from, &to)) in from.iter().zip(&to).enumerate() {
            // SAFETY: both addresses lie in live headers or payloads.
            unsafe { *(to as *mut u8) = *(from as *const u8) ^ u8::from(flip == Some(index)) };
        }
        sends.pass(from.len().min(to.len()), |_| Ok(()))?;
        receives.pass(from.len().min(to.len()), |message| message.check(0, 1))
    }

    fn queue(payloads: &mut [Vec<u8>]) -> Queue {
        let (mut queue, signature) =
            (Queue::default(), PackedSignature::of(&Signature::of(&Op::barrier())));
        for payload in payloads {
            queue.push(
                Envelope { signature, bytes: payload.len() as u64 },
                payload.as_mut_ptr() as _,
                Framing::Whole,
            );
        }
        queue
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_fragmentation(
            mut sent in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..80), 1..20),
            limits in prop::collection::vec(1..300usize, 1..10),
        ) {
            let mut received: Vec<_> = sent.iter().map(|payload| vec![0; payload.len()]).collect();
            let (mut sends, mut receives) = (queue(&mut sent), queue(&mut received));
            for &limit in limits.iter().cycle() {
                prop_assert_eq!(relay(&mut sends, &mut receives, limit, None), Ok(()));
                if receives.is_empty() {
                    break;
                }
            }
            prop_assert_eq!(sent, received);
        }

        #[test]
        fn no_changed_envelope_is_accepted(flip in 0..=size_of::<Envelope>(), len in 0..50usize) {
            let (mut sent, mut received) = ([vec![1; len]], [vec![0; len]]);
            let (mut sends, mut receives) = (queue(&mut sent), queue(&mut received));
            prop_assert!(relay(&mut sends, &mut receives, HEADER, Some(flip)).is_err());
        }
    }
}
