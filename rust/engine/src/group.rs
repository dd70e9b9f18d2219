//! A group: how it comes to be, and what can be asked of it besides operations.

use crate::ending::{AbortHooks, Borrowers, Closing};
use crate::process::{Process, interrupted};
use crate::settings::{GpuPolicy, default_algorithm};
use crate::timeouts::{LONGEST, Timeouts};
use rsccl_control::{Joining, Member};
use rsccl_core::{
    Algorithm, DeviceKind, Error, ErrorKind, Op, Rank, Result, Store, Supervisor, Symptom,
};
use rsccl_gpu::{Journal, NcclConfig, Region};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For the GPU all-reduces that it can serve and that name none. By default, `RSCCL_ALGO`.
    pub algorithm: Option<Algorithm>,
    /// Keeps a reduction's bits from depending on its size or on how tensors are bucketed.
    pub deterministic: bool,
    /// Whether the GPU schedules the group's own streams ahead of others.
    pub high_priority_stream: bool,
    /// This rank's shared memory for the group. Zero means TCP only.
    pub shared_memory_bytes: Option<usize>,
    pub nccl: NcclConfig,
}

impl Options {
    /// The group's algorithm, if the options agree with each other.
    pub fn check(&self) -> Result<Algorithm> {
        let algorithm = self.algorithm.map_or_else(default_algorithm, Ok)?;
        let objection = match algorithm {
            _ if algorithm.is_quantized() => "is lossy, so it must be asked for call by call",
            _ if self.deterministic && !algorithm.is_deterministic() => "is not deterministic",
            _ => return Ok(algorithm),
        };
        Err(Error::invalid(format_args!("the algorithm \"{algorithm}\" {objection}")))
    }
}

/// Who is in a group.
#[derive(Clone, Debug)]
pub struct Membership {
    pub name: String,
    pub rank: Rank,
    /// For each rank of the group, its rank in the whole job.
    pub global_ranks: Vec<Rank>,
}

/// Ranks that communicate. It may be used from several threads, and closes when dropped.
pub struct Group {
    /// Leaked in a forked child, where dropping it would disturb the parent.
    pub(crate) state: ManuallyDrop<Arc<State>>,
}

/// What a group's handle, its work and the engine's threads share.
pub(crate) struct State {
    pub process: &'static Process,
    pub membership: Membership,
    pub member: Arc<Member>,
    pub cpu: rsccl_cpu::Transport,
    pub gpu: rsccl_gpu::Transport,
    pub policy: GpuPolicy,
    pub algorithm: Algorithm,
    pub is_deterministic: bool,
    pub timeouts: Timeouts,
    pub abort_hooks: AbortHooks,
    pub borrowers: Borrowers,
    pub collectives: AtomicU64,
    pub is_timed: AtomicBool,
    pub is_watched: AtomicBool,
    pub is_diagnosing: AtomicBool,
    pub is_closed: AtomicBool,
    /// The caller ended the group, so it knows that pending results are void.
    pub is_given_up: AtomicBool,
    store: Arc<dyn Store>,
}

