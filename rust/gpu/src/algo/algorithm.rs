//! What every algorithm says of itself.

use super::launcher::{Launcher, Steps};
use crate::bootstrap::Member;
use crate::device::Source;
use rsccl_core::{Op, Result};

pub trait Algorithm: Sync {
    /// What callers and tuning tables call it: its name, then any aliases. One without a name is
    /// the selector's alone to choose.
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    /// Its kernels, if it has any.
    fn source(&self) -> Option<&'static Source> {
        None
    }

    /// Why it cannot run `op` on `size` ranks, whatever the hardware.
    fn objection(&self, _op: &Op, _size: usize) -> Option<&'static str> {
        None
    }

    /// Whether an element's bits depend only on that element's inputs, and so not on how tensors
    /// are bucketed. A deterministic group takes a named algorithm only if so.
    fn is_deterministic(&self) -> bool {
        false
    }

    /// Whether it runs on the peer link alone, which is then made before its first call.
    fn uses_peer_memory(&self) -> bool {
        false
    }

    /// Whether it runs `op` as sends and receives on the link, where a caller's own could be taken
    /// for them.
    fn is_made_of_transfers(&self, _op: &Op) -> bool {
        false
    }

    /// The memory that it needs beside the operation's own, until the call ends.
    fn scratch_bytes(&self, _op: &Op, _member: &Member) -> usize {
        0
    }

    /// Adds to the steps that all of a batch's operations take together, ahead of any launch.
    fn plan(&self, _: &Launcher, _op: &Op, _scratch: Option<usize>, _: &mut Steps) -> Result<()> {
        Ok(())
    }

    /// Enqueues the rest.
    fn launch(&self, launcher: &Launcher, op: &Op, scratch: Option<usize>) -> Result<()>;
}
