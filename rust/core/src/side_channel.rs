use crate::{Rank, Result};
use std::time::Duration;

/// Is given each blob with its sender.
pub type Listener = Box<dyn Fn(Rank, &[u8]) + Send + Sync>;

/// How the ranks of a running group trade small blobs, of up to about 64 KiB, without the store.
///
/// Ranks are the group's. A blob that arrives before it is asked for is kept.
pub trait SideChannel: Send + Sync {
    /// Never waits for the peer. Blobs to one rank arrive in order.
    fn send(&self, to: Rank, key: &str, bytes: &[u8]) -> Result<()>;

    /// Sends to all other ranks, and never waits for one.
    fn broadcast(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// Takes the oldest blob that `from` gave under `key`, sleeping for at most `limit`.
    fn receive(&self, from: Rank, key: &str, limit: Duration) -> Option<Vec<u8>>;

    /// Has `listener` take all blobs under `key`, those that have come already too. It runs on a
    /// thread that has other work, so it must neither block nor send.
    fn listen(&self, key: &str, listener: Listener);
}
