//! The handle of a group, and what can be asked of it besides operations.

use crate::config::{Config, Membership};
use crate::epoch::{Epoch, Lasting};
use crate::lent::Lent;
use crate::process::{Closing, Open, interrupted};
use crate::timeouts::LONGEST;
use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use rsccl_core::{Error, ErrorKind, Rank, Result, Store};
use rsccl_gpu::Region;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Ranks that communicate. It may be used from several threads, and closes when dropped.
pub struct Group {
    /// Leaked in a forked child, where dropping it would disturb the parent.
    epoch: ManuallyDrop<ArcSwap<Epoch>>,
    lasting: ManuallyDrop<Arc<Lasting>>,
    /// What [`membership`](Self::membership) has lent, which must outlast its epoch.
    memberships: Lent<Membership>,
    failures: Lent<Error>,
    /// Held while the members change, and while the group is suspended or resumed.
    pub(crate) changing: Mutex<()>,
}

impl Group {
    /// Meets the other ranks, which all call this with the same store.
    pub fn join_with(
        store: Arc<dyn Store>,
        membership: Membership,
        timeout: Duration,
        config: Config,
    ) -> Result<Self> {
        let lasting = Arc::new(Lasting::new(config, timeout)?);
        Epoch::form(lasting, store, membership, timeout.min(LONGEST)).map(Self::of)
    }

    pub(crate) fn of(epoch: Arc<Epoch>) -> Self {
        let lasting = ManuallyDrop::new(epoch.lasting.clone());
        let (memberships, failures, changing) = Default::default();
        Self { epoch: ManuallyDrop::new(epoch.into()), lasting, memberships, failures, changing }
    }

    /// The members and links that serve the group now.
    #[inline]
    pub(crate) fn epoch(&self) -> Guard<Arc<Epoch>> {
        self.epoch.load()
    }

    /// The same, unless the group takes no calls.
    #[inline]
    pub(crate) fn usable_epoch(&self) -> Result<Guard<Arc<Epoch>>> {
        let epoch = self.epoch();
        epoch.check_ready().map(|()| epoch)
    }

    /// Gives back the epoch that has served so far.
    pub(crate) fn replace_epoch(&self, next: Arc<Epoch>) -> Arc<Epoch> {
        self.epoch.swap(next)
    }

    /// The membership of a new group of `ranks`, in that order, if this rank is among them.
    pub fn subset(&self, name: &str, ranks: &[Rank]) -> Result<Option<Membership>> {
        let epoch = self.epoch();
        let Membership { rank, global_ranks, .. } = &epoch.membership;
        let global = |&rank: &Rank| {
            let unknown =
                || Error::invalid(format_args!("the group has no rank {}", rank as isize));
            global_ranks.get(rank).copied().ok_or_else(unknown)
        };
        let global_ranks = ranks.iter().map(global).collect::<Result<_>>()?;
        let position = ranks.iter().position(|member| member == rank);
        Ok(position.map(|rank| Membership { name: name.into(), rank, global_ranks }))
    }

    /// Who is in the group now. Each different answer is kept until the group is dropped.
    pub fn membership(&self) -> &Membership {
        self.memberships.lend(&self.epoch().membership)
    }

    /// A copy of the [`membership`](Self::membership), for a group that is re-formed often.
    pub fn current_membership(&self) -> Membership {
        self.epoch().membership.clone()
    }

    /// This process's position in the group.
    pub fn rank(&self) -> Rank {
        self.epoch().membership.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.epoch().membership.global_ranks.len()
    }

    /// How long a call may wait for other ranks.
    pub fn timeout(&self) -> Duration {
        self.lasting.timeouts.current()
    }

    /// Sets the timeout of later calls.
    pub fn set_timeout(&self, timeout: Duration) {
        self.lasting.timeouts.set(timeout);
    }

    /// Lengthens the timeout until the next call has finished.
    pub fn extend_timeout(&self, by: Duration) {
        self.lasting.timeouts.extend(by);
    }

    /// Makes later calls return work that knows its duration.
    pub fn enable_timing(&self) {
        self.lasting.is_timed.store(true, Relaxed);
    }

    /// How many collective calls this rank has made.
    pub fn sequence_number(&self) -> u64 {
        self.lasting.collectives.load(Relaxed)
    }

