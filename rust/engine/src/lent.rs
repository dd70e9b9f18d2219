//! Copies of what an epoch holds, for callers who borrow it from the group.

use parking_lot::Mutex;
use std::sync::Arc;

pub struct Lent<T>(Mutex<Vec<Arc<T>>>);

impl<T> Default for Lent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone + PartialEq> Lent<T> {
    /// An equal value that lasts as long as this does.
    pub fn lend(&self, value: &T) -> &T {
        let mut copies = self.0.lock();
        let place = copies.iter().rposition(|copy| **copy == *value).unwrap_or_else(|| {
            copies.push(Arc::new(value.clone()));
            copies.len() - 1
        });
        // SAFETY: a copy never moves or changes, and is dropped only with `self`.
        unsafe { &*Arc::as_ptr(&copies[place]) }
    }
}
