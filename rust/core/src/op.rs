//! The one descriptor that every call becomes.

use crate::{Algorithm, DType, Factor, ReduceOp};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A position within one group.
pub type Rank = usize;

/// An operation, with the buffers that it reads and writes.
///
/// "Per rank" means one part for each rank of the group (see [`Parts::part`]); parts may differ in
/// length. A side that is not listed is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Kind {
    /// Whole input, whole output.
    AllReduce,
    /// Whole input; whole output on the root. Other ranks' outputs are ignored and left alone.
    Reduce,
    /// Whole output; whole input on the root. Other ranks' inputs are ignored.
    Broadcast,
    /// Whole input, output per rank.
    AllGather,
    /// Whole input; output per rank on the root.
    Gather,
    /// Whole output; input per rank on the root.
    Scatter,
    /// Input per rank, whole output.
    ReduceScatter,
    /// Input per rank, output per rank.
    AllToAll,
    Barrier,
    /// Whole input.
    Send,
    /// Whole output.
    Recv,
}

impl Kind {
    /// Every kind, indexed by its discriminant.
    pub const ALL: &[Self] = {
        use Kind::*;
        &[
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            Gather,
            Scatter,
            ReduceScatter,
            AllToAll,
            Barrier,
            Send,
            Recv,
        ]
    };

    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Recv => "recv",
        }
    }

    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    pub const fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// `count` contiguous elements at `addr`, in host or GPU memory. An empty buffer may be null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    pub addr: usize,
    pub count: usize,
}

impl Buffer {
    pub const fn bytes(self, dtype: DType) -> usize {
        self.count * dtype.size()
    }

    /// The `count` elements that start `offset` elements in.
    pub const fn slice(self, offset: usize, count: usize, dtype: DType) -> Self {
        Self { addr: self.addr + offset * dtype.size(), count }
    }

    pub const fn overlaps(self, other: Self, dtype: DType) -> bool {
        self.count > 0
            && other.count > 0
            && self.addr < other.addr + other.bytes(dtype)
            && other.addr < self.addr + self.bytes(dtype)
    }
}

/// One side of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parts {
    /// One buffer. Where a part per rank is wanted, it divides evenly.
    Whole(Buffer),
    PerRank(Vec<Buffer>),
}

impl Default for Parts {
    fn default() -> Self {
        Self::Whole(Buffer::default())
    }
}

impl Parts {
    pub fn buffers(&self) -> &[Buffer] {
        match self {
            Self::Whole(buffer) => std::slice::from_ref(buffer),
            Self::PerRank(buffers) => buffers,
        }
    }

    /// The buffer of a side that [`Kind`] lists as whole.
    pub fn whole(&self) -> Buffer {
        self.buffers().first().copied().unwrap_or_default()
    }

    /// The part of `rank` among `size`, on a side that [`Kind`] lists as per rank.
    pub fn part(&self, rank: Rank, size: usize, dtype: DType) -> Buffer {
        match self {
            Self::Whole(buffer) => {
                let count = buffer.count / size;
                buffer.slice(rank * count, count, dtype)
            }
            Self::PerRank(buffers) => buffers[rank],
        }
    }

    pub fn count(&self) -> usize {
        self.buffers().iter().map(|buffer| buffer.count).sum()
    }
}

/// One call. Transports take it only after [`Op::validate`].
///
/// An output is either apart from every input or exactly in place: the same buffer as the input
/// that this rank contributes to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    pub kind: Kind,
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub factor: Factor,
    pub algorithm: Algorithm,
    /// A quantized all-reduce, out of place, replaces its input with what this rank's rounding lost.
    pub keeps_loss: bool,
    /// Where an all-reduce lies in memory that all ranks allocated together; zero elsewhere.
    /// The engine sets it.
    pub placement: u64,
    /// The root of a rooted collective, or the other end of a send or receive.
    /// A receive without one takes any source.
    pub peer: Option<Rank>,
    pub tag: i32,
    pub input: Parts,
    pub output: Parts,
}

impl Op {
    /// An operation with no buffers yet, to be filled in with struct update syntax.
    pub fn new(kind: Kind, dtype: DType) -> Self {
        Self {
            kind,
            dtype,
            reduce: ReduceOp::Sum,
            factor: Factor::Host(1.0),
            algorithm: Algorithm::Auto,
            keeps_loss: false,
            placement: 0,
            peer: None,
            tag: 0,
            input: Parts::default(),
            output: Parts::default(),
        }
    }

    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, DType::U8)
    }
}