    /// Why the group has failed, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.epoch().member.failure().map(|failure| self.failures.lend(failure))
    }

    /// A copy of the [`failure`](Self::failure), for a group that is re-formed often.
    pub fn current_failure(&self) -> Option<Error> {
        self.epoch().member.failure().cloned()
    }

    /// Whether the group has neither failed nor closed.
    pub fn is_usable(&self) -> bool {
        self.epoch().check_usable().is_ok()
    }

    /// Which transports serve the group, and why.
    pub fn describe(&self) -> String {
        self.epoch().cpu.describe()
    }

    /// The GPU that the group first used.
    pub fn gpu(&self) -> Option<i32> {
        let epoch = self.epoch();
        epoch.process.is_current().then(|| epoch.gpu.device()).flatten()
    }

    /// Connects the ranks' GPUs now and not in the first call. All ranks call it.
    pub fn prepare_gpu(&self, device: i32) -> Result<()> {
        self.usable_epoch()?.gpu.prepare(device, self.timeout(), &interrupted)
    }

    /// As [`prepare_gpu`](Self::prepare_gpu) for subgroups that have just been made, and quicker. All
    /// of this group's ranks call it, each with its own subgroup if it has one.
    pub fn split_gpu(&self, child: Option<&Self>, device: i32) -> Result<()> {
        let timeout = child.unwrap_or(self).timeout();
        let child = child.map(Self::epoch);
        let child = child.as_ref().map(|it| (&it.gpu, it.membership.global_ranks[0] as i32));
        self.usable_epoch()?.gpu.split(child, device, timeout, &interrupted)
    }

    /// Allocates GPU memory that all-reduces use without staging. All ranks call it alike.
    pub fn allocate_peer_memory(&self, device: i32, bytes: usize) -> Result<Arc<Region>> {
        self.usable_epoch()?.gpu.allocate(device, bytes, self.timeout(), &interrupted)
    }

    /// The hardware that a tuning table for this group is tied to. All ranks call it.
    pub fn gpu_hardware(&self, device: i32) -> Result<String> {
        self.usable_epoch()?.gpu.hardware(device, self.timeout(), &interrupted)
    }

    /// The `ncclComm_t` for `device`. All ranks call this together if there is none yet.
    pub fn connect_gpu(&self, device: i32) -> Result<usize> {
        self.usable_epoch()?.gpu.connect(device, self.timeout(), &interrupted)
    }

    /// The stream on which `device` runs the group's asynchronous collectives.
    pub fn gpu_stream(&self, device: i32) -> Result<rsccl_gpu::Stream> {
        self.usable_epoch()?.gpu.stream(device)
    }

    /// Lets NCCL use `range` of `device`'s memory directly. All ranks register alike.
    pub fn register_memory(&self, device: i32, range: Range<usize>, symmetric: bool) -> Result<()> {
        self.usable_epoch()?.gpu.register(device, range, symmetric, self.timeout(), &interrupted)
    }

    /// Undoes [`register_memory`](Self::register_memory) for the range that starts at `addr`.
    pub fn deregister_memory(&self, addr: usize) -> Result<()> {
        self.usable_epoch()?.gpu.deregister(addr)
    }
}

impl Group {
    /// Leaves the group and frees what it holds. Work that is still pending a second later fails.
    pub fn close(&self) {
        self.end(Closing::Destroy);
    }

    /// The same, and it ends the waits of graphs that have yet to reach their calls.
    pub fn discard(&self) {
        self.end(Closing::Discard);
    }

    /// Fails the group on every rank, without waiting for pending work. It can still be shrunk or
    /// re-formed.
    pub fn abort(&self) {
        self.end(Closing::Replace);
    }

    fn end(&self, closing: Closing) {
        // First, so that an epoch which takes over just now is ended by the thread that made it.
        self.lasting.is_destroyed.fetch_or(closing != Closing::Replace, SeqCst);
        self.lasting.endings.fetch_add(1, SeqCst);
        let epoch = self.epoch();
        if !epoch.process.is_current() {
            return;
        }
        // A closing group is not spared: another thread may be waiting in `close`.
        if closing == Closing::Replace && epoch.member.failure().is_none() {
            let rank = epoch.membership.rank;
            epoch.give_up(Error::new(ErrorKind::Aborted, format!("rank {rank} aborted the group")));
        }
        epoch.close(closing);
    }

    /// Calls `hook` on another thread when the group fails, before its GPU work is stopped.
    pub fn add_abort_hook(&self, id: i64, hook: impl Fn() + Send + Sync + 'static) {
        self.lasting.abort_hooks.lock().insert(id, Arc::new(hook));
    }

    /// Forgets the hook that was added as `id`.
    pub fn remove_abort_hook(&self, id: i64) {
        self.lasting.abort_hooks.lock().remove(&id);
    }

    /// Calls `hook` once, however the group ends, before the communicators that
    /// [`connect_gpu`](Self::connect_gpu) gave out are freed. It must not call into the group.
    pub fn before_gpu_release(&self, hook: impl FnOnce() + Send + 'static) {
        self.epoch().borrowers.add(Box::new(hook));
        if !self.is_usable() {
            self.epoch().borrowers.recall();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.epoch().process.is_current() {
            self.close();
            // SAFETY: the fields are not used again.
            unsafe {
                ManuallyDrop::drop(&mut self.epoch);
                ManuallyDrop::drop(&mut self.lasting);
            }
        }
    }
}
