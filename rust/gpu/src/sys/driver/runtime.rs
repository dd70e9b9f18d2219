//! What the CUDA runtime would do for a caller that has no torch: name its device, and allocate in
//! stream order.

use super::{check, outside_capture};
use crate::sys::cuda::Stream;
use crate::sys::loading::Binding;
use cudarc::driver::sys::{self, CUresult};
use rsccl_core::Result;
use std::sync::OnceLock;

/// The device of the thread's context. Without a context it is the first, as for the runtime.
pub fn current_device() -> Result<i32> {
    let (mut context, mut device) = (std::ptr::null_mut(), 0);
    call!(cuInit(0))?;
    call!(cuCtxGetCurrent(&mut context))?;
    if !context.is_null() {
        call!(cuCtxGetDevice(&mut device))?;
    }
    Ok(device)
}

/// Memory for what `stream` runs from now on. In a capture it belongs to the graph.
pub fn allocate_in_order(stream: Stream, bytes: usize) -> Result<usize> {
    let mut addr = 0;
    outside_capture(|| call!(cuMemAllocAsync(&mut addr, bytes, stream.0 as _)))?;
    Ok(addr as usize)
}

/// Frees that memory once `stream` has run what it holds now.
pub fn free_in_order(stream: Stream, addr: usize) -> Result<()> {
    outside_capture(|| call!(cuMemFreeAsync(addr as _, stream.0 as _)))
}
