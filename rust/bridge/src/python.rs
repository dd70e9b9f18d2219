//! What the functions that Python calls without the shim have in common.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rsccl_engine::{Error, ErrorKind};
use std::cell::Cell;

pyo3::import_exception!(torch.distributed, DistBackendError);

/// The same exception as the shim would raise.
pub fn exception(error: Error) -> PyErr {
    let message = format!("rsccl: {error}");
    match error.kind {
        ErrorKind::InvalidArgument => PyValueError::new_err(message),
        _ => DistBackendError::new_err(message),
    }
}

/// Runs `call` without the GIL. It is given the means to ask whether a signal handler has raised.
pub fn waiting<T: Send>(
    py: Python<'_>,
    call: impl FnOnce(&dyn Fn() -> bool) -> Result<T, Error> + Send,
) -> PyResult<T> {
    py.detach(|| {
        let raised = Cell::new(None);
        let interrupt =
            || Python::attach(|py| py.check_signals()).map_err(|e| raised.set(Some(e))).is_err();
        call(&interrupt).map_err(|error| raised.take().unwrap_or_else(|| exception(error)))
    })
}

/// The bytes of an NCCL or NVSHMEM id.
pub fn unique_id(bytes: &[u8]) -> PyResult<[u8; 128]> {
    let length = bytes.len();
    let refuse = |_| exception(Error::invalid(format_args!("an id has 128 bytes, not {length}")));
    bytes.try_into().map_err(refuse)
}
