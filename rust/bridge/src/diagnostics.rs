//! What `rsccl doctor` and `rsccl trace` ask of the engine, and what its messages need from Python.

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use rsccl_control::{BackendOf, GroupHints};
use rsccl_engine::{Config, Error, ErrorKind, NetworkTransport};
use std::path::PathBuf;

/// Writes this process's record of recent operations, and returns the file's path.
#[pyfunction]
#[pyo3(signature = (directory = None))]
fn dump_trace(py: Python<'_>, directory: Option<PathBuf>) -> PyResult<PathBuf> {
    py.detach(|| rsccl_engine::dump_trace(directory.as_deref()))
        .map_err(|error| PyOSError::new_err(error.message))
}

#[pyfunction]
fn trace_directory() -> PathBuf {
    rsccl_control::trace_directory()
}

#[pyfunction]
fn host_id() -> String {
    rsccl_net::host_id()
}

/// The address that other ranks would dial, its interface, and why that one.
#[pyfunction]
fn local_address(py: Python<'_>) -> PyResult<(String, String, String)> {
    let local = py.detach(rsccl_net::local_address);
    let local = local.map_err(|error| PyValueError::new_err(error.message))?;
    Ok((local.ip.to_string(), local.interface, local.reason))
}

/// What would carry CUDA tensors between this host and others, and why. It raises what a group
/// would, if a variable that chooses its algorithm or links is not valid.
#[pyfunction]
fn network_path() -> PyResult<String> {
    const TCP: &str = "rsccl's TCP link";
    const ASKED: &str = "RSCCL_NETWORK_TRANSPORT says so";
    let config = Config::default();
    let paths = config.check().and_then(|_| config.paths());
    let paths = paths.map_err(|error| PyValueError::new_err(error.message))?;
    let (path, reason) = match (paths.network, rsccl_engine::network_objection()) {
        (NetworkTransport::Nccl, _) => ("NCCL", ASKED.into()),
        (NetworkTransport::Tcp, _) => (TCP, ASKED.into()),
        (_, Some(objection)) => ("NCCL", objection),
        (_, None) => (TCP, "NCCL would use its sockets here".into()),
    };
    Ok(format!("{path}, because {reason}"))
}

#[pyfunction]
fn nccl_version() -> PyResult<(i32, i32, i32)> {
    rsccl_engine::nccl_version().map_err(|error| PyOSError::new_err(error.message))
}

#[pyfunction]
fn hint_next_group(description: Option<String>, backend_of: Option<Py<PyAny>>) {
    let backend_of = backend_of.map(|function| -> BackendOf {
        Box::new(move |rank| {
            let name = Python::attach(|py| function.call1(py, (rank,))?.extract(py));
            name.map_err(|cause| {
                Error::new(ErrorKind::Store, format_args!("reading the store: {cause}"))
            })
        })
    });
    rsccl_control::hint_next_group(GroupHints { description, backend_of });
}

#[pyfunction]
fn describe_group(name: &str, description: &str) {
    rsccl_control::describe_group(name, description);
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // SAFETY: an import holds the GIL.
    if !unsafe { rsccl_control::attach_to_python() } {
        tracing::info!("messages will show no stacks: this Python's frames cannot be read");
    }
    module.add_function(wrap_pyfunction!(hint_next_group, module)?)?;
    module.add_function(wrap_pyfunction!(describe_group, module)?)?;
    module.add("VERSION", rsccl_net::VERSION)?;
    module.add_function(wrap_pyfunction!(dump_trace, module)?)?;
    module.add_function(wrap_pyfunction!(trace_directory, module)?)?;
    module.add_function(wrap_pyfunction!(host_id, module)?)?;
    module.add_function(wrap_pyfunction!(local_address, module)?)?;
    module.add_function(wrap_pyfunction!(network_path, module)?)?;
    module.add_function(wrap_pyfunction!(nccl_version, module)?)
}
