//! What `rsccl.nvshmem` asks of the engine. It vouches for the addresses outside the heap, and for
//! the GPU being done with what it frees.

use crate::python::{unique_id, waiting};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rsccl_engine::nvshmem::{self, Library};
use rsccl_engine::{Error, Stream};
use std::ops::Range;

#[pyfunction]
fn nvshmem_version(py: Python<'_>) -> PyResult<(i32, i32, i32)> {
    waiting(py, |_| Ok(Library::load()?.version()))
}

#[pyfunction]
fn nvshmem_unique_id(py: Python<'_>) -> PyResult<[u8; 128]> {
    waiting(py, |_| Library::load()?.unique_id())
}

/// An address and a number of bytes.
type Span = (usize, usize);

fn range((addr, bytes): Span) -> Range<usize> {
    addr..addr + bytes
}

#[pyclass(frozen)]
struct Heap(Mutex<Option<nvshmem::Heap>>);

impl Heap {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut nvshmem::Heap) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let ended = || Error::unsupported("NVSHMEM was finalized");
        waiting(py, |_| call(self.0.lock().as_mut().ok_or_else(ended)?))
    }
}

#[pymethods]
impl Heap {
    #[new]
    fn new(py: Python<'_>, id: &[u8], pe: usize, size: usize, device: i32) -> PyResult<Self> {
        let id = unique_id(id)?;
        waiting(py, |_| Ok(Self(Some(Library::load()?.init(id, pe, size, device)?).into())))
    }

    fn allocate(&self, py: Python<'_>, bytes: usize) -> PyResult<Option<usize>> {
        self.with(py, |heap| heap.allocate(bytes))
    }

    fn free(&self, py: Python<'_>, addr: usize) -> PyResult<()> {
        // SAFETY: see the top of the file.
        self.with(py, |heap| unsafe { heap.free(addr) })
    }

    fn finalize(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: see the top of the file.
        waiting(py, |_| self.0.lock().take().map_or(Ok(()), |heap| unsafe { heap.finalize() }))
    }

    fn all_to_all(&self, py: Python<'_>, to: Span, from: Span, stream: usize) -> PyResult<()> {
        self.with(py, |heap| heap.all_to_all(range(to), range(from), Stream(stream)))
    }

    fn put(&self, py: Python<'_>, to: Span, from: Span, pe: i64, stream: usize) -> PyResult<()> {
        // SAFETY: see the top of the file.
        self.with(py, |heap| unsafe { heap.put(range(to), range(from), pe, Stream(stream)) })
    }

    fn get(&self, py: Python<'_>, to: Span, from: Span, pe: i64, stream: usize) -> PyResult<()> {
        // SAFETY: see the top of the file.
        self.with(py, |heap| unsafe { heap.get(range(to), range(from), pe, Stream(stream)) })
    }

    fn signal(
        &self,
        py: Python<'_>,
        flag: usize,
        value: u64,
        add: bool,
        pe: i64,
        stream: usize,
    ) -> PyResult<()> {
        self.with(py, |heap| heap.signal(flag, value, add, pe, Stream(stream)))
    }

    fn wait_signal(&self, py: Python<'_>, flag: usize, value: u64, stream: usize) -> PyResult<()> {
        self.with(py, |heap| heap.wait_signal(flag, value, Stream(stream)))
    }

    fn barrier(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.with(py, |heap| heap.barrier(Stream(stream)))
    }
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(nvshmem_version, module)?)?;
    module.add_function(wrap_pyfunction!(nvshmem_unique_id, module)?)?;
    module.add_class::<Heap>()
}
