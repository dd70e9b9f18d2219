//! Spares blocking calls on the default stream their event, which costs the host more than all the
//! rest of a call. One event, recorded a little later, marks the end of all of them.
//!
//! Only the default stream can be marked from another thread: any other may be capturing a graph
//! by then, or be gone. That thread is not the watchdog, because recording blocks while a stuck
//! stream's queue is full, and that is just when the timeout must fire.

use parking_lot::Mutex;
use rsccl_core::{Error, Result};
use rsccl_os::thread;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

const QUEUED_REQUESTS: usize = 16;

/// A channel, whose calls on the default stream may have no event behind them yet.
pub trait Unmarked: Send + Sync {
    /// Records one. It may block while the GPU is stuck.
    fn mark(&self) -> Result<()>;
    /// The same on a thread that has not entered the device.
    fn mark_in_background(&self) -> Result<()>;
    /// Fails its group.
    fn fail(&self, error: Error);
}

#[derive(Default)]
pub struct Marker {
    /// The channel whose calls are last on the default stream, and their timeout.
    last: Mutex<Option<(Weak<dyn Unmarked>, Duration)>>,
    thread: Mutex<Option<SyncSender<Arc<dyn Unmarked>>>>,
}

impl Marker {
    /// Comes before an unmarked call. Earlier calls must not be timed by a later one's timeout.
    #[inline]
    pub fn precede(&self, channel: &Arc<impl Unmarked + 'static>, timeout: Duration) -> Result<()> {
        let is_alike = |last: &(Weak<dyn Unmarked>, Duration)| {
            std::ptr::addr_eq(last.0.as_ptr(), Arc::as_ptr(channel)) && last.1 == timeout
        };
        if !self.last.lock().as_ref().is_some_and(is_alike) {
            self.flush()?;
            *self.last.lock() = Some((Arc::downgrade(channel) as _, timeout));
        }
        Ok(())
    }

    /// Comes before the default stream is made to wait for anything else.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        let last = self.last.lock().take();
        last.and_then(|(channel, _)| channel.upgrade()).map_or(Ok(()), |channel| channel.mark())
    }

    /// Has `channel` marked soon, without waiting for that.
    pub fn request(&self, channel: Arc<dyn Unmarked>) -> Result<()> {
        let mut thread = self.thread.lock();
        let requests = match &mut *thread {
            Some(requests) => requests,
            None => {
                let (requests, queue) = sync_channel::<Arc<dyn Unmarked>>(QUEUED_REQUESTS);
                let serve = move || {
                    for channel in queue {
                        // A failure shows again in the watchdog's own calls.
                        if let Err(panic) = thread::contain_panic(|| channel.mark_in_background()) {
                            channel.fail(panic);
                        }
                    }
                };
                thread::spawn("marker", serve, drop)?;
                thread.insert(requests)
            }
        };
        // The watchdog asks again if the queue is full.
        let _ = requests.try_send(channel);
        Ok(())
    }
}
