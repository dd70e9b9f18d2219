//! Handles that are reused and never destroyed.
//!
//! Torch's allocator may record an event on a stream long after its group is gone, and freeing host
//! memory would wait for the whole device.

use parking_lot::Mutex;
use rsccl_core::Result;

/// A handle that returns to its pool when dropped.
pub struct Pooled<T: Copy + 'static> {
    handle: T,
    pool: &'static Mutex<Vec<T>>,
}

impl<T: Copy> Pooled<T> {
    #[inline]
    pub(super) fn take(
        pool: &'static Mutex<Vec<T>>,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<Self> {
        let spare = pool.lock().pop();
        Ok(Self { handle: spare.map_or_else(create, Ok)?, pool })
    }

    pub fn get(&self) -> T {
        self.handle
    }
}

impl<T: Copy> Drop for Pooled<T> {
    fn drop(&mut self) {
        self.pool.lock().push(self.handle);
    }
}
