//! Calls the real NCCL.

use crate::failure::{Failure, Result};
use rsccl_nccl_sys::{Status, library};
use std::sync::OnceLock;

/// Gives what the real NCCL's function returns, or the failure to find it.
macro_rules! real_value {
    ($function:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        $crate::real::address(stringify!($function), &ADDRESS).map(|address| {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the type is the one in nccl.h, and the arguments are the program's own.
            unsafe { std::mem::transmute::<usize, Function>(address)($($arg),*) }
        })
    }};
}

/// The same for a function that returns a result code.
macro_rules! real {
    ($function:ident($($arg:ident: $type:ty),*)) => {
        $crate::real::real_value!($function($($arg: $type),*) -> rsccl_nccl_sys::Status)
            .and_then($crate::real::check)
    };
}

pub(crate) use {real, real_value};

pub fn address(function: &str, known: &OnceLock<usize>) -> Result<usize> {
    if let Some(address) = known.get() {
        return Ok(*address);
    }
    let unloaded = |cause| format!("{function} needs the real NCCL, which did not load: {cause}");
    let library = library().map_err(|cause| Failure::new(Status::SYSTEM_ERROR, unloaded(cause)))?;
    // SAFETY: any function's address is an integer.
    let found = unsafe { library.get::<usize>(function) }.map_err(|_| {
        Failure::usage(format_args!("{function} is left to the real NCCL, which is too old for it"))
    })?;
    Ok(*known.get_or_init(|| *found))
}

pub fn check(status: Status) -> Result {
    if status == Status::SUCCESS { Ok(()) } else { Err(Failure { status, message: None }) }
}
