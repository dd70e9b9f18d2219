//! The descriptor and options whose shape is fixed, because programs spell out their fields and match
//! on their variants. Each converts to the type that the engine runs on, which is free to grow.

use crate::config::{Config, Membership};
use crate::group::Group;
use crate::method::Method;
use crate::submit::Call;
use crate::work::Work;
use rsccl_core::{
    DType, Error, Factor, Kind, Op as Operation, Parts, Rank, ReduceOp, Result, Store,
};
use rsccl_gpu::NcclConfig;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use strum::{Display, VariantArray, VariantNames};

/// An algorithm or a codec, from a closed list. [`Method`] keeps the two apart, and names any.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Algorithm {
    /// rsccl chooses.
    #[default]
    Auto,
    /// NCCL, even where one of rsccl's kernels would be chosen.
    Nccl,
    /// Partial sums pass from neighbour to neighbour, and then the results do.
    Ring,
    /// Each rank reads all its peers and sums.
    GatherSum,
    /// Each rank pushes flagged packets to all its peers, with no separate barrier.
    BroadcastSum,
    /// Each rank sums a slice and gives it to all.
    TwoShot,
    /// [`Codec::Fp8`](crate::Codec::Fp8).
    Fp8,
    /// [`Codec::Int8`](crate::Codec::Int8).
    Int8,
    /// [`Codec::Int4`](crate::Codec::Int4).
    Int4,
}

impl Algorithm {
    /// Every variant, indexed by its discriminant.
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    /// The word that asks for it.
    pub const fn name(self) -> &'static str {
        <Self as VariantNames>::VARIANTS[self as usize]
    }

    /// Whether it is a lossy codec.
    pub const fn is_quantized(self) -> bool {
        matches!(self, Self::Fp8 | Self::Int8 | Self::Int4)
    }

    /// Whether it is one of the kernels that read and write the peers' GPU memory.
    pub const fn uses_peer_memory(self) -> bool {
        matches!(self, Self::Ring | Self::GatherSum | Self::BroadcastSum | Self::TwoShot)
    }

    /// As [`Method::is_deterministic`].
    pub const fn is_deterministic(self) -> bool {
        matches!(self, Self::Auto | Self::GatherSum | Self::BroadcastSum | Self::TwoShot)
    }

    /// As [`Method::objection`].
    pub fn objection(self, op: &Op, size: usize, on_gpu: bool) -> Option<&'static str> {
        Method::from(self).objection(&Op { algorithm: self, ..op.clone() }.into(), size, on_gpu)
    }

    /// The error for a call that it cannot serve.
    pub fn refusal(self, op: &Op, reason: impl fmt::Display) -> Error {
        Operation::from(op.clone()).refusal(self, reason)
    }

    fn of(method: Method) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| Method::from(*known) == method)
    }
}

impl From<Algorithm> for Method {
    #[inline]
    fn from(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Auto => Self::default(),
            _ => algorithm.name().parse().expect("a released name is never dropped"),
        }
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let newer = || Error::invalid(format_args!("only a `Method` can name {word:?}"));
        Self::of(word.parse()?).ok_or_else(newer)
    }
}

/// An [`Operation`] that asks for an [`Algorithm`]. The other fields mean what they do there.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields are those of `Operation`")]
pub struct Op {
    pub kind: Kind,
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub factor: Factor,
    pub algorithm: Algorithm,
    pub keeps_loss: bool,
    pub placement: u64,
    pub peer: Option<Rank>,
    pub tag: i32,
    pub input: Parts,
    pub output: Parts,
}

impl Op {
    /// An operation with no buffers yet, to be filled in with struct update syntax.
    pub fn new(kind: Kind, dtype: DType) -> Self {
        Self::with(Operation::new(kind, dtype), Algorithm::Auto)
    }

    /// As [`Operation::barrier`].
    pub fn barrier() -> Self {
        Self::with(Operation::barrier(), Algorithm::Auto)
    }

    /// As [`Operation::validate`].
    pub fn validate(&mut self, rank: Rank, size: usize) -> Result<()> {
        let mut operation = Operation::from(self.clone());
        operation.validate(rank, size).map(|()| *self = Self::with(operation, self.algorithm))
    }

    /// As [`Operation::clobbers_input`].
    pub fn clobbers_input(&self, rank: Rank, size: usize) -> bool {
        Operation::from(self.clone()).clobbers_input(rank, size)
    }

    fn with(operation: Operation, algorithm: Algorithm) -> Self {
        let Operation {
            kind,
            dtype,
            reduce,
            factor,
            keeps_loss,
            placement,
            peer,
            tag,
            input,
            output,
            ..
        } = operation;
        Self {
            kind,
            dtype,
            reduce,
            factor,
            algorithm,
            keeps_loss,
            placement,
            peer,
            tag,
            input,
            output,
        }
    }
}

impl From<Op> for Operation {
    #[inline]
    fn from(op: Op) -> Self {
        let Method { algorithm, codec } = op.algorithm.into();
        let Op {
            kind, dtype, reduce, factor, keeps_loss, placement, peer, tag, input, output, ..
        } = op;
        Self {
            kind,
            dtype,
            reduce,
            factor,
            algorithm,
            is_default_algorithm: false,
            codec,
            keeps_loss,
            epilogue: None,
            placement,
            peer,
            tag,
            input,
            output,
        }
    }
}

/// The common settings of a group. [`Config`] has all.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For the GPU all-reduces that it can serve and that name none. By default, `RSCCL_ALGO`.
    pub algorithm: Option<Algorithm>,
    /// As [`Config::deterministic`].
    pub deterministic: bool,
    /// As [`Config::high_priority_stream`].
    pub high_priority_stream: bool,
    /// As [`Config::shared_memory_bytes`].
    pub shared_memory_bytes: Option<usize>,
    /// As [`Config::nccl`].
    pub nccl: NcclConfig,
}

impl Options {
    /// The group's algorithm, if the options agree with each other. One that only a [`Method`] can
    /// name shows as `Auto`.
    pub fn check(&self) -> Result<Algorithm> {
        let algorithm = Config::from(self.clone()).check()?;
        Ok(Algorithm::of(Method { algorithm, ..Method::default() }).unwrap_or_default())
    }
}

impl From<Options> for Config {
    fn from(options: Options) -> Self {
        let Options { algorithm, deterministic, high_priority_stream, shared_memory_bytes, nccl } =
            options;
        let method = algorithm.map(Method::from);
        Self {
            method,
            deterministic,
            high_priority_stream,
            shared_memory_bytes,
            nccl,
            ..Self::default()
        }
    }
}

impl Group {
    /// [`join_with`](Self::join_with), for [`Options`].
    pub fn join(
        store: Arc<dyn Store>,
        membership: Membership,
        timeout: Duration,
        options: Options,
    ) -> Result<Self> {
        Self::join_with(store, membership, timeout, options.into())
    }

    /// [`shrink_with`](Self::shrink_with), for [`Options`].
    pub fn shrink(&self, excluded: &[Rank], timeout: Duration, options: Options) -> Result<Self> {
        self.shrink_with(excluded, timeout, options.into())
    }

    /// [`enqueue`](Self::enqueue), for [`Op`]s.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    #[inline]
    pub unsafe fn submit(&self, ops: &mut [Op], call: &Call) -> Result<Option<Work>> {
        let mut operations: SmallVec<[Operation; 1]> =
            ops.iter().cloned().map(Into::into).collect();
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.enqueue(&mut operations, call) }
    }
}