impl Group {
    /// Meets the other ranks, which all call this with the same store.
    pub fn join(
        store: Arc<dyn Store>,
        membership: Membership,
        timeout: Duration,
        options: Options,
    ) -> Result<Self> {
        let Membership { name, rank, global_ranks } = &membership;
        if *rank >= global_ranks.len() {
            let size = global_ranks.len();
            return Err(Error::invalid(format_args!("a group of {size} has no rank {rank}")));
        }
        let algorithm = options.check()?;
        let Options { deterministic, high_priority_stream, shared_memory_bytes, nccl, .. } =
            options;
        let (process, policy) = (Process::current(), GpuPolicy::from_env()?);
        let (timeout, interrupt) = (timeout.min(LONGEST), &interrupted);

        let endpoint = rsccl_cpu::Endpoint::bind(&rsccl_cpu::Config { shared_memory_bytes })?;
        let (rank, peer_info) = (*rank, endpoint.peer_info());
        let joining =
            Joining { store: &*store, name, rank, global_ranks, peer_info, timeout, interrupt };
        let (member, roster) = rsccl_control::join(joining)?;
        let member = Arc::new(member);
        let stop = || interrupted() || member.failure().is_some();
        let cpu = endpoint.connect(&roster, member.clone(), timeout, &stop);
        let cpu = cpu.map_err(|error| member.diagnose(Symptom::Known(error)))?;
        let gpu_config = rsccl_gpu::Config { deterministic, high_priority_stream, nccl };
        let journal = Arc::new(GpuJournal(member.clone()));
        let gpu = rsccl_gpu::Transport::new(&roster, gpu_config, store.clone(), journal);

        let state = Arc::new(State {
            process,
            membership,
            member,
            cpu,
            gpu,
            policy,
            algorithm,
            is_deterministic: deterministic,
            timeouts: Timeouts::default(),
            abort_hooks: AbortHooks::default(),
            borrowers: Borrowers::default(),
            collectives: AtomicU64::default(),
            is_timed: AtomicBool::default(),
            is_watched: AtomicBool::default(),
            is_diagnosing: AtomicBool::default(),
            is_closed: AtomicBool::default(),
            is_given_up: AtomicBool::default(),
            store,
        });
        state.timeouts.set(timeout);
        let weak = Arc::downgrade(&state);
        state.member.on_failure(Box::new(move |error| {
            if let Some(state) = weak.upgrade() {
                state.stop_transports(error);
            }
        }));
        process.add(&state);
        Ok(Self { state: ManuallyDrop::new(state) })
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
    pub fn shrink(&self, excluded: &[Rank], timeout: Duration, options: Options) -> Result<Self> {
        let kept: Vec<_> = (0..self.size()).filter(|rank| !excluded.contains(rank)).collect();
        let name = format!("{} without {excluded:?}", self.membership().name);
        let membership = self.subset(&name, &kept)?;
        let membership =
            membership.ok_or_else(|| Error::invalid("an excluded rank cannot shrink"))?;
        let store = Prefixed { prefix: format!("{name}/"), store: self.state.store.clone() };
        Self::join(Arc::new(store), membership, timeout, options)
    }

    pub fn membership(&self) -> &Membership {
        &self.state.membership
    }

    pub fn rank(&self) -> Rank {
        self.membership().rank
    }

    pub fn size(&self) -> usize {
        self.membership().global_ranks.len()
    }

    pub fn timeout(&self) -> Duration {
        self.state.timeouts.current()
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.state.timeouts.set(timeout);
    }

    /// Lengthens the timeout until the next call has finished.
    pub fn extend_timeout(&self, by: Duration) {
        self.state.timeouts.extend(by);
    }

    /// Makes later calls return work that knows its duration.
    pub fn enable_timing(&self) {
        self.state.is_timed.store(true, Relaxed);
    }

    /// How many collective calls this rank has made.
    pub fn sequence_number(&self) -> u64 {
        self.state.collectives.load(Relaxed)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.state.member.failure()
    }

    /// Whether the group has neither failed nor closed.
    pub fn is_usable(&self) -> bool {
        self.state.check_usable().is_ok()
    }

    /// Which transports serve the group, and why.
    pub fn describe(&self) -> String {
        self.state.cpu.describe()
    }

    /// The GPU that the group first used.
    pub fn gpu(&self) -> Option<i32> {
        self.state.process.is_current().then(|| self.state.gpu.device()).flatten()
    }

    /// Connects the ranks' GPUs now and not in the first call. All ranks call it.
    pub fn prepare_gpu(&self, device: i32) -> Result<()> {
        self.state.check_usable()?;
        self.state.gpu.prepare(device, self.timeout(), &interrupted)
    }

    /// Allocates GPU memory that all-reduces use without staging. All ranks call it alike.
    pub fn allocate_peer_memory(&self, device: i32, bytes: usize) -> Result<Arc<Region>> {
        self.state.check_usable()?;
        self.state.gpu.allocate(device, bytes, self.timeout(), &interrupted)
    }

    /// The hardware that a tuning table for this group is tied to. All ranks call it.
    pub fn gpu_hardware(&self, device: i32) -> Result<String> {
        self.state.check_usable()?;
        self.state.gpu.hardware(device, self.timeout(), &interrupted)
    }

    /// The `ncclComm_t` for `device`. All ranks call this together if there is none yet.
    pub fn connect_gpu(&self, device: i32) -> Result<usize> {
        self.state.check_usable()?;
        self.state.gpu.connect(device, self.timeout(), &interrupted)
    }

    /// The stream on which `device` runs the group's asynchronous collectives.
    pub fn gpu_stream(&self, device: i32) -> Result<rsccl_gpu::Stream> {
        self.state.check_usable()?;
        self.state.gpu.stream(device)
    }

    /// Lets NCCL use `range` of `device`'s memory directly. All ranks register alike.
    pub fn register_memory(&self, device: i32, range: Range<usize>, symmetric: bool) -> Result<()> {
        self.state.check_usable()?;
        self.state.gpu.register(device, range, symmetric, self.timeout(), &interrupted)
    }

    pub fn deregister_memory(&self, addr: usize) -> Result<()> {
        self.state.check_usable()?;
        self.state.gpu.deregister(addr)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.state.process.is_current() {
            self.state.close(Closing::Destroy);
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}

impl State {
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(Error::unsupported(
            "this process was forked from the one that made the group; only that one can use it",
        ))
    }

    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.check_process()?;
        match self.member.failure() {
            Some(failure) => Err(failure.clone()),
            None if self.is_closed.load(Relaxed) => {
                Err(Error::new(ErrorKind::Aborted, "the group was destroyed"))
            }
            None => Ok(()),
        }
    }
}

struct GpuJournal(Arc<Member>);

impl Supervisor for GpuJournal {
    fn diagnose(&self, symptom: Symptom) -> Error {
        self.0.diagnose(symptom)
    }
}

impl Journal for GpuJournal {
    fn begin(&self, op: &Op, timeout: Duration) -> u64 {
        self.0.begin(DeviceKind::Gpu, op, timeout).into()
    }

    fn end(&self, receipt: u64) {
        self.0.end(receipt.into());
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
