//! What a channel asks of a link.

use crate::sys::{Comm, Step, Stream};
use rsccl_core::quantized::Conversion;
use rsccl_core::{Op, Rank, Result, Signature, Symptom};
use std::any::Any;

/// Enqueues a kernel of a lossy codec.
pub type Convert<'a> = &'a dyn Fn(&Conversion) -> Result<()>;

/// One thread at a time may use a link, but for the methods that say otherwise.
pub trait Link: Any + Send + Sync {
    /// Enqueues `steps`, which do not wait for each other. They are part of the collective `call`,
    /// which the peers have made too. Or else they are the caller's own sends and receives, and
    /// `call` is the first of them.
    fn launch(&self, stream: Stream, steps: &[Step], call: &Signature) -> Result<()>;

    /// Enqueues a reduction with a lossy codec, if the link has a way that sends fewer bytes than each
    /// rank's blocks to every other.
    fn launch_quantized(&self, _: Stream, _op: &Op, _: Convert) -> Option<Result<()>> {
        None
    }

    /// The communicator, if the link is NCCL's. NCCL orders its calls across streams itself.
    fn nccl_comm(&self) -> Option<Comm> {
        None
    }

    /// Connects both ways with each of `peers`, which do the same, ahead of their first transfer.
    fn warm_up(&self, _stream: Stream, _peers: &[Rank]) -> Result<()> {
        Ok(())
    }

    /// What has gone wrong in the background. Any thread may ask.
    fn async_error(&self) -> Option<Symptom> {
        None
    }

    /// Ends every wait on the GPU, now and later, if the link can without being freed. Any thread
    /// may call it.
    fn cancel(&self) -> Result<()> {
        Ok(())
    }

    /// Gives the link up, whatever is in flight.
    fn abort(&self) -> Result<()> {
        Ok(())
    }

    /// The same while other threads may be in it. `wait_for_them` returns once they have left.
    fn abort_in_use(&self, wait_for_them: &dyn Fn()) -> Result<()> {
        wait_for_them();
        self.abort()
    }

    /// Gives the link up when nothing is in flight.
    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}
