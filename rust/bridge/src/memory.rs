//! Peer memory, and NCCL's allocator in the form that torch's pluggable allocators take.

pub struct Region(pub std::sync::Arc<rsccl_engine::Region>);

impl Region {
    pub fn addr(&self) -> usize {
        self.0.addr()
    }
}

extern "C" fn allocate(bytes: usize, device: i32, _stream: usize) -> usize {
    // Torch turns a null pointer into its own out-of-memory error.
    rsccl_engine::allocate(device, bytes)
        .inspect_err(|error| tracing::warn!("{error}"))
        .unwrap_or(0)
}

unsafe extern "C" fn free(addr: usize, _bytes: usize, device: i32, _stream: usize) {
    // SAFETY: torch frees a segment only once nothing uses it.
    if let Err(error) = unsafe { rsccl_engine::free(device, addr) } {
        tracing::debug!("{error}");
    }
}

/// The addresses of the two functions.
#[pyo3::pyfunction]
pub fn allocator_functions() -> (usize, usize) {
    (allocate as *const () as usize, free as *const () as usize)
}
