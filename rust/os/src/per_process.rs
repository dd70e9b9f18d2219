//! Statics of which a forked child gets its own: the parent's threads are not there, and may have
//! held any of the locks.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

pub struct PerProcess<T> {
    /// With the process that made it.
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<T>,
}

impl<T: Default> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared: PhantomData }
    }

    pub fn get(&self) -> &T {
        let pid = std::process::id();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|it| it.0 == pid) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((pid, T::default())));
            let _ =
                self.current.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
