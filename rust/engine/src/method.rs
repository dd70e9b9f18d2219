//! The one word by which a caller asks for an algorithm or a codec.

use rsccl_core::{AlgorithmName, Codec, Error, Op, Result};
use std::str::FromStr;
use std::sync::LazyLock;
use strum::VariantArray;

/// How to reduce. A word such as "two_shot" or "int8" sets one half, and leaves the other to rsccl.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Method {
    /// Who sends what to whom.
    pub algorithm: AlgorithmName,
    /// The form in which elements travel.
    pub codec: Codec,
}

impl Method {
    /// Every word with its meaning. "auto" is first, and aliases follow the names that they stand for.
    pub fn all() -> &'static [(&'static str, Self)] {
        static ALL: LazyLock<Vec<(&str, Method)>> = LazyLock::new(|| {
            let algorithms = rsccl_gpu::algorithm_names().into_iter();
            let lossy = Codec::VARIANTS.iter().filter(|codec| codec.is_lossy());
            algorithms
                .map(|(word, algorithm)| (word, Method { algorithm, ..Method::default() }))
                .chain(lossy.map(|&codec| (codec.into(), Method { codec, ..Method::default() })))
                .collect()
        });
        &ALL
    }

    /// What `op` asks for.
    pub fn of(op: &Op) -> Self {
        Self { algorithm: op.algorithm, codec: op.codec }
    }

    /// Whether an element's bits depend only on that element's inputs, and so not on how tensors
    /// are bucketed.
    pub fn is_deterministic(self) -> bool {
        !self.codec.is_lossy() && rsccl_gpu::is_deterministic(self.algorithm)
    }

    /// Why it cannot run `op`, which has its codec, on `size` ranks, whatever the hardware.
    pub fn objection(self, op: &Op, size: usize, on_gpu: bool) -> Option<&'static str> {
        if self.algorithm != AlgorithmName::AUTO && !on_gpu {
            return Some("it is for CUDA tensors");
        }
        rsccl_gpu::objection(self.algorithm, op, size).or_else(|| op.objection_to_codec())
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self { algorithm, codec: Codec::Plain } => algorithm.fmt(f),
            Self { algorithm: AlgorithmName::AUTO, codec } => codec.fmt(f),
            Self { algorithm, codec } => write!(f, "{algorithm} with {codec}"),
        }
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let known = Self::all().iter().find(|(known, _)| *known == word);
        known.map(|(_, method)| *method).ok_or_else(|| {
            let words: Vec<_> = Self::all().iter().map(|(word, _)| *word).collect();
            let words = words.join(", ");
            Error::invalid(format_args!("no algorithm is called {word:?}; use {words}"))
        })
    }
}
