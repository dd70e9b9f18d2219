//! Makes both ends of NCCL's transfers the same kind of memory.
//!
//! Within a host, NCCL reads and writes a registered buffer directly, and hangs unless the peer's
//! end is registered too. In a capture it registers whatever it can, which depends on the allocator.
//! So a caller's tensor cannot then be sent straight to rsccl's own memory.

use crate::sys::{Cuda, Step, Stream};
use rsccl_core::Result;

/// Each send starts at a multiple of this, for NCCL's wide loads.
const ALIGNMENT: usize = 16;

/// Copies what `steps` send to `outbox`, and has them send it from there.
pub fn stage(cuda: &dyn Cuda, stream: Stream, steps: &mut [Step], mut outbox: usize) -> Result<()> {
    for step in steps {
        if let Step::Send { from, bytes, .. } = step {
            cuda.copy(stream, std::mem::replace(from, outbox), outbox, *bytes)?;
            outbox += bytes.next_multiple_of(ALIGNMENT);
        }
    }
    Ok(())
}
