//! An epoch is one set of members with the links between them. A failure ends it for good.

use crate::config::{Config, Membership};
use crate::notifier::{Notifier, Queue, Queues};
use crate::process::{Process, interrupted};
use crate::settings::GpuPolicy;
use crate::timeouts::Timeouts;
use crate::watchdog::Watched;
use parking_lot::Mutex;
use rsccl_control::{Handle, Joining, Member, Presence, Settings};
use rsccl_core::{
    AlgorithmName, DeviceKind, Error, ErrorKind, Op, Paths, Result, Roster, Store, Supervisor,
    Symptom,
};
use rsccl_gpu::Journal;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub type AbortHooks = Mutex<BTreeMap<i64, Arc<dyn Fn() + Send + Sync>>>;

/// Those who must let go of the group's NCCL communicators before these are freed.
#[derive(Default)]
pub struct Borrowers(Mutex<Vec<Box<dyn FnOnce() + Send>>>);

impl Borrowers {
    pub fn add(&self, let_go: Box<dyn FnOnce() + Send>) {
        self.0.lock().push(let_go);
    }

    /// The lock is held throughout, so a second caller returns only once all have let go.
    pub fn recall(&self) {
        self.0.lock().drain(..).for_each(|let_go| let_go());
    }
}

/// What belongs to the group, whoever its members are.
pub struct Lasting {
    pub config: Config,
    pub algorithm: AlgorithmName,
    pub paths: Paths,
    pub policy: GpuPolicy,
    pub timeouts: Timeouts,
    pub abort_hooks: AbortHooks,
    pub collectives: AtomicU64,
    pub is_timed: AtomicBool,
    /// It has given out its handle, so its program means to go on after a failure.
    pub is_recoverable: AtomicBool,
    pub is_destroyed: AtomicBool,
    /// How often it has been aborted or closed. Either ends an attempt to re-form it.
    pub endings: AtomicU64,
}

impl Lasting {
    pub fn new(config: Config, timeout: Duration) -> Result<Self> {
        let (algorithm, paths, policy) =
            (config.check()?, config.paths()?, GpuPolicy::new(config.leaves_stuck_work)?);
        let (timeouts, abort_hooks, collectives, is_timed) = Default::default();
        let (is_recoverable, is_destroyed, endings) = Default::default();
        let lasting = Self {
            config,
            algorithm,
            paths,
            policy,
            timeouts,
            abort_hooks,
            collectives,
            is_timed,
            is_recoverable,
            is_destroyed,
            endings,
        };
        lasting.timeouts.set(timeout);
        Ok(lasting)
    }

    /// Ranks that differed in these would choose different algorithms for one call.
    fn shared_settings(&self) -> Settings {
        let (deterministic, algorithm) = (self.config.deterministic, self.algorithm);
        let Paths { local, network, compression } = self.paths;
        let own = [
            format!("deterministic={deterministic}"),
            format!("algorithm={algorithm}"),
            format!("local_transport={local}"),
            format!("network_transport={network}"),
            format!("compression={compression}"),
        ];
        Settings(own.into_iter().chain(self.config.nccl.shared_fields()).collect())
    }
}

/// Why an epoch that has not failed takes no calls.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Hold {
    None,
    Suspended,
    /// It stands in for the members that the group has yet to be given.
    Unformed,
}

/// A group's handle, its work and the engine's threads share it.
pub struct Epoch {
    pub process: &'static Process,
    pub lasting: Arc<Lasting>,
    pub membership: Membership,
    pub store: Arc<dyn Store>,
    pub member: Arc<Member>,
    pub spans_hosts: bool,
    /// Those that it was formed from, unless its members met in the store.
    pub handles: OnceLock<Vec<Handle>>,
    /// Passed from each epoch to the next. A group of one has none until it is asked for its handle.
    pub presence: Mutex<Option<Arc<Presence>>>,
    hold: AtomicU8,
    pub cpu: rsccl_cpu::Transport,
    pub gpu: rsccl_gpu::Transport,
    pub borrowers: Borrowers,
    pub queues: Queues,
    pub is_watched: AtomicBool,
    pub is_closed: AtomicBool,
    /// The caller ended the group, so it knows that pending results are void.
    pub is_given_up: AtomicBool,
    is_diagnosing: AtomicBool,
}

impl Epoch {
    /// Meets the other members in the store, and connects to them on the CPU.
    pub fn form(
        lasting: Arc<Lasting>,
        store: Arc<dyn Store>,
        membership: Membership,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let Membership { name, rank, global_ranks } = &membership;
        if *rank >= global_ranks.len() {
            let size = global_ranks.len();
            return Err(Error::invalid(format_args!("a group of {size} has no rank {rank}")));
        }
        let join = |peer_info, settings| {
            let (store, rank, interrupt) = (&*store, *rank, &interrupted);
            let joining =
                Joining { store, name, rank, global_ranks, peer_info, timeout, interrupt };
            rsccl_control::join_with(joining, settings)
        };
        let epoch = Self::form_by(join, lasting, store.clone(), membership.clone(), timeout)?;
        *epoch.presence.lock() = epoch.member.presence().map(Arc::new);
        Ok(epoch)
    }

