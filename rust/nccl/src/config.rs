//! A communicator's settings, from its `ncclConfig_t` and the environment.

use crate::failure::{Failure, Result};
use crate::pointers::In;
use rsccl_engine::{Config, NcclConfig};
use rsccl_nccl_sys as sys;
use std::time::Duration;

const TIMEOUT: &str = "RSCCL_NCCL_TIMEOUT";

#[derive(Clone)]
pub struct Settings {
    pub engine: Config,
    pub timeout: Duration,
    /// Whether the call that makes the communicator waits for the other ranks.
    pub is_blocking: bool,
}

impl Settings {
    pub fn new() -> Result<Self> {
        let mut engine = Config::default();
        // The program ends failed work itself, with `ncclCommAbort`.
        engine.leaves_stuck_work = true;
        // Only a split's few bytes travel on the CPU.
        engine.shared_memory_bytes = Some(0);
        Ok(Self { engine, timeout: timeout()?, is_blocking: true })
    }

    /// What `given` says in their place, unless it is null.
    pub fn with(mut self, given: In<sys::Config>) -> Result<Self> {
        let Some(given) = given.raw() else { return Ok(self) };
        // SAFETY: the pointer is the caller's.
        let given = unsafe { sys::Config::read(given) }.ok_or_else(|| {
            Failure::argument("the ncclConfig_t did not start as NCCL_CONFIG_INITIALIZER")
        })?;
        self.is_blocking = match given.blocking {
            0 => false,
            1 | sys::Config::UNSET => true,
            other => {
                return Err(Failure::argument(format_args!("blocking is {other}, not 0 or 1")));
            }
        };
        // SAFETY: its texts are the caller's too.
        self.engine.nccl = unsafe { NcclConfig::from_raw(given, rsccl_engine::nccl_version()?) };
        Ok(self)
    }
}

fn timeout() -> Result<Duration> {
    let value = std::env::var_os(TIMEOUT).unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(Duration::MAX);
    }
    let seconds = value.trim().parse().ok().filter(|seconds| *seconds >= 0.001);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Failure::argument(format_args!("{TIMEOUT}={value} is not valid; give seconds, or unset it"))
    })
}
