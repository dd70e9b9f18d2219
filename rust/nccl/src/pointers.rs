//! The caller's pointers. Only an exported function receives one, so it is null or valid.

use crate::failure::{Failure, Result};
use std::ffi::c_int;

/// It stays valid until the call's group has ended.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

// SAFETY: the caller leaves the place alone while the call runs, on whatever thread.
unsafe impl<T: Send> Send for Out<T> {}

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        self.set_at(0, value)
    }

    /// `index` is within the array that the caller has passed.
    pub fn set_at(self, index: usize, value: T) -> Result {
        if self.0.is_null() {
            return Err(Failure::argument("the pointer for the result is null"));
        }
        // SAFETY: see the module.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn raw(self) -> Option<*const T> {
        (!self.0.is_null()).then_some(self.0)
    }

    pub fn get(self) -> Option<T> {
        // SAFETY: see the module.
        self.raw().map(|pointer| unsafe { pointer.read_unaligned() })
    }

    /// `count` is the length that the caller has given, and `what` names the array.
    pub fn array(self, count: c_int, what: &str) -> Result<Vec<T>> {
        let (Some(first), Ok(count @ 1..)) = (self.raw(), usize::try_from(count)) else {
            return Err(Failure::argument(format_args!("the list of {what} is null or empty")));
        };
        // SAFETY: see the module.
        Ok((0..count).map(|index| unsafe { first.add(index).read_unaligned() }).collect())
    }
}
