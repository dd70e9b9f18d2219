//! Standard error may be closed, or a pipe that nobody reads any more. So a thread with no other
//! work writes to it.

use crate::{PerProcess, thread};
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::FromRawFd;
use std::time::Duration;

/// How long a line may take before the stream counts as stuck.
const PATIENCE: Duration = Duration::from_millis(250);
/// Lines beyond these are dropped.
const MOST_QUEUED: usize = 1024;

static OUTLET: PerProcess<Outlet> = PerProcess::new();

/// Each write is one line. It has normally gone out on return, in case the process is about to end.
/// A write never fails, and nobody waits for a stream that is stuck.
pub struct Stderr;

#[derive(Default)]
struct Outlet {
    state: Mutex<State>,
    written: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Vec<u8>>,
    has_writer: bool,
    is_stuck: bool,
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let outlet = OUTLET.get();
        let mut state = outlet.state.lock();
        if state.queue.len() < MOST_QUEUED {
            state.queue.push_back(line.to_vec());
        }
        if !state.has_writer {
            state.has_writer = thread::spawn("log", || outlet.drain(), drop).is_ok();
        }
        if !state.is_stuck {
            outlet.written.wait_while_for(&mut state, |state| state.has_writer, PATIENCE);
            state.is_stuck = state.has_writer;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Outlet {
    fn drain(&self) {
        block_sigpipe();
        // SAFETY: it is never closed. The standard library's handle has a lock, which a fork could
        // leave held.
        let mut stream = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
        let mut state = self.state.lock();
        while let Some(line) = state.queue.pop_front() {
            MutexGuard::unlocked(&mut state, || drop(stream.write_all(&line)));
        }
        (state.has_writer, state.is_stuck) = (false, false);
        self.written.notify_all();
    }
}

/// Many command-line programs restore that signal's default, which ends the process.
fn block_sigpipe() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call initializes the set, and the mask is this thread's alone.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}
