//! The engine's group, in the types that cxx can carry.

use crate::failure::{Failure, category, guarded};
use crate::ffi::{self, Callback, Category, Descriptor, Scratch, Side, Span};
use crate::memory::Region;
use crate::phrases;
use crate::timeouts::{positive_millis, timeout};
use crate::work::Work;
use cxx::UniquePtr;
use rsccl_core::RmsNorm;
use rsccl_engine::{
    self as engine, Buffer, DType, Error, ErrorKind, Factor, Kind, Method, Operation, Parts, Place,
    Rank, ReduceOp, Stream,
};
use smallvec::SmallVec;
use std::str::FromStr;
use std::sync::Arc;

pub struct Group(pub engine::Group);

fn ranks(ranks: &[i64]) -> Vec<Rank> {
    ranks.iter().map(|rank| *rank as Rank).collect()
}

/// The engine's number for the dtype that torch calls `name`.
pub fn dtype_code(name: &str, size: usize) -> Result<u8, Failure> {
    let opaque = [DType::Bits8, DType::Bits16, DType::Bits32];
    let known = DType::ALL.iter().find(|dtype| dtype.name() == name);
    let dtype = known.or_else(|| opaque.iter().find(|dtype| dtype.size() == size));
    let unknown = || Failure(Error::unsupported(format_args!("rsccl cannot move {name} tensors")));
    dtype.map(|dtype| *dtype as u8).ok_or_else(unknown)
}

/// The place in [`Method::all`] of the algorithm or codec that is called `name`.
pub fn algorithm_code(name: &str) -> Result<u8, Failure> {
    let method = guarded(|| name.parse::<Method>())?;
    Ok(Method::all().iter().take_while(|(_, known)| *known != method).count() as u8)
}

pub fn operation_name(kind: ffi::Kind) -> &'static str {
    Kind::ALL[usize::from(kind.repr)].name()
}

fn choice<T: FromStr<Err = Error>>(name: &str, word: &str) -> Result<Option<T>, Error> {
    let named = |error: Error| Error::invalid(format_args!("{name}={}", error.message));
    (!word.is_empty()).then(|| word.parse().map_err(named)).transpose()
}

fn options(options: &ffi::Options) -> Result<engine::Config, Error> {
    let mut config = engine::Config::default();
    options.nccl.iter().try_for_each(|setting| config.nccl.set(&setting.name, &setting.value))?;
    let named = Some(&options.algorithm).filter(|name| !name.is_empty());
    config.method = named.map(|name| name.parse()).transpose()?;
    config.deterministic = options.deterministic;
    config.high_priority_stream = options.high_priority_stream;
    config.shared_memory_bytes = options.shared_memory_bytes.try_into().ok();
    config.local_transport = choice("local_transport", &options.local_transport)?;
    config.network_transport = choice("network_transport", &options.network_transport)?;
    config.compression = choice("compression", &options.compression)?;
    Ok(config)
}

pub fn check_options(given: &ffi::Options) -> Result<(), Failure> {
    guarded(|| options(given)?.check().map(drop))
}

pub fn join(
    store: UniquePtr<ffi::Store>,
    membership: ffi::Membership,
    timeout_ms: i64,
    given: &ffi::Options,
) -> Result<Box<Group>, Failure> {
    let ffi::Membership { name, rank, global_ranks } = membership;
    let (store, membership) = (TorchStore(store), engine::Membership { name, rank, global_ranks });
    guarded(|| {
        engine::Group::join_with(Arc::new(store), membership, timeout(timeout_ms), options(given)?)
    })
    .map(|group| Box::new(Group(group)))
}

pub fn unformed(
    store: UniquePtr<ffi::Store>,
    membership: ffi::Membership,
    timeout_ms: i64,
    given: &ffi::Options,
) -> Result<Box<Group>, Failure> {
    let (store, ffi::Membership { name, rank, global_ranks }) =
        (Arc::new(TorchStore(store)), membership);
    let global_rank = global_ranks.get(rank).copied().unwrap_or(rank);
    guarded(|| {
        engine::Group::unformed(store, name, global_rank, timeout(timeout_ms), options(given)?)
    })
    .map(|group| Box::new(Group(group)))
}

