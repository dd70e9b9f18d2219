//! The ways to reduce that a caller can ask for by name.

use crate::{DType, Error, Kind, Op, ReduceOp, Result};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The most ranks whose GPU memory one kernel reaches.
pub const MOST_PEERS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Algorithm {
    #[default]
    Auto,
    Nccl,
    /// Partial sums pass from neighbour to neighbour, and then the results do.
    Ring,
    /// Each rank reads all its peers and sums.
    GatherSum,
    /// Each rank pushes flagged packets to all its peers, with no separate barrier.
    BroadcastSum,
    /// Each rank sums a slice and gives it to all.
    TwoShot,
    /// The lossy ones, which send narrow values with a scale for each block.
    Fp8,
    Int8,
    Int4,
}

impl Algorithm {
    /// Every algorithm, indexed by its discriminant.
    pub const ALL: &[Self] = {
        use Algorithm::*;
        &[Auto, Nccl, Ring, GatherSum, BroadcastSum, TwoShot, Fp8, Int8, Int4]
    };

    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Nccl => "nccl",
            Self::Ring => "ring",
            Self::GatherSum => "gather_sum",
            Self::BroadcastSum => "broadcast_sum",
            Self::TwoShot => "two_shot",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    pub const fn is_quantized(self) -> bool {
        matches!(self, Self::Fp8 | Self::Int8 | Self::Int4)
    }

    /// Whether it is one of the kernels that read and write the peers' GPU memory.
    pub const fn uses_peer_memory(self) -> bool {
        matches!(self, Self::Ring | Self::GatherSum | Self::BroadcastSum | Self::TwoShot)
    }

    /// Whether an element's bits depend only on that element's inputs, and so not on how tensors
    /// are bucketed.
    pub const fn is_deterministic(self) -> bool {
        matches!(self, Self::Auto | Self::GatherSum | Self::BroadcastSum | Self::TwoShot)
    }

    /// Why the algorithm cannot run `op` on `size` ranks, whatever the hardware.
    pub fn objection(self, op: &Op, size: usize, on_gpu: bool) -> Option<&'static str> {
        let scatters = self.is_quantized() && op.kind == Kind::ReduceScatter;
        Some(match self {
            Self::Auto => return None,
            _ if !on_gpu && !self.is_quantized() => "it is for CUDA tensors",
            Self::Nccl => return None,
            _ if op.kind != Kind::AllReduce && !scatters => "it is not for this operation",
            _ if !matches!(op.dtype, DType::F32 | DType::F16 | DType::BF16) => {
                "it takes float32, float16 and bfloat16"
            }
            _ if !matches!(op.reduce, ReduceOp::Sum | ReduceOp::Avg) => "it takes SUM and AVG",
            _ if self.uses_peer_memory() && size > MOST_PEERS => "it takes at most 8 ranks",
            _ => return None,
        })
    }

    /// The error for a call that the algorithm cannot serve.
    pub fn refusal(self, op: &Op, reason: impl fmt::Display) -> Error {
        Error::unsupported(format_args!("{}: \"{self}\" cannot serve this call: {reason}", op.kind))
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            Error::invalid(format_args!(
                "no algorithm is called {name:?}; use {}",
                names.join(", ")
            ))
        })
    }
}