    /// The same with any way to `meet`, which is given this rank's peer info.
    pub fn form_by(
        meet: impl FnOnce(Vec<u8>, Settings) -> Result<(Member, Roster)>,
        lasting: Arc<Lasting>,
        store: Arc<dyn Store>,
        membership: Membership,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let Config { deterministic, high_priority_stream, shared_memory_bytes, nccl, .. } =
            lasting.config.clone();
        let process = Process::current();

        let (paths, compression) = (lasting.paths, lasting.paths.compression);
        let cpu_config = rsccl_cpu::Config { shared_memory_bytes, compression };
        let endpoint = rsccl_cpu::Endpoint::bind(&cpu_config)?;
        let (member, roster) = meet(endpoint.peer_info(), lasting.shared_settings())?;
        let member = Arc::new(member);
        let stop = || interrupted() || member.failure().is_some();
        let queues = Queues::default();
        let supervisor = CpuSupervisor(member.clone(), &process.notifier, queues.cpu_collectives);
        let cpu = endpoint.connect(&roster, Arc::new(supervisor), timeout, &stop);
        let cpu = cpu.map_err(|error| member.diagnose(Symptom::Known(error)))?;
        let gpu_config = rsccl_gpu::Config { deterministic, high_priority_stream, nccl, paths };
        let journal = Arc::new(GpuJournal(member.clone()));
        let gpu = rsccl_gpu::Transport::new(&roster, gpu_config, member.clone(), journal);

        let epoch = Arc::new(Self {
            process,
            lasting,
            membership,
            store,
            member,
            spans_hosts: roster.hosts.contains(&1),
            handles: OnceLock::new(),
            presence: Mutex::default(),
            hold: AtomicU8::default(),
            cpu,
            gpu,
            borrowers: Borrowers::default(),
            queues,
            is_watched: AtomicBool::default(),
            is_closed: AtomicBool::default(),
            is_given_up: AtomicBool::default(),
            is_diagnosing: AtomicBool::default(),
        });
        let weak = Arc::downgrade(&epoch);
        epoch.member.on_failure(Box::new(move |error| {
            if let Some(epoch) = weak.upgrade() {
                epoch.stop_transports(error);
            }
        }));
        process.add(Arc::downgrade(&epoch) as _);
        Ok(epoch)
    }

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

    #[inline]
    pub fn check_ready(&self) -> Result<()> {
        self.check_usable()?;
        if self.is_held(Hold::None) { Ok(()) } else { Err(self.refusal()) }
    }

    #[inline]
    pub fn is_held(&self, hold: Hold) -> bool {
        self.hold.load(Relaxed) == hold as u8
    }

    pub fn set_hold(&self, hold: Hold) {
        self.hold.store(hold as u8, Relaxed);
    }

    #[cold]
    fn refusal(&self) -> Error {
        let state = match self.is_held(Hold::Suspended) {
            true => "is suspended; all its ranks must call resume() first",
            false => "has no members yet; it was made to be reconfigured first",
        };
        Error::unsupported(format_args!("group {} {state}", self.membership.name))
    }
}

impl Watched for Epoch {
    fn check(self: Arc<Self>, now: Instant) {
        if let Some(symptom) = self.gpu.check(now)
            && !self.is_diagnosing.swap(true, Relaxed)
        {
            // Asking the other ranks takes a while, and the other groups should not wait.
            let notifier = &self.process.notifier;
            notifier.run_apart(Box::new(move || drop(self.member.diagnose(symptom))));
        }
    }

    fn fail(&self, error: Error) {
        self.member.diagnose(Symptom::Known(error));
    }
}

/// Points out a likely cause of a mismatch that no rank's code shows.
struct CpuSupervisor(Arc<Member>, &'static Notifier, Queue);

impl Supervisor for CpuSupervisor {
    fn diagnose(&self, mut symptom: Symptom) -> Error {
        let Self(member, notifier, queue) = self;
        if let Symptom::Mismatch { error, .. } = &mut symptom
            && (Notifier::is_in_callback() || !notifier.is_clear(*queue))
        {
            error.message += "\n  A future's callback was running. If it calls collectives, they \
                raced the program's own, such as the backward pass's: wait for the future before \
                the next call (in a DDP hook, before returning it).";
        }
        member.diagnose(symptom)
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
