//! A group's channels: finds or makes the one for a device and a peer.

use super::submission::Submission;
use crate::channel::{Channel, GroupContext, Origin, connect};
use crate::device::{Device, poll_until};
use crate::sys::Comm;
use parking_lot::Mutex;
use rsccl_core::{DeviceKind, Error, Interrupt, Op, Rank, Result, Signature, Symptom};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const DEVICE_POLL: Duration = Duration::from_millis(10);
const BEFORE_GUESSING: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 1000 });

pub struct Channels {
    pub group: Arc<GroupContext>,
    list: Mutex<Vec<Arc<Channel>>>,
    is_closing: AtomicBool,
}

impl Channels {
    pub fn new(group: Arc<GroupContext>) -> Self {
        Self { group, list: Mutex::default(), is_closing: AtomicBool::default() }
    }

    /// The channel of the collectives, or of the pair with `peer`. It may still be connecting.
    #[inline]
    pub fn get(&self, device: i32, peer: Option<Rank>) -> Result<Arc<Channel>> {
        self.find(device, peer).map_or_else(|| self.add(device, peer, Origin::Call), Ok)
    }

    #[inline]
    pub fn find(&self, device: i32, peer: Option<Rank>) -> Option<Arc<Channel>> {
        self.list.lock().iter().find(|channel| channel.is_for(device, peer)).cloned()
    }

    /// Starts to connect a channel, unless another thread has just done so.
    #[cold]
    pub fn add(&self, ordinal: i32, peer: Option<Rank>, origin: Origin) -> Result<Arc<Channel>> {
        let device = self.group.devices.open(ordinal)?;
        let _entered = device.enter()?;
        let mut list = self.list.lock();
        if let Some(failure) = self.group.failure.get() {
            return Err(failure.clone());
        }
        if let Some(channel) = list.iter().find(|channel| channel.is_for(ordinal, peer)) {
            return Ok(channel.clone());
        }
        let earlier: Vec<_> = list.iter().filter(|channel| channel.peer == peer).collect();
        if let Some(unused) = earlier.iter().find(|channel| channel.is_only_for_a_peer()) {
            return Err(Error::unsupported(format_args!(
                "this call is on GPU {ordinal}, but the group's other ranks have connected to GPU \
                 {}, which this process was using; keep each group to one GPU, and name it as the \
                 group's `device_id`",
                unused.member.device.ordinal
            )));
        }
        // Ranks number their devices differently, but take them up in the same order.
        let members = if peer.is_some() { "pair" } else { "all" };
        let key = format!("gpu/{members}/{}", earlier.len());
        let channel = Arc::new(Channel::new(self.group.clone(), device, peer, key, &origin)?);
        connect::spawn(channel.clone(), origin)?;
        list.push(channel.clone());
        Ok(channel)
    }

    /// Waits until it is clear which GPU this rank's calls will be on, or the group ends.
    pub fn await_own_device(&self) -> Option<&'static Device> {
        let (devices, start) = (self.group.devices, Instant::now());
        while !self.refuses_requests() && self.group.failure.get().is_none() {
            let mut known: Vec<_> = devices.opened().iter().map(|device| device.ordinal).collect();
            // These say less, so the program gets time to make a call of its own first.
            if known.len() != 1 && start.elapsed() >= BEFORE_GUESSING {
                known = match known.is_empty() {
                    true => devices.in_use(),
                    false => {
                        self.all().iter().map(|channel| channel.member.device.ordinal).collect()
                    }
                };
                known.dedup();
            }
            if let [only] = known[..] {
                return devices.open(only).ok();
            }
            std::thread::sleep(DEVICE_POLL);
        }
        None
    }

    /// Connects nothing more at a peer's request.
    pub fn refuse_requests(&self) {
        self.is_closing.store(true, SeqCst);
    }

    pub fn refuses_requests(&self) -> bool {
        self.is_closing.load(SeqCst)
    }

    pub fn all(&self) -> Vec<Arc<Channel>> {
        self.list.lock().clone()
    }

    pub fn take_all(&self) -> Vec<Arc<Channel>> {
        std::mem::take(&mut *self.list.lock())
    }

    /// Waits until `is_done`, as part of `op`. Running out of time fails the group.
    #[inline]
    pub fn wait_until(
        &self,
        op: &Op,
        timeout: Duration,
        interrupt: Interrupt,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        let is_over = || is_done() || self.group.failure.get().is_some();
        if !poll_until(timeout, interrupt, is_over).map_err(|error| self.group.report(error))? {
            let stalled = Symptom::stalled(DeviceKind::Gpu, Signature::of(op), timeout);
            return Err(self.group.journal.diagnose(stalled));
        }
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until `is_done`, for at most `limit` and half the call's time. Says whether it came true.
    pub fn wait_a_while(
        &self,
        limit: Duration,
        call: &Submission,
        is_done: impl Fn() -> bool,
    ) -> Result<bool> {
        let is_over = || is_done() || self.group.failure.get().is_some();
        let waited = poll_until(limit.min(call.timeout / 2), call.interrupt, is_over);
        waited.map_err(|error| self.group.report(error))
    }

    /// Lends the communicator to a call that blocks until all ranks have made it. That runs on a
    /// thread of its own, so that this one can give up. The inner error is the call's own.
    pub fn with_comm_in_time<T: Send + 'static>(
        &self,
        channel: Arc<Channel>,
        timeout: Duration,
        interrupt: Interrupt,
        call: impl FnOnce(Comm) -> Result<T> + Send + 'static,
    ) -> Result<Result<T>> {
        let (outcome, group) = (Arc::new(Mutex::new(None)), self.group.clone());
        let theirs = outcome.clone();
        let run = move || {
            let entered = channel.member.device.enter_in_background();
            let result = entered.and_then(|_entered| channel.with_comm(call));
            *theirs.lock() = Some(result);
        };
        rsccl_os::thread::spawn("connect", run, move |error| drop(group.report(error)))?;
        self.wait_until(&Op::barrier(), timeout, interrupt, || outcome.lock().is_some())?;
        Ok(outcome.lock().take().expect("the wait has ended well"))
    }

    /// The channel of the collectives, once it is open. All ranks call it if there is none yet.
    pub fn connected(
        &self,
        device: i32,
        timeout: Duration,
        stop: Interrupt,
    ) -> Result<Arc<Channel>> {
        let channel = self.get(device, None)?;
        self.wait_until(&Op::barrier(), timeout, stop, || !channel.is_connecting())?;
        Ok(channel)
    }
}
