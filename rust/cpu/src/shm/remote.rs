//! Reads another process's own memory, which saves the copy into shared memory.
//!
//! Containers and Yama often forbid it, so every user has another way. Nothing is ever written like
//! this: a rank that has failed could not stop its peer from doing so.

use rsccl_core::schedule::Span;
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;

/// A random value in this process, by which a peer can tell that it reads the right one. In another
/// namespace the same id means another process.
pub struct Landmark(Box<[u8; 16]>);

/// Where a process keeps its [`Landmark`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Whereabouts {
    pid: i32,
    addr: usize,
    value: [u8; 16],
}

impl Landmark {
    pub fn new() -> Self {
        Self(Box::new(rsccl_net::random()))
    }

    pub fn whereabouts(&self) -> Whereabouts {
        Whereabouts { pid: std::process::id() as i32, addr: self.0.as_ptr() as _, value: *self.0 }
    }
}

pub struct RemoteMemory {
    whereabouts: Whereabouts,
    is_readable: OnceLock<bool>,
}

impl RemoteMemory {
    pub fn new(whereabouts: Whereabouts) -> Self {
        Self { whereabouts, is_readable: OnceLock::new() }
    }

    fn is_readable(&self) -> bool {
        *self.is_readable.get_or_init(|| {
            let (Whereabouts { addr, value, .. }, mut found) = (self.whereabouts, [0; 16]);
            let to = Span { addr: found.as_mut_ptr() as usize, len: found.len() };
            // SAFETY: the span is `found`.
            (unsafe { self.copy(to, addr) }) && found == value
        })
    }

    /// Says whether all of `to` was filled from the address `from`. The bytes count only once the
    /// other process has confirmed that it still held them.
    ///
    /// # Safety
    /// `to` is writable.
    pub unsafe fn read(&self, to: Span, from: usize) -> bool {
        // SAFETY: the conditions are the same.
        self.is_readable() && unsafe { self.copy(to, from) }
    }

    unsafe fn copy(&self, to: Span, from: usize) -> bool {
        let [local, remote] =
            [to.addr, from].map(|addr| libc::iovec { iov_base: addr as _, iov_len: to.len });
        // SAFETY: the caller vouches for `to`, and the kernel checks the other address.
        let copied =
            unsafe { libc::process_vm_readv(self.whereabouts.pid, &local, 1, &remote, 1, 0) };
        copied == to.len as isize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_landmark_is_never_read() {
        let (landmark, source, mut copy) = (Landmark::new(), [7_u8; 4], [0_u8; 4]);
        let stranger = RemoteMemory::new(Whereabouts { value: [0; 16], ..landmark.whereabouts() });
        let to = Span { addr: copy.as_mut_ptr() as usize, len: copy.len() };
        // SAFETY: the span is `copy`.
        assert!(!unsafe { stranger.read(to, source.as_ptr() as usize) });
        assert_eq!(copy, [0; 4]);
    }
}
