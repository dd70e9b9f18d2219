//! Reads the Python stacks of this process without the GIL, which a stuck thread may hold for ever.
//!
//! CPython's own way to do that, in `faulthandler`, follows pointers that other threads may be
//! freeing, and can crash. Here the kernel copies each piece of memory, so a bad pointer is a
//! failed read. The worst that a race can do is to cut short the stack of a running thread.
//!
//! Where the interpreter keeps things differs with every release. [`attach`] measures that once, on
//! frames that the public API describes, and keeps the result only if it reproduces them.
//! Nothing is linked against Python, and nothing is added to the running program's path.

mod layout;
mod lines;
mod memory;
mod sample;
mod walk;

use layout::Layout;
use memory::Memory;
use rsccl_core::watch::RawThread;
use sample::Sample;
use std::sync::OnceLock;
use walk::Walk;

static LAYOUT: OnceLock<Layout> = OnceLock::new();

/// Prepares for [`threads`], and returns whether this interpreter can be read.
///
/// # Safety
/// This thread holds the GIL. It should be some calls deep in Python, as during an import.
pub unsafe fn attach() -> bool {
    let attempt = || {
        // SAFETY: the caller holds the GIL.
        let (sample, memory) = (unsafe { Sample::take() }?, Memory::open()?);
        let layout = Layout::measure(&sample, &memory)?;
        let read = Walk::new(&layout, &memory).frames(sample.thread);
        let read = read.iter().map(|frame| (&frame.function, frame.line as usize));
        let known = sample.frames.iter().map(|frame| (&frame.function, frame.line));
        read.take(sample.frames.len()).eq(known).then_some(layout)
    };
    // A thread that starts or ends meanwhile can spoil one attempt.
    attempt().or_else(attempt).map(|layout| LAYOUT.get_or_init(|| layout)).is_some()
}

/// The threads that are in Python code, the main one first. There are none before [`attach`].
pub fn threads() -> Vec<RawThread> {
    let read = || Some(Walk::new(LAYOUT.get()?, &Memory::open()?).threads());
    read().unwrap_or_default()
}
