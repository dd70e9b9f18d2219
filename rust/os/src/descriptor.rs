//! Opening descriptors in a process that may have closed its standard streams, or have none left.

use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use std::io;
use std::os::fd::AsRawFd;

#[derive(Debug, thiserror::Error)]
#[error("too many open files: this process is at its limit of {0}; raise it with `ulimit -n`")]
struct FileLimit(u64);

/// Runs `open`, whose descriptors will not be 0, 1 or 2. Running out of them gives an error that
/// names the limit.
pub fn open<T>(open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    occupy_standard_streams();
    open().map_err(|error| if is_at_limit(&error) { limit_error() } else { error })
}

/// The error for a process that can open no more.
pub fn limit_error() -> io::Error {
    io::Error::other(FileLimit(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)))
}

/// Whether `error` means that this process can open no more.
pub fn is_at_limit(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
        || error.get_ref().is_some_and(|cause| cause.is::<FileLimit>())
}

/// Puts `/dev/null` in the place of each standard stream that is closed. Otherwise the next socket
/// would get its number, and with it whatever anyone prints.
pub(crate) fn occupy_standard_streams() {
    while let Ok(null) =
        rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        && null.as_raw_fd() <= libc::STDERR_FILENO
    {
        std::mem::forget(null);
    }
}
