//! Descriptors that a forked child does not inherit.
//!
//! `CLOEXEC` covers `exec`, but data loaders fork and stay. A child that kept a dead rank's sockets
//! open would hide that death from every peer.

use std::cell::UnsafeCell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Once;

/// Owns a descriptor that is no standard stream's, and in a forked child refers to `/dev/null`.
#[derive(Debug)]
pub struct Private<T: AsRawFd>(ManuallyDrop<T>);

impl<T: AsRawFd> Private<T> {
    /// Runs `open` while no thread can fork. It must not block, or open or drop another `Private`.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers live as long as the process and are safe around a fork.
            unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(forget_in_child)) };
        });
        with_descriptors(|descriptors| {
            let inner = rsccl_os::descriptor::open(open)?;
            descriptors.push(inner.as_raw_fd());
            Ok(Self(ManuallyDrop::new(inner)))
        })
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        let fd = self.0.as_raw_fd();
        with_descriptors(|descriptors| {
            descriptors.retain(|&other| other != fd);
            // SAFETY: the value is dropped once, here, and never used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        });
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsRawFd> AsRawFd for Private<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl<T: AsRawFd + AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A pthread mutex, because it is held from one fork handler to the next.
struct Registry {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    descriptors: UnsafeCell<Vec<RawFd>>,
}

// SAFETY: `descriptors` is touched only while `mutex` is held.
unsafe impl Sync for Registry {}

static REGISTRY: Registry = Registry {
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    descriptors: UnsafeCell::new(Vec::new()),
};

fn with_descriptors<R>(change: impl FnOnce(&mut Vec<RawFd>) -> R) -> R {
    struct Held;
    impl Drop for Held {
        fn drop(&mut self) {
            unlock();
        }
    }
    lock();
    let _held = Held;
    // SAFETY: the mutex is held.
    change(unsafe { &mut *REGISTRY.descriptors.get() })
}

extern "C" fn lock() {
    // SAFETY: the mutex is static and initialized.
    unsafe { libc::pthread_mutex_lock(REGISTRY.mutex.get()) };
}

extern "C" fn unlock() {
    // SAFETY: every call follows a `lock` by the same thread.
    unsafe { libc::pthread_mutex_unlock(REGISTRY.mutex.get()) };
}

/// Replaces rather than closes, so that an owner dropped in the child closes nobody else's file.
extern "C" fn forget_in_child() {
    // SAFETY: the mutex has been held since before the fork, and these calls are async-signal-safe.
    unsafe {
        let descriptors = &mut *REGISTRY.descriptors.get();
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for &fd in descriptors.iter() {
            if libc::dup3(null, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        libc::close(null);
        descriptors.clear();
    }
    unlock();
}