#[inline]
fn place(call: &ffi::Call) -> Place {
    match call.device {
        ..0 => Place::Host,
        device => Place::Gpu { device, stream: Stream(call.stream) },
    }
}

impl From<engine::Membership> for ffi::Membership {
    fn from(engine::Membership { name, rank, global_ranks }: engine::Membership) -> Self {
        Self { name, rank, global_ranks }
    }
}

#[inline]
fn op(descriptor: &Descriptor, spans: &[Span]) -> Operation {
    let buffer = |span: &Span| Buffer { addr: span.addr, count: span.count };
    let parts = |side: &Side| match &spans[side.first..][..side.length] {
        spans if side.per_rank => Parts::PerRank(spans.iter().map(buffer).collect()),
        spans => Parts::Whole(spans.first().map(buffer).unwrap_or_default()),
    };
    let Method { algorithm, codec, .. } = Method::all()[usize::from(descriptor.algorithm)].1;
    Operation {
        kind: Kind::ALL[usize::from(descriptor.kind.repr)],
        dtype: DType::ALL[usize::from(descriptor.dtype)],
        reduce: ReduceOp::ALL[usize::from(descriptor.reduce)],
        factor: match descriptor.factor_addr {
            0 => Factor::Host(descriptor.factor),
            addr => Factor::Device(addr),
        },
        algorithm,
        is_default_algorithm: false,
        codec,
        keeps_loss: descriptor.keeps_loss,
        epilogue: descriptor.has_norm.then(|| norm(descriptor, spans)),
        placement: 0,
        peer: descriptor.has_peer.then_some(descriptor.peer as Rank),
        tag: descriptor.tag,
        input: parts(&descriptor.input),
        output: parts(&descriptor.output),
    }
}

#[cold]
fn norm(descriptor: &Descriptor, spans: &[Span]) -> RmsNorm {
    let [residual, weight] = [1, 2].map(|after| &spans[descriptor.output.first + after]);
    RmsNorm {
        residual: residual.addr,
        weight: weight.addr,
        width: weight.count,
        epsilon: descriptor.factor as f32,
    }
}

impl Group {
    /// # Safety
    /// As for [`engine::Group::enqueue`].
    pub unsafe fn submit(
        &self,
        descriptors: &[Descriptor],
        spans: &[Span],
        call: &ffi::Call,
        scratch: &Scratch,
    ) -> Result<*mut Work, Failure> {
        guarded(|| {
            // `collect` would move each operation twice more.
            let mut ops = SmallVec::<[Operation; 1]>::new();
            descriptors.iter().for_each(|descriptor| ops.push(op(descriptor, spans)));
            let call = engine::Call {
                place: place(call),
                is_async: call.is_async,
                wants_work: call.wants_work,
                timeout: positive_millis(call.timeout_ms),
                scratch: &|bytes| {
                    scratch
                        .allocate(bytes)
                        .map_err(|e| Error::system("allocating scratch space", e))
                },
            };
            // SAFETY: the caller vouches for the spans.
            let work = unsafe { self.0.enqueue(&mut ops, &call) }?;
            Ok(work.map_or(std::ptr::null_mut(), |work| Box::into_raw(Box::new(Work(work)))))
        })
    }

    pub fn estimate(
        &self,
        descriptors: &[Descriptor],
        spans: &[Span],
        call: &ffi::Call,
    ) -> Result<f32, Failure> {
        let mut ops: Vec<_> = descriptors.iter().map(|descriptor| op(descriptor, spans)).collect();
        let time = guarded(|| self.0.estimate(&mut ops, place(call)))?;
        Ok(time.map_or(-1.0, |time| time.as_secs_f32() * 1e6))
    }

    pub fn membership(&self) -> ffi::Membership {
        self.0.current_membership().into()
    }

    pub fn subset(&self, name: &str, members: &[i64]) -> Result<ffi::Membership, Failure> {
        let nobody = ffi::Membership { name: String::new(), rank: 0, global_ranks: Vec::new() };
        guarded(|| Ok(self.0.subset(name, &ranks(members))?.map_or(nobody, Into::into)))
    }

    pub fn shrink(
        &self,
        excluded: &[i64],
        timeout_ms: i64,
        given: &ffi::Options,
    ) -> Result<Box<Self>, Failure> {
        guarded(|| self.0.shrink_with(&ranks(excluded), timeout(timeout_ms), options(given)?))
            .map(|group| Box::new(Self(group)))
    }

