//! The one descriptor that every call becomes.

use crate::{AlgorithmName, Codec, DType, Factor, ReduceOp};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray, VariantNames};

/// A position within one group.
pub type Rank = usize;

/// An operation, with the buffers that it reads and writes.
///
/// "Per rank" means one part for each rank of the group (see [`Parts::part`]); parts may differ in
/// length. A side that is not listed is empty.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "snake_case")]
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
    /// No buffers.
    Barrier,
    /// Whole input.
    Send,
    /// Whole output.
    Recv,
}

impl Kind {
    /// Every kind, indexed by its discriminant.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// The name that torch gives the operation.
    pub const fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }

    /// Whether it combines the ranks' elements.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether one rank has a part of its own to play.
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether it is a send or a receive.
    pub const fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }
}

/// `count` contiguous elements at `addr`, in host or GPU memory. An empty buffer may be null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// Where it starts.
    pub addr: usize,
    /// Its length in elements.
    pub count: usize,
}

impl Buffer {
    /// Its length in bytes.
    pub const fn bytes(self, dtype: DType) -> usize {
        self.count * dtype.size()
    }

    /// The `count` elements that start `offset` elements in.
    pub const fn slice(self, offset: usize, count: usize, dtype: DType) -> Self {
        Self { addr: self.addr + offset * dtype.size(), count }
    }

    /// Whether the two share a byte.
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
    /// A buffer for each rank, in rank order.
    PerRank(Vec<Buffer>),
}

impl Default for Parts {
    fn default() -> Self {
        Self::Whole(Buffer::default())
    }
}

impl Parts {
    /// The one buffer, or each rank's.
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

    /// The elements of all parts.
    pub fn count(&self) -> usize {
        self.buffers().iter().map(|buffer| buffer.count).sum()
    }
}

/// What follows an all-reduce in the same call: `residual += sum`, and then the output is
/// `rms_norm(residual) * weight`, row by row. The operands have the operation's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RmsNorm {
    /// The address of as many elements as the output has.
    pub residual: usize,
    /// The address of one row.
    pub weight: usize,
    /// The elements in a row.
    pub width: usize,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// One call. Transports take it only after [`Op::validate`].
///
/// An output is either apart from every input or exactly in place: the same buffer as the input
/// that this rank contributes to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Op {
    /// What is done.
    pub kind: Kind,
    /// The type of the elements on both sides.
    pub dtype: DType,
    /// How elements combine, where the kind reduces.
    pub reduce: ReduceOp,
    /// The scale of a [`ReduceOp::PreMulSum`].
    pub factor: Factor,
    /// Who sends what to whom.
    pub algorithm: AlgorithmName,
    /// The algorithm is the group's and not the call's own, so it is skipped where it cannot run.
    /// The engine sets it.
    pub is_default_algorithm: bool,
    /// The form in which elements travel.
    pub codec: Codec,
    /// A quantized all-reduce, out of place, replaces its input with what this rank's rounding lost.
    pub keeps_loss: bool,
    /// What follows an all-reduce on a GPU.
    pub epilogue: Option<RmsNorm>,
    /// Where an all-reduce lies in memory that all ranks allocated together; zero elsewhere.
    /// For a send or receive on the link of a GPU's collectives, how many of those that are made of
    /// sends and receives came before it. The engine sets it.
    pub placement: u64,
    /// The root of a rooted collective, or the other end of a send or receive.
    /// A receive without one takes any source.
    pub peer: Option<Rank>,
    /// A send meets a receive that has the same one.
    pub tag: i32,
    /// What is read.
    pub input: Parts,
    /// What is written.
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
            algorithm: AlgorithmName::AUTO,
            is_default_algorithm: false,
            codec: Codec::Plain,
            keeps_loss: false,
            epilogue: None,
            placement: 0,
            peer: None,
            tag: 0,
            input: Parts::default(),
            output: Parts::default(),
        }
    }

    /// A barrier, which needs nothing filled in.
    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, DType::U8)
    }
}
