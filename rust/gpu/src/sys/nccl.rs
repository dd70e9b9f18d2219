//! What rsccl asks of NCCL.

use super::cuda::Stream;
use rsccl_core::{DType, Error, Factor, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::{self as sys, UniqueId};
use std::ffi::{CString, c_int};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm(pub usize);

/// How elements combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Combine {
    pub dtype: DType,
    pub reduce: ReduceOp,
    pub factor: Factor,
}

/// One NCCL call, which is also what every link executes. Reductions count elements, and the rest
/// count bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AllReduce { from: usize, to: usize, count: usize, combine: Combine },
    Reduce { from: usize, to: usize, count: usize, combine: Combine, root: Rank },
    ReduceScatter { from: usize, to: usize, count: usize, combine: Combine },
    Broadcast { from: usize, to: usize, bytes: usize, root: Rank },
    AllGather { from: usize, to: usize, bytes: usize },
    Send { from: usize, bytes: usize, peer: Rank },
    Recv { to: usize, bytes: usize, peer: Rank },
}

/// The fields of `ncclConfig_t` that a group may set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NcclConfig {
    integers: Vec<(usize, i32)>,
    net_name: Option<CString>,
}

type Field = fn(&mut sys::Config) -> &mut c_int;

const INTEGER_FIELDS: &[(&str, Field)] = &[
    ("cga_cluster_size", |config| &mut config.cga_cluster_size),
    ("collnet_enable", |config| &mut config.collnet_enable),
    ("cta_policy", |config| &mut config.cta_policy),
    ("max_ctas", |config| &mut config.max_ctas),
    ("min_ctas", |config| &mut config.min_ctas),
    ("nvls_ctas", |config| &mut config.nvls_ctas),
    ("traffic_class", |config| &mut config.traffic_class),
];

impl NcclConfig {
    /// Sets a field by the name that it has in torch's `ProcessGroupNCCL.NCCLConfig`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let refuse =
            |wanted| Error::invalid(format_args!("NCCL's {name} must be {wanted}, not {value:?}"));
        if name == "net_name" {
            self.net_name = Some(CString::new(value).map_err(|_| refuse("plain text"))?);
        } else if let Some(field) = INTEGER_FIELDS.iter().position(|(known, _)| *known == name) {
            self.integers.push((field, value.parse().map_err(|_| refuse("an integer"))?));
        } else {
            let known: Vec<_> = INTEGER_FIELDS.iter().map(|(known, _)| *known).collect();
            return Err(Error::invalid(format_args!(
                "NCCL has no setting {name:?} that rsccl passes on; choose from {}, net_name",
                known.join(", ")
            )));
        }
        Ok(())
    }

    pub(super) fn raw(&self) -> sys::Config {
        let mut raw = sys::Config::default();
        raw.blocking = 1;
        for &(field, value) in &self.integers {
            *INTEGER_FIELDS[field].1(&mut raw) = value;
        }
        if let Some(name) = &self.net_name {
            // Some releases keep the pointer.
            raw.net_name = name.clone().into_raw();
        }
        raw
    }
}

/// A buffer that is registered with a communicator.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub handle: usize,
    pub symmetric: bool,
}

/// NCCL. One thread at a time may use a communicator, but for `async_error` and `abort_in_use`.
pub trait Nccl: Send + Sync {
    fn unique_id(&self) -> Result<UniqueId>;
    /// Blocks until all `size` ranks have called it.
    fn connect(&self, id: UniqueId, rank: Rank, size: usize, config: &NcclConfig) -> Result<Comm>;
    /// Enqueues `steps` as one group.
    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()>;
    fn async_error(&self, comm: Comm) -> Option<Symptom>;
    fn abort(&self, comm: Comm) -> Result<()>;
    /// Makes other threads' calls give up, and frees nothing until `wait_for_them` has returned.
    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()>;
    fn destroy(&self, comm: Comm) -> Result<()>;

    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn free(&self, addr: usize) -> Result<()>;
    fn register(
        &self,
        comm: Comm,
        addr: usize,
        bytes: usize,
        symmetric: bool,
    ) -> Result<Registration>;
    fn deregister(&self, comm: Comm, registration: Registration) -> Result<()>;
}
