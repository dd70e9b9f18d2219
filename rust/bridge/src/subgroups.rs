//! What `Communicator.subgroup` asks of the engine.

use pyo3::prelude::*;

#[pyclass]
pub struct SubgroupNames(rsccl_core::SubgroupNames);

#[pymethods]
impl SubgroupNames {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn next(&mut self, members: Vec<usize>) -> String {
        self.0.next(&members)
    }
}
