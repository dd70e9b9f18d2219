//! Waiting for futures' callbacks, which keep an order.

use crate::failure::{Failure, guarded};
use crate::python::exception;
use crate::timeouts::positive_millis;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;
use std::sync::Arc;
use std::time::Duration;

pub use rsccl_engine::is_in_callback;

pub struct Latch(rsccl_engine::Latch);

pub fn new_latch() -> Box<Latch> {
    Box::new(Latch(rsccl_engine::Latch::default()))
}

impl Latch {
    pub fn open(&self) {
        self.0.open();
    }

    pub fn is_open(&self) -> bool {
        self.0.is_open()
    }

    pub fn wait(&self, limit_ms: i64) -> Result<bool, Failure> {
        guarded(|| self.0.wait(positive_millis(limit_ms).unwrap_or(Duration::MAX)))
    }
}

/// In a callback, waits for `future` and lets later callbacks pass meanwhile: it may be theirs.
#[pyfunction]
pub fn wait_in_turn(future: &Bound<'_, PyAny>) -> PyResult<()> {
    if !is_in_callback() || future.call_method0("done")?.is_truthy()? {
        return Ok(());
    }
    let (py, latch) = (future.py(), Arc::new(rsccl_engine::Latch::default()));
    let theirs = latch.clone();
    let open = PyCFunction::new_closure(py, None, None, move |_, _| theirs.open())?;
    future.call_method1("add_done_callback", (open,))?;
    py.detach(|| latch.wait(Duration::MAX)).map(drop).map_err(exception)
}
