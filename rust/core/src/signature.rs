//! What ranks compare to learn whether they made the same call.

use crate::{AlgorithmName, Codec, DType, Kind, Op, Parts, Rank, ReduceOp};
use serde::{Deserialize, Serialize};
use std::fmt;

/// An operation without its addresses. Ranks that call a collective correctly get equal signatures.
///
/// The parts of a gather, scatter or all-to-all are known only to the two ranks that exchange them,
/// so those have no `count` here and are checked pair by pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub kind: Kind,
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub algorithm: AlgorithmName,
    pub codec: Codec,
    pub peer: Option<u32>,
    pub tag: i32,
    /// Elements on the larger side.
    pub count: u64,
    /// A digest of the parts' lengths where they are uneven, the operation's placement, or the width
    /// of its norm.
    pub splits: u64,
}

impl Signature {
    #[inline(always)]
    pub fn of(op: &Op) -> Self {
        let (count, splits) = match op.kind {
            Kind::AllReduce => {
                (op.input.count(), op.epilogue.map_or(op.placement, |it| it.width as u64))
            }
            Kind::Send => (op.input.count(), op.placement),
            Kind::Recv => (op.output.count(), op.placement),
            Kind::Reduce => (op.input.count(), 0),
            Kind::Broadcast => (op.output.count(), 0),
            Kind::AllGather => (op.output.count(), digest(&op.output)),
            Kind::ReduceScatter => (op.input.count(), digest(&op.input)),
            Kind::Gather | Kind::Scatter | Kind::AllToAll | Kind::Barrier => (0, 0),
        };
        Self {
            kind: op.kind,
            dtype: op.dtype,
            reduce: if op.kind.reduces() { op.reduce } else { ReduceOp::Sum },
            algorithm: op.algorithm,
            codec: op.codec,
            peer: op.peer.map(|peer| peer as u32),
            tag: op.tag,
            count: count as u64,
            splits,
        }
    }

    /// A digest that is small enough to travel with the data.
    pub fn stamp(&self) -> u32 {
        let Self { kind, dtype, reduce, algorithm, codec, peer, tag, count, splits } = *self;
        let codes = u32::from_le_bytes([kind as u8, dtype as u8, reduce as u8, codec as u8]);
        let ends = u64::from(peer.unwrap_or(u32::MAX)) << 32 | u64::from(tag as u32);
        [algorithm.digest(), ends, count, splits].into_iter().fold(codes, stamp_with)
    }

    pub fn peer(&self) -> Option<Rank> {
        self.peer.map(|peer| peer as Rank)
    }
}

/// Adds `word` to a [stamp](Signature::stamp).
pub fn stamp_with(stamp: u32, word: u64) -> u32 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (word ^ (u64::from(stamp) + 1).wrapping_mul(ODD)).wrapping_mul(ODD);
    ((mixed ^ mixed >> 32).wrapping_mul(ODD) >> 32) as u32
}

fn digest(parts: &Parts) -> u64 {
    const FNV_PRIME: u64 = 0x100_0000_01b3;
    let buffers = parts.buffers();
    if buffers.iter().all(|buffer| buffer.count == buffers[0].count) {
        return 0;
    }
    buffers.iter().fold(1, |hash: u64, buffer| (hash ^ buffer.count as u64).wrapping_mul(FNV_PRIME))
        | 1 << 63
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Barrier => return f.write_str("barrier()"),
            Kind::Gather | Kind::Scatter | Kind::AllToAll => {
                write!(f, "{}({}", self.kind, self.dtype)?;
            }
            _ => write!(f, "{}({} x {}", self.kind, self.count, self.dtype)?,
        }
        if self.splits != 0 && self.kind.is_point_to_point() {
            write!(f, ", after {} collectives that send and receive", self.splits)?;
        } else if self.splits != 0 && self.splits >> 63 == 0 {
            write!(f, ", then a norm of rows of {}", self.splits)?;
        } else if self.splits != 0 {
            let what = if self.kind == Kind::AllReduce { "peer memory" } else { "uneven parts" };
            write!(f, ", {what} #{:04x}", self.splits & 0xffff)?;
        }
        if self.kind.reduces() {
            write!(f, ", {}", self.reduce)?;
        }
        if self.algorithm != AlgorithmName::AUTO {
            write!(f, ", {}", self.algorithm)?;
        }
        if self.codec != Codec::Plain {
            write!(f, ", {}", self.codec)?;
        }
        match (self.kind, self.peer) {
            (Kind::Send, Some(peer)) => write!(f, ", to rank {peer}, tag {}", self.tag)?,
            (Kind::Recv, Some(peer)) => write!(f, ", from rank {peer}, tag {}", self.tag)?,
            (Kind::Recv, None) => write!(f, ", from any rank, tag {}", self.tag)?,
            (_, Some(root)) => write!(f, ", root {root}")?,
            (_, None) => {}
        }
        f.write_str(")")
    }
}
