//! Memory that NCCL can send from and receive into without staging.

use crate::channel::Channel;
use crate::device::Devices;
use crate::sys::Registration;
use parking_lot::Mutex;
use rsccl_core::Result;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

struct Registered {
    addr: usize,
    channel: Weak<Channel>,
    registration: Registration,
}

/// Process-wide, because memory is freed without a word of which groups know it.
static REGISTERED: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

/// Allocates memory on `device` that suits registration.
pub fn allocate(device: i32, bytes: usize) -> Result<usize> {
    let device = Devices::of_process().open(device)?;
    let _entered = device.enter()?;
    device.nccl.allocate(bytes)
}

/// Frees what [`allocate`] gave, and takes it back from every group that it was registered with.
///
/// # Safety
/// Nothing may use the memory any more.
pub unsafe fn free(device: i32, addr: usize) -> Result<()> {
    deregister(addr, None)?;
    let device = Devices::of_process().open(device)?;
    let _entered = device.enter()?;
    device.nccl.free(addr)
}

impl Registered {
    fn is(&self, addr: usize, channel: Option<&Arc<Channel>>) -> bool {
        self.addr == addr && channel.is_none_or(|c| self.channel.as_ptr() == Arc::as_ptr(c))
    }
}

/// Has `register` tell NCCL of the memory at `addr`, unless it knows already.
pub fn register(
    channel: &Arc<Channel>,
    addr: usize,
    register: impl FnOnce() -> Result<Registration>,
) -> Result<()> {
    // Mailboxes stage everything anyway.
    if !channel.has_nccl() || REGISTERED.lock().iter().any(|entry| entry.is(addr, Some(channel))) {
        return Ok(());
    }
    channel.has_registered.store(true, Relaxed);
    let registration = register()?;
    let mut registered = REGISTERED.lock();
    registered.retain(|entry| entry.channel.strong_count() > 0);
    registered.push(Registered { addr, channel: Arc::downgrade(channel), registration });
    Ok(())
}

pub fn deregister(addr: usize, only_from: Option<&Arc<Channel>>) -> Result<()> {
    let entries: Vec<_> = REGISTERED.lock().extract_if(.., |e| e.is(addr, only_from)).collect();
    for entry in entries {
        // A communicator that is gone took its registrations with it.
        if let Some(channel) = entry.channel.upgrade().filter(|c| c.links.read().is_some()) {
            let nccl = channel.member.device.nccl;
            channel.with_comm(|comm| nccl.deregister(comm, entry.registration))?;
        }
    }
    Ok(())
}
