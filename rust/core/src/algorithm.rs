//! The name by which a call asks for an algorithm. The algorithms are the transports' own.

use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The most ranks whose GPU memory one kernel reaches.
pub const MOST_PEERS: usize = 8;

/// An algorithm's name, held inline so that a signature can carry it to other ranks.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AlgorithmName([u8; Self::LONGEST]);

impl AlgorithmName {
    const LONGEST: usize = 16;
    /// Leaves the choice to rsccl.
    pub const AUTO: Self = Self::new("auto");
    /// Keeps a call on NCCL, even where one of rsccl's kernels would be chosen.
    pub const NCCL: Self = Self::new("nccl");

    /// # Panics
    /// If the name has more than 16 bytes.
    pub const fn new(name: &str) -> Self {
        let mut bytes = [0; Self::LONGEST];
        bytes.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
        Self(bytes)
    }

    /// The name as it is typed.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("it was made from text").trim_end_matches('\0')
    }

    /// One word for the digest of a call.
    pub(crate) fn digest(self) -> u64 {
        let bits = u128::from_le_bytes(self.0);
        bits as u64 ^ ((bits >> 64) as u64).rotate_left(29)
    }
}

impl Default for AlgorithmName {
    fn default() -> Self {
        Self::AUTO
    }
}

impl TryFrom<String> for AlgorithmName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let unknown = || Error::invalid(format_args!("no algorithm is called {name:?}"));
        (name.len() <= Self::LONGEST).then(|| Self::new(&name)).ok_or_else(unknown)
    }
}

impl From<AlgorithmName> for String {
    fn from(name: AlgorithmName) -> Self {
        name.as_str().into()
    }
}

impl fmt::Display for AlgorithmName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for AlgorithmName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
