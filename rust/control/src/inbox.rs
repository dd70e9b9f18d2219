//! Blobs that have arrived and that nobody has asked for yet.

use parking_lot::{Condvar, Mutex};
use rsccl_core::watch::Blob;
use rsccl_core::{Listener, Rank};
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// A blob's sender and key.
type Address = (Rank, String);

#[derive(Default)]
pub struct Inbox {
    /// No queue is empty.
    queues: Mutex<HashMap<Address, VecDeque<Vec<u8>>>>,
    arrived: Condvar,
    /// Locked first.
    listeners: Mutex<HashMap<String, Listener>>,
}

impl Inbox {
    pub fn put(&self, from: Rank, Blob { key, bytes }: Blob) {
        let listeners = self.listeners.lock();
        if let Some(listener) = listeners.get(&key) {
            return listener(from, &bytes);
        }
        self.queues.lock().entry((from, key)).or_default().push_back(bytes);
        self.arrived.notify_all();
    }

    pub fn listen(&self, key: &str, listener: Listener) {
        let mut listeners = self.listeners.lock();
        for ((from, _), queue) in self.queues.lock().extract_if(|label, _| label.1 == key) {
            queue.iter().for_each(|bytes| listener(from, bytes));
        }
        listeners.insert(key.into(), listener);
    }

    pub fn take(&self, from: Rank, key: &str, limit: Duration) -> Option<Vec<u8>> {
        let (mut queues, label) = (self.queues.lock(), (from, key.to_owned()));
        self.arrived.wait_while_for(&mut queues, |it| !it.contains_key(&label), limit);
        let mut queue = queues.remove(&label)?;
        let bytes = queue.pop_front();
        if !queue.is_empty() {
            queues.insert(label, queue);
        }
        bytes
    }
}
