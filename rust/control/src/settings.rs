//! The settings that must be equal on all ranks of a group.

use rsccl_core::watch::Naming;
use rsccl_core::{ErrorKind, Rank, Result};
use serde::{Deserialize, Serialize};

/// Each as `name=value`. All ranks give the same names in the same order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings(pub Vec<String>);

impl Settings {
    /// Compares rank 0's with those of `rank`.
    pub(crate) fn check(&self, rank: Rank, theirs: &Self, naming: &Naming) -> Result<()> {
        let Some((ours, theirs)) = self.0.iter().zip(&theirs.0).find(|(a, b)| a != b) else {
            return Ok(());
        };
        let (first, other) = (naming.one(0), naming.one(rank));
        let message = format!(
            "ranks disagree on a setting that must match: {first} has {ours}, but {other} has {theirs}"
        );
        Err(naming.error(ErrorKind::Mismatch, message))
    }
}
