//! The one way to start a thread, so that no panic ends one in silence.

use crate::descriptor::occupy_standard_streams;
use rsccl_core::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{self, JoinHandle};

/// NCCL's search of a large topology and Python's callbacks both outgrow Rust's 2 MiB: the
/// first takes about 16 for 72 GPUs. Only the pages that are touched take memory.
const STACK_BYTES: usize = 32 << 20;

/// Starts the thread `rsccl-{name}`. If `body` panics, that is logged, and `on_panic` gets the error
/// with which to fail the groups that relied on the thread.
pub fn spawn(
    name: &'static str,
    body: impl FnOnce() + Send + 'static,
    on_panic: impl FnOnce(Error) + Send + 'static,
) -> Result<JoinHandle<()>> {
    // The thread may open files, or call a library that does.
    occupy_standard_streams();
    let run = move || contain_panic(body).unwrap_or_else(on_panic);
    let builder = thread::Builder::new().name(format!("rsccl-{name}")).stack_size(STACK_BYTES);
    builder.spawn(run).map_err(|cause| {
        let limits = "see `ulimit -u`, `ulimit -v` and the container's limit on processes";
        Error::system(format_args!("starting the {name} thread"), format_args!("{cause}; {limits}"))
    })
}

/// Waits for the thread to end, unless this is that thread: a failure's callback can drop the last
/// handle of a group on any of them.
pub fn join(handle: JoinHandle<()>) {
    if handle.thread().id() != thread::current().id() {
        let _ = handle.join();
    }
}

/// Runs `body`, and turns a panic into an error, which is logged too.
#[inline]
pub fn contain_panic<R>(body: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| describe(&*panic))
}

#[cold]
fn describe(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let thread = thread::current();
    let name = thread.name().unwrap_or("of the caller");
    let error = Error::system("a bug in rsccl", format_args!("the thread {name} panicked: {text}"));
    tracing::error!("{error}");
    error
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    #[test]
    fn a_panic_becomes_an_error_that_names_the_thread_and_the_cause() {
        let (report, reported) = channel();
        let on_panic = move |error: Error| report.send(error.message).unwrap();
        join(spawn("test", || panic!("{} is too many", 3), on_panic).unwrap());
        let expected = "a bug in rsccl: the thread rsccl-test panicked: 3 is too many";
        assert_eq!(reported.try_recv().unwrap(), expected);
    }
}
