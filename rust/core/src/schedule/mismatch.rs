//! How calls are compared, and the sentences that report a difference.

use super::{Fault, Step};
use crate::{AlgorithmName, Codec, DType, Error, ErrorKind, Kind, Rank, ReduceOp, Signature};

/// A collective's [`Signature`], packed to fit beside a flag in one cache line. No call on the
/// CPU names an algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PackedSignature(pub [u64; 3]);

impl PackedSignature {
    #[inline]
    pub fn of(call: &Signature) -> Self {
        let root = call.peer.map_or(0, |root| u64::from(root) + 1);
        let codes = call.kind as u64 | (call.dtype as u64) << 8 | (call.reduce as u64) << 16;
        Self([codes | (call.codec as u64) << 24 | root << 32, call.count, call.splits])
    }

    /// The signature, unless the words came from a peer and spell none.
    pub fn unpack(self) -> Option<Signature> {
        let [codes, count, splits] = self.0;
        let code = |shift: u32| usize::from((codes >> shift) as u8);
        Some(Signature {
            kind: *Kind::ALL.get(code(0))?,
            dtype: *DType::ALL.get(code(8))?,
            reduce: *ReduceOp::ALL.get(code(16))?,
            algorithm: AlgorithmName::AUTO,
            codec: Codec::from_repr((codes >> 24) as u8)?,
            peer: ((codes >> 32) as u32).checked_sub(1),
            tag: 0,
            count,
            splits,
        })
    }
}

/// What both ends know of a transfer within a collective, if they made the same call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub signature: PackedSignature,
    pub bytes: u64,
}

impl Envelope {
    /// Compares what `receiver` expects with what `sender` `sent`.
    #[inline]
    pub fn check(self, receiver: Rank, sender: Rank, sent: Self) -> Step {
        if self == sent { Ok(()) } else { Err(self.difference(receiver, sender, sent)) }
    }

    #[cold]
    fn difference(self, receiver: Rank, sender: Rank, sent: Self) -> Box<Fault> {
        Box::new(match (self.signature.unpack(), sent.signature.unpack()) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Fault::Mismatch(calls_differ((receiver, ours), (sender, theirs)))
            }
            (Some(call), Some(_)) if self.signature == sent.signature => {
                let elements = |bytes| bytes / call.dtype.size() as u64;
                let message = format_args!(
                    "ranks disagree about the sizes in {call}: rank {sender} sends {} elements \
                     to rank {receiver}, but rank {receiver} expects {} from rank {sender}",
                    elements(sent.bytes),
                    elements(self.bytes),
                );
                Fault::Mismatch(Error::new(ErrorKind::Mismatch, message))
            }
            _ => Fault::LinkLost(sender, "it sent a malformed message".into()),
        })
    }
}

/// The error for two calls that should have matched. It reads the same from either side.
#[cold]
pub fn calls_differ(one: (Rank, Signature), other: (Rank, Signature)) -> Error {
    let (first, second) = if one.0 <= other.0 { (one, other) } else { (other, one) };
    let message = format_args!(
        "ranks disagree: rank {} called {}, but rank {} called {}",
        first.0, first.1, second.0, second.1
    );
    Error::new(ErrorKind::Mismatch, message)
}
