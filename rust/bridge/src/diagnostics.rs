//! What `rsccl doctor` and `rsccl trace` ask of the engine.

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use std::path::PathBuf;

/// Writes this process's record of recent operations, and returns the file's path.
#[pyfunction]
#[pyo3(signature = (directory = None))]
fn dump_trace(py: Python<'_>, directory: Option<PathBuf>) -> PyResult<PathBuf> {
    py.detach(|| rsccl_engine::dump_trace(directory.as_deref()))
        .map_err(|error| PyOSError::new_err(error.message))
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(dump_trace, module)?)
}
