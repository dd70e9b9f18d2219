//! Frees communicators. NCCL may block there, on peers, on other communicators or on CUDA graphs,
//! so each one gets a thread, and callers wait only so long.

use crate::channel::{Channel, Line, Link};
use crate::pace::poll_for;
use parking_lot::RwLock;
use rsccl_core::Result;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

/// How long a call that is inside NCCL gets to leave before its communicator is freed under it.
const LAUNCH_GRACE: Duration = Duration::from_millis(100);
const REVOKED_LAUNCH_GRACE: Duration = Duration::from_secs(2);
const GRAPH_POLL: Duration = Duration::from_millis(50);

/// Whether the process is exiting. Threads hold it shared while they are inside NCCL.
static EXITING: RwLock<bool> = RwLock::new(false);

/// Waits up to `limit` for communicators that are being freed, and frees no more after that.
/// Call it before the process exits, since CUDA unloads under threads that still use it.
pub fn finish_teardowns(limit: Duration) {
    if let Some(mut exiting) = EXITING.try_write_for(limit) {
        *exiting = true;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Nothing is in flight.
    Destroy,
    Abort,
}

pub fn spawn(channel: &Arc<Channel>, ending: Ending) -> Option<JoinHandle<()>> {
    let channel = channel.clone();
    let run = move || {
        if let Err(error) = end(&channel, ending) {
            tracing::debug!("could not free a communicator: {error}");
        }
    };
    std::thread::Builder::new().name("rsccl-teardown".into()).spawn(run).ok()
}

pub fn wait_for(threads: &[JoinHandle<()>], limit: Duration) {
    poll_for(limit, || threads.iter().all(JoinHandle::is_finished));
}

fn end(channel: &Channel, ending: Ending) -> Result<()> {
    let device = channel.seat.device;
    let _entered = device.enter_in_background()?;
    if ending == Ending::Abort {
        if let Ok(arena) = channel.arena() {
            arena.abort();
        }
        if let Some(Link::Mailboxes(mailboxes)) = &*channel.link.read() {
            mailboxes.abort()?;
        }
    }
    let Some(link) = seize(channel) else { return Ok(()) };
    if let (Ending::Abort, Link::Nccl(comm)) = (ending, &link) {
        unless_exiting(|| device.nccl.abort(*comm))?;
    }
    while channel.replays.any_graph_lives() {
        std::thread::sleep(GRAPH_POLL);
    }
    // Freeing peer memory must not begin once the process is exiting, either.
    let owned = ManuallyDrop::new((link, channel.arena.write().take()));
    unless_exiting(|| match ManuallyDrop::into_inner(owned) {
        (Link::Nccl(comm), _arena) if ending == Ending::Destroy => device.nccl.destroy(comm),
        _ => Ok(()),
    })
}

fn unless_exiting(free: impl FnOnce() -> Result<()>) -> Result<()> {
    let exiting = EXITING.read_recursive();
    if *exiting { Ok(()) } else { free() }
}

/// Closes the line and takes its link. One that is still connecting is left to its thread.
fn seize(channel: &Channel) -> Option<Link> {
    let revoke = || {
        if let Some(Link::Nccl(comm)) = *channel.link.read() {
            channel.seat.device.nccl.revoke(comm);
        }
    };
    let line = channel.line.try_lock_for(LAUNCH_GRACE).or_else(|| {
        revoke();
        channel.line.try_lock_for(REVOKED_LAUNCH_GRACE)
    });
    match line.map(|mut line| std::mem::replace(&mut *line, Line::Closed)) {
        Some(Line::Connecting(_)) => {
            revoke();
            None
        }
        Some(Line::Closed) => None,
        Some(Line::Open(_)) | None => channel.link.write().take(),
    }
}
