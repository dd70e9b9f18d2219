//! Blobs that have arrived and that nobody has asked for yet.

use parking_lot::{Condvar, Mutex};
use rsccl_core::Rank;
use rsccl_core::watch::Blob;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

#[derive(Default)]
pub struct Inbox {
    /// No queue is empty.
    queues: Mutex<HashMap<(Rank, String), VecDeque<Vec<u8>>>>,
    arrived: Condvar,
}

impl Inbox {
    pub fn put(&self, from: Rank, Blob { key, bytes }: Blob) {
        self.queues.lock().entry((from, key)).or_default().push_back(bytes);
        self.arrived.notify_all();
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