    pub fn set_timeout(&self, milliseconds: i64) {
        self.0.set_timeout(timeout(milliseconds));
    }

    pub fn extend_timeout(&self, milliseconds: i64) {
        self.0.extend_timeout(positive_millis(milliseconds).unwrap_or_default());
    }

    pub fn enable_timing(&self) {
        self.0.enable_timing();
    }

    pub fn sequence_number(&self) -> u64 {
        self.0.sequence_number()
    }

    pub fn status(&self) -> Category {
        self.0.current_failure().as_ref().map_or(Category::Fine, category)
    }

    pub fn monitored_barrier_phrase(&self, timeout_ms: i64, lists_all: bool) -> String {
        phrases::of_monitored_barrier(self.0.failure(), self.0.rank(), timeout_ms, lists_all)
    }

    pub fn is_usable(&self) -> bool {
        self.0.is_usable()
    }

    pub fn describe(&self) -> String {
        self.0.describe()
    }

    pub fn gpu(&self) -> i32 {
        self.0.gpu().unwrap_or(-1)
    }

    pub fn is_unanimous(&self) -> Result<bool, Failure> {
        guarded(|| self.0.is_unanimous())
    }

    pub fn prepare_gpu(&self, device: i32) -> Result<(), Failure> {
        guarded(|| self.0.prepare_gpu(device))
    }

    pub fn split_gpu(&self, child: &Self, device: i32) -> Result<(), Failure> {
        guarded(|| self.0.split_gpu(Some(&child.0), device))
    }

    pub fn pass_gpu_split(&self, device: i32) -> Result<(), Failure> {
        guarded(|| self.0.split_gpu(None, device))
    }

    pub fn allocate_peer_memory(&self, device: i32, bytes: usize) -> Result<Box<Region>, Failure> {
        guarded(|| Ok(Box::new(Region(self.0.allocate_peer_memory(device, bytes)?))))
    }

    pub fn gpu_hardware(&self, device: i32) -> Result<String, Failure> {
        guarded(|| self.0.gpu_hardware(device))
    }

    pub fn connect_gpu(&self, device: i32) -> Result<usize, Failure> {
        guarded(|| self.0.connect_gpu(device))
    }

    pub fn gpu_stream(&self, device: i32) -> Result<usize, Failure> {
        guarded(|| Ok(self.0.gpu_stream(device)?.0))
    }

    pub fn before_gpu_release(&self, hook: UniquePtr<Callback>) {
        self.0.before_gpu_release(move || hook.run_or_log());
    }

    pub fn register_memory(
        &self,
        device: i32,
        addr: usize,
        bytes: usize,
        symmetric: bool,
    ) -> Result<(), Failure> {
        guarded(|| self.0.register_memory(device, addr..addr + bytes, symmetric))
    }

    pub fn deregister_memory(&self, addr: usize) -> Result<(), Failure> {
        guarded(|| self.0.deregister_memory(addr))
    }

    pub fn add_abort_hook(&self, id: i64, hook: UniquePtr<Callback>) {
        self.0.add_abort_hook(id, move || hook.run_or_log());
    }

    pub fn remove_abort_hook(&self, id: i64) {
        self.0.remove_abort_hook(id);
    }

    pub fn abort(&self) -> Result<(), Failure> {
        guarded(|| {
            self.0.abort();
            Ok(())
        })
    }

    pub fn close(&self) -> Result<(), Failure> {
        guarded(|| {
            self.0.close();
            Ok(())
        })
    }
}

struct TorchStore(UniquePtr<ffi::Store>);

fn store_error(error: cxx::Exception) -> Error {
    // Torch appends its C++ stack to the first line.
    let cause = error.what().lines().next().unwrap_or_default();
    Error::new(ErrorKind::Store, format_args!("the store failed: {cause}"))
}

impl engine::Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.0.set(key, value).map_err(store_error)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let mut value = Vec::new();
        Ok(self.0.get(key, &mut value).map_err(store_error)?.then_some(value))
    }

    fn remove(&self, key: &str) -> Result<(), Error> {
        self.0.remove(key).map_err(store_error)
    }
}
