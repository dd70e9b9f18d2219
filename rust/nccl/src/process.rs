//! Sets the engine up for a process that has no Python to do it.

use rsccl_engine::{Error, Result};
use std::cell::RefCell;
use std::sync::{Once, OnceLock};

type Stop = Box<dyn FnMut() -> bool>;

thread_local!(static STOP: RefCell<Option<Stop>> = const { RefCell::new(None) });

/// Comes before an id or a communicator is made. Merely loading the library does nothing.
pub fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        // The ranks of a communicator may come from jobs that each have a master of their own.
        rsccl_net::ignore_master();
        rsccl_control::set_trace_suffix("-nccl");
        rsccl_engine::set_interrupt(is_stopped);
        rsccl_engine::start_logging()
    };
    STARTED.get_or_init(start).clone()?;
    match std::env::var_os("NCCL_COMM_ID") {
        None => Ok(()),
        Some(_) => Err(Error::unsupported(
            "NCCL_COMM_ID is not supported: unset it, and give all ranks one rank's unique id",
        )),
    }
}

/// Many programs exit with their communicators open, and must not seem to have died. Handlers run
/// newest first, so this comes once CUDA and NCCL have registered theirs.
pub fn leave_at_exit() {
    extern "C" fn leave() {
        let _ = rsccl_os::thread::contain_panic(rsccl_engine::prepare_exit);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(leave) });
}

/// Runs `wait`, whose calls to the engine give up once `stop` says so.
pub fn stoppable<T>(stop: impl FnMut() -> bool + 'static, wait: impl FnOnce() -> T) -> T {
    STOP.set(Some(Box::new(stop)));
    let result = wait();
    STOP.set(None);
    result
}

fn is_stopped() -> bool {
    STOP.try_with(|stop| stop.borrow_mut().as_mut().is_some_and(|stop| stop())).unwrap_or(false)
}
