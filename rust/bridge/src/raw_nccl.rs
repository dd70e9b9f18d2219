//! What `rsccl.nccl` and `rsccl.LocalGroup` ask of the engine. They vouch for all addresses.

use crate::python::{unique_id, waiting};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rsccl_engine::raw::{self, Port};
use rsccl_engine::{DType, Error, Stream};
use std::time::Duration;

#[pyfunction]
fn nccl_unique_id(py: Python<'_>) -> PyResult<[u8; 128]> {
    waiting(py, |_| raw::unique_id())
}

#[pyclass(frozen)]
struct RawComm {
    #[pyo3(get)]
    address: usize,
    comm: Mutex<Option<raw::RawComm>>,
}

#[pymethods]
impl RawComm {
    #[new]
    fn new(
        py: Python<'_>,
        id: &[u8],
        rank_and_size: (usize, usize),
        device: i32,
        timeout: Duration,
    ) -> PyResult<Self> {
        let id = unique_id(id)?;
        let comm =
            waiting(py, |stop| raw::RawComm::create(id, rank_and_size, device, timeout, stop))?;
        Ok(Self { address: comm.address(), comm: Some(comm).into() })
    }

    fn destroy(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        let comm = self.comm.lock().take();
        waiting(py, |stop| comm.map_or(Ok(()), |comm| comm.destroy(timeout, stop)))
    }
}

/// A member, an address and a stream.
type GivenPort = (usize, usize, usize);

fn port((member, addr, stream): GivenPort) -> Port {
    Port { member, addr, stream: Stream(stream) }
}

#[pyclass(frozen)]
struct Clique(Mutex<Option<raw::Clique>>);

impl Clique {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        ports: Vec<GivenPort>,
        call: impl FnOnce(&mut raw::Clique, &[Port]) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let ports: Vec<_> = ports.into_iter().map(port).collect();
        let closed = || Error::unsupported("the group is closed");
        waiting(py, |_| call(self.0.lock().as_mut().ok_or_else(closed)?, &ports))
    }
}

#[pymethods]
impl Clique {
    #[new]
    fn new(py: Python<'_>, devices: Vec<i32>, timeout: Duration) -> PyResult<Self> {
        let clique = waiting(py, |stop| raw::Clique::create(&devices, timeout, stop))?;
        Ok(Self(Some(clique).into()))
    }

    fn transfer(
        &self,
        py: Python<'_>,
        from: GivenPort,
        to: GivenPort,
        bytes: usize,
    ) -> PyResult<()> {
        // SAFETY: see the top of the file.
        self.with(py, vec![from, to], |it, ports| unsafe { it.transfer(ports[0], ports[1], bytes) })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        ports: Vec<GivenPort>,
        bytes: usize,
        root: usize,
    ) -> PyResult<()> {
        // SAFETY: see the top of the file.
        self.with(py, ports, |it, ports| unsafe { it.broadcast(ports, bytes, root) })
    }

    fn sum(
        &self,
        py: Python<'_>,
        ports: Vec<GivenPort>,
        count: usize,
        dtype: &str,
    ) -> PyResult<bool> {
        let Some(&dtype) = DType::ALL.iter().find(|it| it.name() == dtype) else {
            return Ok(false);
        };
        // SAFETY: see the top of the file.
        self.with(py, ports, |it, ports| unsafe { it.sum(ports, count, dtype) })
    }

    fn destroy(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        waiting(py, |stop| {
            let clique = self.0.lock().take();
            clique.map_or(Ok(()), |clique| clique.destroy(timeout, stop))
        })
    }
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(nccl_unique_id, module)?)?;
    module.add_class::<RawComm>()?;
    module.add_class::<Clique>()
}
