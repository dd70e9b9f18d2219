//! The receives that no message has matched yet.

use super::transfer::Transfer;
use rsccl_core::Rank;
use std::collections::BTreeMap;

/// A receive's source, unless it takes any, then its tag and how many were posted before it.
pub type Key = (Option<Rank>, i32, u64);

/// A tree, because one of a few entries allocates nothing as they come and go.
#[derive(Default)]
pub struct Posted {
    receives: BTreeMap<Key, Transfer>,
    count: u64,
}

impl Posted {
    pub fn push(&mut self, receive: Transfer) -> Key {
        let key = (receive.call.peer(), receive.call.tag, self.count);
        self.count += 1;
        self.receives.insert(key, receive);
        key
    }

    /// The oldest that takes a message from `source` with `tag`.
    pub fn find(&self, source: Rank, tag: i32) -> Option<Key> {
        let oldest =
            |source| self.receives.range((source, tag, 0)..=(source, tag, u64::MAX)).next();
        let candidates = [Some(source), None].into_iter().filter_map(oldest);
        candidates.map(|(key, _)| *key).min_by_key(|(_, _, number)| *number)
    }

    pub fn get(&self, key: Key) -> &Transfer {
        &self.receives[&key]
    }

    pub fn remove(&mut self, key: Key) -> Transfer {
        self.receives.remove(&key).expect("the key is a posted receive's")
    }

    /// Whether any asks for just this `source`, which may be any rank.
    pub fn names(&self, source: Option<Rank>) -> bool {
        let mut from = self.receives.range((source, i32::MIN, 0)..);
        from.next().is_some_and(|(key, _)| key.0 == source)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Transfer> {
        self.receives.values()
    }
}
