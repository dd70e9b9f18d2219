//! Frees communicators. NCCL may block there, on peers, on other communicators or on CUDA graphs,
//! so each one gets a thread, and callers wait only so long.

use crate::channel::{Channel, Line};
use crate::pace::poll_for;
use crate::platform::Comm;
use parking_lot::RwLock;
use rsccl_core::Result;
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
    let Some(comm) = seize(channel) else { return Ok(()) };
    while ending == Ending::Destroy && channel.replays.any_graph_lives() {
        std::thread::sleep(GRAPH_POLL);
    }
    let exiting = EXITING.read_recursive();
    match ending {
        _ if *exiting => Ok(()),
        Ending::Destroy => device.nccl.destroy(comm),
        Ending::Abort => device.nccl.abort(comm),
    }
}

/// Closes the line and takes its communicator. One that is still connecting is left to its thread.
fn seize(channel: &Channel) -> Option<Comm> {
    let revoke = || {
        if let Some(comm) = *channel.comm.read() {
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
        Some(Line::Open(_)) | None => channel.comm.write().take(),
    }
}
