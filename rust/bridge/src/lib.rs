//! The engine as a Python extension that knows nothing of torch. `ffi` joins it to a C++ shim, which
//! is a library of its own, and this file to Python.

mod callbacks;
mod diagnostics;
mod failure;
mod ffi;
mod group;
mod memory;
mod nvshmem;
mod phrases;
mod python;
mod raw_nccl;
mod reforming;
mod shim;
mod subgroups;
mod tensors;
mod timeouts;
mod tuning;
mod work;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use std::collections::HashMap;

/// How many operations of each kind this process has submitted.
#[pyfunction]
fn operation_counts() -> HashMap<&'static str, u64> {
    rsccl_engine::operation_counts().map(|(kind, count)| (kind.name(), count)).collect()
}

#[pyfunction]
fn hint_master(host: &str) {
    rsccl_engine::hint_master(host);
}

/// Compiles every kernel for a compute capability, which needs no GPU, and counts the modules.
#[pyfunction]
fn compile_kernels(py: Python<'_>, capability: i32, ranks: usize) -> PyResult<usize> {
    py.detach(|| rsccl_engine::compile_kernels(capability, ranks))
        .map_err(|error| pyo3::exceptions::PyRuntimeError::new_err(error.message))
}

#[pyfunction]
fn prepare_exit(py: Python<'_>) {
    py.detach(rsccl_engine::prepare_exit);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    rsccl_engine::start_logging().map_err(|error| PyValueError::new_err(error.message))?;
    module.add_function(wrap_pyfunction!(operation_counts, module)?)?;
    module.add_function(wrap_pyfunction!(hint_master, module)?)?;
    module.add_function(wrap_pyfunction!(prepare_exit, module)?)?;
    module.add_function(wrap_pyfunction!(memory::allocator_functions, module)?)?;
    module.add_function(wrap_pyfunction!(compile_kernels, module)?)?;
    module.add_function(wrap_pyfunction!(reforming::lost_ranks, module)?)?;
    module.add_class::<subgroups::SubgroupNames>()?;
    tuning::add_to(module)?;
    module.add_function(wrap_pyfunction!(callbacks::wait_in_turn, module)?)?;
    diagnostics::add_to(module)?;
    nvshmem::add_to(module)?;
    raw_nccl::add_to(module)?;
    shim::add_to(module)
}
