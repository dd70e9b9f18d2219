//! What torch's allocator and streams do around a call, for callers that have no torch.

use crate::algo::Scaling;
use crate::device::{Device, Devices, Pooled};
use crate::sys::{self, Event, Stream};
use rsccl_core::{DType, Result};

/// One GPU, for one thread at a time. Every stream that it is given must be a live one of that GPU.
pub struct Gpu {
    device: &'static Device,
    /// It is kept, because an event that a capture has recorded must not get back to the pool yet.
    event: Pooled<Event>,
}

impl Gpu {
    /// The GPU of that ordinal, or else the calling thread's.
    pub fn open(ordinal: Option<i32>) -> Result<Self> {
        let device = Devices::of_process().open(ordinal.map_or_else(sys::current_device, Ok)?)?;
        let _entered = device.enter()?;
        Ok(Self { device, event: device.event(false)? })
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> i32 {
        self.device.ordinal
    }

    /// Puts what `then` is given from now on after what `first` holds now.
    ///
    /// # Safety
    /// Both streams are live.
    pub unsafe fn order(&self, first: Stream, then: Stream) -> Result<()> {
        let _entered = self.device.enter()?;
        self.device.cuda.record(self.event.get(), first)?;
        self.device.cuda.wait(then, self.event.get())
    }

    /// Memory for what `stream` is given from now on.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn allocate(&self, stream: Stream, bytes: usize) -> Result<usize> {
        let _entered = self.device.enter()?;
        sys::allocate_in_order(stream, bytes)
    }

    /// Frees what [`allocate`](Self::allocate) gave, once `stream` has run what it holds now.
    ///
    /// # Safety
    /// The stream is live, and nothing later uses the memory.
    pub unsafe fn free(&self, stream: Stream, addr: usize) -> Result<()> {
        let _entered = self.device.enter()?;
        sys::free_in_order(stream, addr)
    }

    /// Enqueues `scaling` of integers of the type `dtype`.
    ///
    /// # Safety
    /// The stream is live, and the addresses are valid until it has run the kernel.
    pub unsafe fn scale(&self, stream: Stream, dtype: DType, scaling: &Scaling) -> Result<()> {
        let _entered = self.device.enter()?;
        scaling.launch(self.device, stream, dtype)
    }
}
