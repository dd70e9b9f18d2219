//! Frees links. NCCL may block there, on peers, on other communicators or on CUDA graphs,
//! so each one gets a thread, and callers wait only so long.

use super::state::{Channel, Connection};
use crate::device::poll_for;
use crate::link::Link;
use parking_lot::{Mutex, MutexGuard, RwLock};
use rsccl_core::Result;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

/// How long aborted kernels get to leave the GPU, and NCCL to free a communicator.
pub const TEARDOWN_LIMIT: Duration = Duration::from_secs(10);
/// How long a call that is inside NCCL gets to leave before it is told to give up.
const LAUNCH_GRACE: Duration = Duration::from_millis(100);
const GRAPH_POLL: Duration = Duration::from_millis(50);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Threads hold it shared while they are inside NCCL.
static FREEING: RwLock<()> = RwLock::new(());

/// The channels of all groups.
static CHANNELS: Mutex<Vec<Weak<Channel>>> = Mutex::new(Vec::new());

/// Lets the teardown of other channels see this one.
pub(super) fn enrol(channel: &Arc<Channel>) {
    let mut channels = CHANNELS.lock();
    channels.retain(|channel| channel.strong_count() > 0);
    channels.push(Arc::downgrade(channel));
}

/// Freeing waits for the whole device, and the driver holds up other threads' calls meanwhile.
/// Without NCCL it takes such calls to cancel a stuck stream, so that has to come first.
fn await_streams_without_nccl(freed: &Channel) {
    for other in on_device_of(freed).iter().filter(|it| it.lacks_nccl()) {
        let launched = other.in_flight.launched();
        poll_for(Duration::MAX, || {
            let is_stuck_in_replay =
                other.group.failure.get().is_some() && other.replays.is_running();
            other.retire().is_err() || other.in_flight.removed() >= launched && !is_stuck_in_replay
        });
    }
}

/// The other way round: mailboxes must not begin to wait while a free is under way.
pub(super) fn await_frees(connecting: &Channel) {
    let is_freeing =
        |it: &Arc<Channel>| it.teardowns.load(SeqCst) > 0 && !it.replays.any_graph_lives();
    poll_for(TEARDOWN_LIMIT, || !on_device_of(connecting).iter().any(is_freeing));
}

fn on_device_of(channel: &Channel) -> Vec<Arc<Channel>> {
    let mut channels: Vec<_> = CHANNELS.lock().iter().filter_map(Weak::upgrade).collect();
    channels.retain(|it| std::ptr::eq(it.member.device, channel.member.device));
    channels
}

/// Waits up to `limit` for communicators that are being freed, and frees no more after that.
/// Call it before the process exits, since CUDA unloads under threads that still use it.
pub fn finish_teardowns(limit: Duration) {
    IS_EXITING.store(true, SeqCst);
    drop(FREEING.try_write_for(limit));
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Nothing is in flight.
    Destroy,
    Abort,
}

pub fn spawn(channel: &Arc<Channel>, ending: Ending) -> Option<JoinHandle<()>> {
    let channel = channel.clone();
    channel.teardowns.fetch_add(1, SeqCst);
    let run = move || {
        if let Err(error) = end(&channel, ending) {
            tracing::debug!("could not free a communicator: {error}");
        }
        channel.teardowns.fetch_sub(1, SeqCst);
    };
    // The group has ended already, so a panic has nothing left to fail.
    rsccl_os::thread::spawn("teardown", run, drop).ok()
}

pub fn wait_for(threads: &[JoinHandle<()>], limit: Duration) {
    poll_for(limit, || threads.iter().all(JoinHandle::is_finished));
}

fn end(channel: &Channel, ending: Ending) -> Result<()> {
    let _entered = channel.member.device.enter_in_background()?;
    if ending == Ending::Abort
        && let are_released = channel.group.regions.holdings.are_released.read()
        && !*are_released
    {
        if let Ok(peer_link) = channel.peer_link() {
            peer_link.cancel()?;
        }
        channel.links.read().iter().try_for_each(|links| links.each(|link| link.cancel()))?;
    }
    let close =
        |mut state: MutexGuard<Connection>| std::mem::replace(&mut *state, Connection::Closed);
    let is_in_use = match channel.connection.try_lock_for(LAUNCH_GRACE).map(close) {
        Some(Connection::Closed) => return Ok(()),
        Some(Connection::Open(_)) => false,
        Some(Connection::Connecting) | None => true,
    };
    let vacate = || {
        close(channel.connection.lock());
        drop(channel.warming_up.lock());
    };
    let Some(links) = channel.links.write().take() else {
        // Links that are still being made are freed by the thread that makes them.
        vacate();
        return Ok(());
    };
    if is_in_use {
        unless_exiting(|| links.abort_in_use(&vacate))?;
    } else if ending == Ending::Abort {
        unless_exiting(|| links.each(|link| link.abort()))?;
    }
    let destroys = ending == Ending::Destroy && !is_in_use;
    while channel.replays.any_graph_lives() {
        std::thread::sleep(GRAPH_POLL);
    }
    await_streams_without_nccl(channel);
    // Freeing peer memory must not begin once the process is exiting, either.
    let owned = ManuallyDrop::new((links, channel.peer_link.write().take()));
    unless_exiting(|| {
        let (links, _peer_link) = ManuallyDrop::into_inner(owned);
        if destroys { links.each(|link| link.destroy()) } else { Ok(()) }
    })
}

fn unless_exiting(free: impl FnOnce() -> Result<()>) -> Result<()> {
    let _freeing = FREEING.read_recursive();
    if IS_EXITING.load(SeqCst) { Ok(()) } else { free() }
}
