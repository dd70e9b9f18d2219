//! Errors on their way to C++.

use crate::ffi::Category;
use rsccl_engine::{Error, ErrorKind};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// cxx carries only an error's text, so the text starts with its [`Category`], as one letter.
pub struct Failure(pub Error);

pub fn category(error: &Error) -> Category {
    match error.kind {
        ErrorKind::InvalidArgument => Category::Argument,
        ErrorKind::Store => Category::Store,
        ErrorKind::Timeout => Category::Timeout,
        ErrorKind::PeerLost => Category::Remote,
        _ => Category::Other,
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", char::from(category(&self.0).repr), self.0)
    }
}

/// Runs `call`, and keeps a panic from crossing into C++.
#[inline]
pub fn guarded<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Failure> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        Err(Error::system("a bug in rsccl", text.unwrap_or("it panicked")))
    });
    outcome.map_err(Failure)
}
