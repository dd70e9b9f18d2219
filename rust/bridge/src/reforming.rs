//! A group's changes of members, and its sleep, in the types that cxx can carry.

use crate::failure::{Failure, guarded};
use crate::ffi::{self, Callback, Statistic};
use crate::group::Group;
use crate::timeouts::positive_millis;
use pyo3::prelude::*;
use rsccl_engine::{Error, ErrorKind, Handle, Rank, Reform};

/// The lost ranks of the error that has this text.
#[pyfunction]
pub fn lost_ranks(message: &str) -> Vec<Rank> {
    Error::invalid(message).lost_ranks()
}

impl Group {
    pub fn handle(&self) -> Result<String, Failure> {
        guarded(|| Ok(self.0.handle()?.to_string()))
    }

    pub fn reform(&self, given: &ffi::Reform, keep_waiting: &Callback) -> Result<(), Failure> {
        guarded(|| {
            let members = given.handles.iter().map(|handle| handle.parse());
            let mut members: Vec<Handle> = members.collect::<Result<_, _>>()?;
            if !given.is_ordered {
                members.sort_by_key(|handle| (handle.global_rank(), handle.id()));
            }
            let stopped = |cause: cxx::Exception| Error::new(ErrorKind::Aborted, cause.what());
            let keep_waiting = || keep_waiting.run().map_err(stopped);
            let mut reform = Reform::new(given.id, &members);
            reform.timeout = positive_millis(given.timeout_ms);
            (reform.is_world, reform.keep_waiting) = (given.is_world, &keep_waiting);
            self.0.reform(&reform)
        })
    }

    pub fn suspend(&self) -> Result<(), Failure> {
        guarded(|| self.0.suspend())
    }

    pub fn resume(&self) -> Result<(), Failure> {
        guarded(|| self.0.resume())
    }

    /// The first four are named as in torch's nccl.
    pub fn memory_statistics(&self) -> Result<Vec<Statistic>, Failure> {
        let (used, is_suspended) = (guarded(|| self.0.memory_use())?, self.0.is_suspended());
        let (freed, kept) = (used.links + used.nccl_freed, used.tensors + used.nccl_kept);
        let if_awake = |bytes| if is_suspended { 0 } else { bytes };
        let statistics = [
            ("suspend", freed),
            ("persist", kept),
            ("total", freed + kept),
            ("suspended", is_suspended.into()),
            ("links", if_awake(used.links)),
            ("pinned", if_awake(used.pinned)),
            ("nccl", if_awake(used.nccl_freed) + used.nccl_kept),
        ];
        Ok(statistics
            .map(|(name, value)| Statistic { name: name.into(), value: value as u64 })
            .into())
    }

    pub fn check(&self) -> Result<(), Failure> {
        self.0.current_failure().map_or(Ok(()), |failure| Err(Failure(failure)))
    }
}
