//! What every algorithm says of itself.

use super::launcher::{Launcher, Steps};
use crate::bootstrap::{Member, MemoryKind};
use crate::device::Source;
use crate::link::{Writer, program};
use rsccl_core::{Kind, MOST_PEERS, Op, Result};

/// Adds an operation to the one program that a batch runs on the peer link.
pub type Schedule = fn(Writer);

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

    /// Whether that link must be on the GPUs, and not on the host.
    fn needs_gpu_memory(&self) -> bool {
        false
    }

    /// The bytes that it moves over the busiest GPU's link, in that link's busier direction. None
    /// where the link decides that.
    fn link_bytes(&self, _op: &Op, _size: usize, _memory: MemoryKind) -> Option<usize> {
        None
    }

    /// Whether it applies an operation's epilogue itself. Otherwise that is a step of its own.
    fn runs_epilogue(&self) -> bool {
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

    /// The same for the peer link.
    fn schedule(&self) -> Option<Schedule> {
        None
    }

    /// Enqueues the rest.
    fn launch(&self, _: &Launcher, _op: &Op, _scratch: Option<usize>) -> Result<()> {
        Ok(())
    }
}

/// The bytes of the operation's larger side.
pub fn whole_bytes(op: &Op) -> usize {
    let count = match op.kind {
        Kind::Broadcast | Kind::Recv => op.output.count(),
        Kind::Reduce | Kind::Send => op.input.count(),
        _ => op.input.count().max(op.output.count()),
    };
    count * op.dtype.size()
}

pub fn objection_to_size(size: usize) -> Option<&'static str> {
    (size > MOST_PEERS).then_some("it takes at most 8 ranks")
}

/// Why the queues of the peer link cannot carry `op`.
pub fn objection_to_queues(op: &Op, size: usize) -> Option<&'static str> {
    if op.kind.reduces() && !program::reduces(op) {
        return Some(
            "it reduces int32, int64 and floats of 16 bits or more, but not by PREMUL_SUM",
        );
    }
    (size == 1).then_some("it takes at least two ranks").or(objection_to_size(size))
}
