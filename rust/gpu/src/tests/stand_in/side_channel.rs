//! The control links of a group whose ranks are all in this process.

use parking_lot::{Condvar, Mutex};
use rsccl_core::{Listener, Rank, Result, SideChannel};
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

type Blobs = VecDeque<Vec<u8>>;

#[derive(Default)]
struct Inbox {
    blobs: Mutex<HashMap<(Rank, String), Blobs>>,
    arrived: Condvar,
    listeners: Mutex<HashMap<String, Listener>>,
}

pub struct ControlLinks {
    rank: Rank,
    inboxes: Arc<[Inbox]>,
}

impl ControlLinks {
    /// Each rank's end.
    pub fn between(size: usize) -> Vec<Arc<Self>> {
        let inboxes: Arc<[_]> = (0..size).map(|_| Inbox::default()).collect();
        (0..size).map(|rank| Arc::new(Self { rank, inboxes: inboxes.clone() })).collect()
    }
}

impl SideChannel for ControlLinks {
    fn send(&self, to: Rank, key: &str, bytes: &[u8]) -> Result<()> {
        let inbox = &self.inboxes[to];
        match inbox.listeners.lock().get(key) {
            Some(listener) => listener(self.rank, bytes),
            None => inbox
                .blobs
                .lock()
                .entry((self.rank, key.into()))
                .or_default()
                .push_back(bytes.into()),
        }
        inbox.arrived.notify_all();
        Ok(())
    }

    fn broadcast(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let mut others = (0..self.inboxes.len()).filter(|rank| *rank != self.rank);
        others.try_for_each(|to| self.send(to, key, bytes))
    }

    fn receive(&self, from: Rank, key: &str, limit: Duration) -> Option<Vec<u8>> {
        let (inbox, label) = (&self.inboxes[self.rank], (from, key.to_owned()));
        let mut blobs = inbox.blobs.lock();
        inbox.arrived.wait_while_for(
            &mut blobs,
            |it| it.get(&label).is_none_or(VecDeque::is_empty),
            limit,
        );
        blobs.get_mut(&label)?.pop_front()
    }

    fn listen(&self, key: &str, listener: Listener) {
        self.inboxes[self.rank].listeners.lock().insert(key.into(), listener);
    }
}
