//! What an `ncclComm_t` of this library points to.

use crate::communicator::Communicator;
use crate::failure::{Failure, Result};
use parking_lot::RwLock;
use rsccl_nccl_sys::Comm;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Its address is the first word of every handle. The real NCCL checks a constant of its own there,
/// so each library knows the other's handles for strangers.
static TAG: u8 = 0;

/// It is never freed, so a call on a destroyed communicator gets an error.
#[repr(C)]
pub struct Handle {
    tag: &'static u8,
    state: RwLock<State>,
}

enum State {
    Joining,
    Ready(Arc<Communicator>),
    Failed(Failure),
    Destroyed,
}

impl Handle {
    pub fn joining() -> &'static Self {
        Box::leak(Box::new(Self { tag: &TAG, state: RwLock::new(State::Joining) }))
    }

    /// `None` for any other library's, and for null.
    #[inline]
    pub fn of(comm: Comm) -> Option<&'static Self> {
        // SAFETY: both libraries' handles point to at least a word, and the tag proves the rest.
        unsafe {
            let is_own = comm != 0 && std::ptr::eq((comm as *const *const u8).read(), &TAG);
            is_own.then(|| &*(comm as *const Self))
        }
    }

    pub fn address(&'static self) -> Comm {
        std::ptr::from_ref(self) as Comm
    }

    #[inline]
    pub fn get(&self) -> Result<Arc<Communicator>> {
        match &*self.state.read() {
            State::Ready(communicator) => Ok(communicator.clone()),
            State::Joining => Err(Failure::argument("the communicator is still being made")),
            State::Failed(failure) => Err(failure.clone()),
            State::Destroyed => Err(destroyed()),
        }
    }

    /// The inner result is the communicator's own state.
    pub fn health(&self) -> Result<Result> {
        Ok(match &*self.state.read() {
            State::Ready(own) => match own.group.failure() {
                Some(error) if !own.is_revoked.load(Relaxed) => Err(error.clone().into()),
                _ => Ok(()),
            },
            State::Joining => Err(Failure::IN_PROGRESS),
            State::Failed(failure) => Err(failure.clone()),
            State::Destroyed => return Err(destroyed()),
        })
    }

    /// Ends the joining, unless it has ended.
    pub fn settle(&self, joined: Result<Communicator>) -> Result {
        let joined = joined.map(Arc::new);
        let mut state = self.state.write();
        if let State::Joining = *state {
            *state = joined.clone().map_or_else(State::Failed, State::Ready);
        }
        // Closing a communicator that came too late takes a while.
        drop(state);
        joined.map(drop)
    }

    /// Gives the communicator, if it was ever made. One that is being made gives up.
    pub fn destroy(&self) -> Result<Option<Arc<Communicator>>> {
        match std::mem::replace(&mut *self.state.write(), State::Destroyed) {
            State::Ready(communicator) => Ok(Some(communicator)),
            State::Destroyed => Err(destroyed()),
            State::Joining | State::Failed(_) => Ok(None),
        }
    }

    pub fn is_destroyed(&self) -> bool {
        matches!(*self.state.read(), State::Destroyed)
    }
}

fn destroyed() -> Failure {
    Failure::argument("the communicator has been destroyed")
}
