//! The crate as a library for `ctypes`, which any Python can load.

use std::ffi::{CString, c_char};

/// # Safety
/// As for [`rsccl_stacks::attach`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn attach() -> bool {
    // SAFETY: the conditions are the same.
    unsafe { rsccl_stacks::attach() }
}

/// A line for each thread. The text is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn read_stacks() -> *const c_char {
    let mut text = String::new();
    for thread in rsccl_stacks::threads() {
        let frames: Vec<_> = thread.frames.iter().map(ToString::to_string).collect();
        text += &format!("{}|{}|{}\n", thread.is_main, thread.holds_gil, frames.join("|"));
    }
    CString::new(text).expect("frames have no control characters").into_raw()
}
