//! What a shim needs in order to be compiled for this engine, and to attach to it.

use crate::ffi::Interrupt;
use cxx::UniquePtr;
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// The C++ files that declare the engine's functions and call them, by their paths.
#[pyfunction]
fn bindings() -> BTreeMap<&'static str, &'static str> {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs")).into()
}

pub fn set_interrupt(interrupt: UniquePtr<Interrupt>) {
    static INTERRUPT: OnceLock<UniquePtr<Interrupt>> = OnceLock::new();
    INTERRUPT.get_or_init(|| interrupt);
    rsccl_engine::set_interrupt(|| INTERRUPT.get().is_some_and(|it| it.is_requested()));
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // A digest of the bindings. A shim that was compiled with others refuses to attach.
    module.add("INTERFACE", env!("INTERFACE"))?;
    module.add_function(wrap_pyfunction!(bindings, module)?)
}
