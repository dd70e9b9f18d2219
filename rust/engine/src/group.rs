//! The handle of a group, and what can be asked of it besides operations.

use crate::config::{Config, Membership};
use crate::epoch::{Epoch, Lasting};
use crate::process::{Closing, Open, interrupted};
use crate::timeouts::LONGEST;
use rsccl_core::{Error, ErrorKind, Rank, Result, Store};
use rsccl_gpu::Region;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Ranks that communicate. It may be used from several threads, and closes when dropped.
pub struct Group {
    /// Leaked in a forked child, where dropping it would disturb the parent.
    epoch: ManuallyDrop<Arc<Epoch>>,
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
        let epoch = Epoch::form(lasting, store, membership, timeout.min(LONGEST))?;
        Ok(Self { epoch: ManuallyDrop::new(epoch) })
    }

    /// The members and links that serve the group now.
    #[inline]
    pub(crate) fn epoch(&self) -> &Arc<Epoch> {
        &self.epoch
    }

    /// The same, unless the group has failed or closed.
    #[inline]
    pub(crate) fn usable_epoch(&self) -> Result<&Arc<Epoch>> {
        self.epoch.check_usable().map(|()| self.epoch())
    }

    /// The membership of a new group of `ranks`, in that order, if this rank is among them.
    pub fn subset(&self, name: &str, ranks: &[Rank]) -> Result<Option<Membership>> {
        let Membership { rank, global_ranks, .. } = self.membership();
        let global = |&rank: &Rank| {
            let unknown =
                || Error::invalid(format_args!("the group has no rank {}", rank as isize));
            global_ranks.get(rank).copied().ok_or_else(unknown)
        };
        let global_ranks = ranks.iter().map(global).collect::<Result<_>>()?;
        let position = ranks.iter().position(|member| member == rank);
        Ok(position.map(|rank| Membership { name: name.into(), rank, global_ranks }))
    }

    /// A new group without the `excluded` ranks, which take no part. This one may have failed.
    pub fn shrink_with(
        &self,
        excluded: &[Rank],
        timeout: Duration,
        config: Config,
    ) -> Result<Self> {
        // The name is a key in the store, so it must not depend on how each rank lists them.
        let excluded = BTreeSet::from_iter(excluded);
        let kept: Vec<_> = (0..self.size()).filter(|rank| !excluded.contains(rank)).collect();
        let name = format!("{} without {:?}", self.membership().name, Vec::from_iter(excluded));
        let membership = self.subset(&name, &kept)?;
        let membership =
            membership.ok_or_else(|| Error::invalid("an excluded rank cannot shrink"))?;
        let store = Prefixed { prefix: format!("{name}/"), store: self.epoch.store.clone() };
        Self::join_with(Arc::new(store), membership, timeout, config)
    }

    /// Who is in the group.
    pub fn membership(&self) -> &Membership {
        &self.epoch.membership
    }

    /// This process's position in the group.
    pub fn rank(&self) -> Rank {
        self.membership().rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.membership().global_ranks.len()
    }

    /// How long a call may wait for other ranks.
    pub fn timeout(&self) -> Duration {
        self.epoch.lasting.timeouts.current()
    }

    /// Sets the timeout of later calls.
    pub fn set_timeout(&self, timeout: Duration) {
        self.epoch.lasting.timeouts.set(timeout);
    }

    /// Lengthens the timeout until the next call has finished.
    pub fn extend_timeout(&self, by: Duration) {
        self.epoch.lasting.timeouts.extend(by);
    }

    /// Makes later calls return work that knows its duration.
    pub fn enable_timing(&self) {
        self.epoch.lasting.is_timed.store(true, Relaxed);
    }

    /// How many collective calls this rank has made.
    pub fn sequence_number(&self) -> u64 {
        self.epoch.lasting.collectives.load(Relaxed)
    }

    /// Why the group has failed, if it has.
    pub fn failure(&self) -> Option<&Error> {
        self.epoch.member.failure()
    }

    /// Whether the group has neither failed nor closed.
    pub fn is_usable(&self) -> bool {
        self.epoch.check_usable().is_ok()
    }

    /// Which transports serve the group, and why.
    pub fn describe(&self) -> String {
        self.epoch.cpu.describe()
    }

    /// The GPU that the group first used.
    pub fn gpu(&self) -> Option<i32> {
        self.epoch.process.is_current().then(|| self.epoch.gpu.device()).flatten()
    }

    /// Connects the ranks' GPUs now and not in the first call. All ranks call it.
    pub fn prepare_gpu(&self, device: i32) -> Result<()> {
        self.usable_epoch()?.gpu.prepare(device, self.timeout(), &interrupted)
    }

    /// As [`prepare_gpu`](Self::prepare_gpu) for subgroups that have just been made, and quicker. All
    /// of this group's ranks call it, each with its own subgroup if it has one.
    pub fn split_gpu(&self, child: Option<&Self>, device: i32) -> Result<()> {
        let timeout = child.unwrap_or(self).timeout();
        let child = child.map(|it| (&it.epoch.gpu, it.membership().global_ranks[0] as i32));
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
        if self.epoch.process.is_current() {
            self.epoch.close(Closing::Destroy);
        }
    }

    /// Fails the group on every rank, without waiting for pending work.
    pub fn abort(&self) {
        let epoch = self.epoch();
        // A closing group is not spared: another thread may be waiting in `close`.
        if epoch.process.is_current() && self.failure().is_none() {
            let rank = epoch.membership.rank;
            epoch.give_up(Error::new(ErrorKind::Aborted, format!("rank {rank} aborted the group")));
        }
        self.close();
    }

    /// Calls `hook` on another thread when the group fails, before its GPU work is stopped.
    pub fn add_abort_hook(&self, id: i64, hook: impl Fn() + Send + Sync + 'static) {
        self.epoch.lasting.abort_hooks.lock().insert(id, Arc::new(hook));
    }

    /// Forgets the hook that was added as `id`.
    pub fn remove_abort_hook(&self, id: i64) {
        self.epoch.lasting.abort_hooks.lock().remove(&id);
    }

    /// Calls `hook` once, however the group ends, before the communicators that
    /// [`connect_gpu`](Self::connect_gpu) gave out are freed. It must not call into the group.
    pub fn before_gpu_release(&self, hook: impl FnOnce() + Send + 'static) {
        self.epoch.borrowers.add(Box::new(hook));
        if !self.is_usable() {
            self.epoch.borrowers.recall();
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.epoch.process.is_current() {
            self.epoch.close(Closing::Destroy);
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.epoch) };
        }
    }
}

struct Prefixed {
    prefix: String,
    store: Arc<dyn Store>,
}

impl Store for Prefixed {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(&(self.prefix.clone() + key), value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.get(&(self.prefix.clone() + key))
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.store.remove(&(self.prefix.clone() + key))
    }
}
