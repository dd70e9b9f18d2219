//! Errors on their way to C++.

use crate::ffi::Category;
use crate::phrases;
use rsccl_engine::{Error, ErrorKind};
use rsccl_os::thread::contain_panic;
use std::fmt;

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
        let (letter, phrase) = (char::from(category(&self.0).repr), phrases::of_kind(self.0.kind));
        write!(f, "{letter}{}{phrase}", self.0)
    }
}

/// Runs `call`, and keeps a panic from crossing into C++.
#[inline]
pub fn guarded<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Failure> {
    contain_panic(call).flatten().map_err(Failure)
}
