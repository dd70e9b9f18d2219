//! NCCL's result codes, and the message behind the last one.

use parking_lot::Mutex;
use rsccl_engine::{Error, ErrorKind, nccl_version};
use rsccl_nccl_sys::Status;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// The first release whose header has `ncclTimeout`.
const NCCL_WITH_TIMEOUT: (i32, i32, i32) = (2, 30, 3);

static LAST: Mutex<Option<String>> = Mutex::new(None);

/// Any result but success.
#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    /// The real NCCL keeps the messages of its own failures.
    pub message: Option<String>,
}

impl Failure {
    pub const IN_PROGRESS: Self = Self { status: Status::IN_PROGRESS, message: None };

    #[cold]
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: Some(format!("rsccl: {message}")) }
    }

    pub fn argument(message: impl Display) -> Self {
        Self::new(Status::INVALID_ARGUMENT, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Status::INVALID_USAGE, message)
    }

    /// Makes this the last error, and says whether it was not already.
    pub fn record(&self) -> bool {
        self.status != Status::IN_PROGRESS
            && std::mem::replace(&mut *LAST.lock(), self.message.clone()) != self.message
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let has_timeout = || nccl_version().is_ok_and(|version| version >= NCCL_WITH_TIMEOUT);
        let status = match error.kind {
            ErrorKind::InvalidArgument => Status::INVALID_ARGUMENT,
            ErrorKind::Unsupported | ErrorKind::Mismatch => Status::INVALID_USAGE,
            ErrorKind::Timeout if has_timeout() => Status::TIMEOUT,
            ErrorKind::Timeout | ErrorKind::PeerLost | ErrorKind::Aborted => Status::REMOTE_ERROR,
            _ if error.message.contains("DriverError") => Status::UNHANDLED_CUDA_ERROR,
            _ => Status::SYSTEM_ERROR,
        };
        Self::new(status, error)
    }
}

/// Runs the body of the exported `function`. No panic leaves it.
#[inline]
pub fn answer(function: &str, body: impl FnOnce() -> Result) -> Status {
    let on_panic = |error| Err(Failure::new(Status::INTERNAL_ERROR, error));
    let Err(failure) = rsccl_os::thread::contain_panic(body).unwrap_or_else(on_panic) else {
        return Status::SUCCESS;
    };
    // Many programs print only the code's text.
    if failure.record()
        && let Some(message) = &failure.message
    {
        tracing::warn!("{function}: {}", message.trim_start_matches("rsccl: "));
    }
    failure.status
}

pub fn last_message() -> Option<String> {
    LAST.lock().clone()
}

/// A copy that lasts until this thread asks for another.
pub fn lend(message: &str) -> *const c_char {
    thread_local!(static LENT: RefCell<CString> = RefCell::default());
    let text = || CString::new(message.replace('\0', " ")).unwrap_or_default();
    let keep = |lent: &RefCell<CString>| {
        lent.replace(text());
        lent.borrow().as_ptr()
    };
    // An exit handler comes after the thread's storage is gone.
    LENT.try_with(keep).unwrap_or_else(|_| text().into_raw())
}

pub fn describe(status: Status) -> &'static CStr {
    match status {
        Status::SUCCESS => c"no error",
        Status::UNHANDLED_CUDA_ERROR => c"unhandled cuda error (see ncclGetLastError)",
        Status::SYSTEM_ERROR => c"unhandled system error (see ncclGetLastError)",
        Status::INTERNAL_ERROR => c"internal error (see ncclGetLastError)",
        Status::INVALID_ARGUMENT => c"invalid argument (see ncclGetLastError)",
        Status::INVALID_USAGE => c"invalid usage (see ncclGetLastError)",
        Status::REMOTE_ERROR => c"remote process exited or network error (see ncclGetLastError)",
        Status::IN_PROGRESS => c"NCCL operation in progress",
        Status::TIMEOUT => c"timeout (see ncclGetLastError)",
        _ => c"unknown result code",
    }
}
