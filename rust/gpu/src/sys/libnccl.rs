//! The real NCCL.

use super::cuda::Stream;
use super::loading::missing;
use super::nccl::{Combine, Comm, Nccl, Registration, Step};
use super::nccl_config::NcclConfig;
use half::{bf16, f16};
use rsccl_core::{DType, Error, ErrorKind, Factor, Rank, ReduceOp, Result, Symptom};
use rsccl_nccl_sys::{self as sys, Api, DataType, RedOp, Status, UniqueId};
use std::ffi::{CStr, c_int};
use std::sync::OnceLock;
use std::time::Duration;

/// Calls an NCCL function and names it in the error.
macro_rules! call {
    ($library:expr, $function:ident($($arg:expr),*)) => {
        // SAFETY: out-parameters point to live locals, a communicator's owner keeps it alive during
        // the call, and whoever submits an operation vouches for its device addresses.
        $library.check(unsafe { ($library.0.$function)($($arg),*) }, stringify!($function))
    };
}

/// NCCL's names for a reduction, if it has that one.
#[inline]
pub fn nccl_reduction(dtype: DType, reduce: ReduceOp, has_fp8: bool) -> Option<(DataType, RedOp)> {
    use ReduceOp::*;
    // NCCL would round the factor, or the reciprocal of the size, to 8 bits.
    let has_fp8 = has_fp8 && !matches!(reduce, Avg | PreMulSum);
    let data_type = match dtype {
        DType::F32 => DataType::F32,
        DType::BF16 => DataType::BF16,
        DType::F16 => DataType::F16,
        DType::F64 => DataType::F64,
        DType::Bool | DType::U8 => DataType::U8,
        DType::I8 => DataType::I8,
        DType::U32 => DataType::U32,
        DType::I32 => DataType::I32,
        DType::U64 => DataType::U64,
        DType::I64 => DataType::I64,
        DType::F8E4M3 if has_fp8 => DataType::F8E4M3,
        DType::F8E5M2 if has_fp8 => DataType::F8E5M2,
        _ => return None,
    };
    let op = match (dtype, reduce) {
        (DType::Bool, Sum | BitOr) | (_, Max) => RedOp::MAX,
        (DType::Bool, Product | BitAnd) | (_, Min) => RedOp::MIN,
        // NCCL sums in the element type before it divides, which overflows at once in a byte.
        (DType::U8 | DType::I8, Avg) | (_, BitAnd | BitOr | BitXor) => return None,
        (_, Sum | PreMulSum) => RedOp::SUM,
        (_, Product) => RedOp::PROD,
        (_, Avg) => RedOp::AVG,
    };
    Some((data_type, op))
}

/// Reduce-scatters that scale gave wrong sums in a group call on NCCL 2.32.3, and right ones alone.
/// The cause is not known. 2.28 is right either way, and the releases between are untried.
fn runs_alone(step: &Step, version: i32) -> bool {
    let Step::ReduceScatter { combine, .. } = step else { return false };
    version >= 22900 && matches!(combine.reduce, ReduceOp::Avg | ReduceOp::PreMulSum)
}

pub struct Libnccl(Api);

/// NCCL's version as `(major, minor, patch)`.
pub fn nccl_version() -> Result<(i32, i32, i32)> {
    let code = Libnccl::get()?.version()?;
    Ok((code / 10000, code / 100 % 100, code % 100))
}

impl Libnccl {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Libnccl>> = OnceLock::new();
        let load = || Api::load().map(Self).map_err(|error| missing("NCCL", error));
        LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Makes one group of what `enqueue` launches, on any communicators.
    pub fn grouped(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        call!(self, group_start())?;
        enqueue().and(call!(self, group_end()))
    }

    #[inline]
    fn check(&self, status: Status, function: &str) -> Result<()> {
        if status == Status::SUCCESS { Ok(()) } else { Err(self.failure(status, function)) }
    }

    #[cold]
    fn failure(&self, status: Status, function: &str) -> Error {
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.0.get_error_string)(status)) }.to_string_lossy();
        let (kind, advice) = match status {
            Status::REMOTE_ERROR => (ErrorKind::PeerLost, ""),
            Status::IN_PROGRESS => (ErrorKind::System, "; unset NCCL_COMM_BLOCKING"),
            _ => (ErrorKind::System, ""),
        };
        Error::new(kind, format_args!("NCCL's {function} failed: {text}{advice}"))
    }

    /// Runs `enqueue` with NCCL's handle for the reduction. NCCL copies what the handle holds.
    #[inline]
    fn combining(
        &self,
        comm: usize,
        combine: Combine,
        enqueue: impl FnOnce(DataType, RedOp) -> Result<()>,
    ) -> Result<()> {
        let Combine { dtype, reduce, factor } = combine;
        let (dtype, built_in) = nccl_reduction(dtype, reduce, true).expect("it was routed here");
        if reduce != ReduceOp::PreMulSum {
            return enqueue(dtype, built_in);
        }
        let bits: u64;
        let (scalar, residence) = match factor {
            Factor::Device(addr) => (addr as *const _, sys::SCALAR_ON_DEVICE),
            Factor::Host(value) => {
                bits = match dtype {
                    DataType::F16 => f16::from_f64(value).to_bits().into(),
                    DataType::BF16 => bf16::from_f64(value).to_bits().into(),
                    DataType::F32 => (value as f32).to_bits().into(),
                    _ => value.to_bits(),
                };
                ((&raw const bits).cast(), sys::SCALAR_ON_HOST)
            }
        };
        let mut op = RedOp::SUM;
        call!(self, red_op_create_pre_mul_sum(&mut op, scalar, dtype, residence, comm))?;
        enqueue(dtype, op).and(call!(self, red_op_destroy(op, comm)))
    }

    #[inline]
    fn enqueue(&self, Comm(comm): Comm, Stream(stream): Stream, step: Step) -> Result<()> {
        const BYTE: DataType = DataType::U8;
        match step {
            Step::AllReduce { from, to, count, combine } => {
                self.combining(comm, combine, |dtype, op| {
                    call!(self, all_reduce(from, to, count, dtype, op, comm, stream))
                })
            }
            Step::Reduce { from, to, count, combine, root } => {
                self.combining(comm, combine, |dtype, op| {
                    call!(self, reduce(from, to, count, dtype, op, root as c_int, comm, stream))
                })
            }
            Step::ReduceScatter { from, to, count, combine } => {
                self.combining(comm, combine, |dtype, op| {
                    call!(self, reduce_scatter(from, to, count, dtype, op, comm, stream))
                })
            }
            Step::Broadcast { from, to, bytes, root } => {
                call!(self, broadcast(from, to, bytes, BYTE, root as c_int, comm, stream))
            }
            Step::AllGather { from, to, bytes } => {
                call!(self, all_gather(from, to, bytes, BYTE, comm, stream))
            }
            Step::AllToAll { from, to, bytes, .. } => match self.0.all_to_all {
                // SAFETY: as for `call!`.
                Some(all_to_all) => self.check(
                    unsafe { all_to_all(from, to, bytes, BYTE, comm, stream) },
                    "all_to_all",
                ),
                None => self.launch(Comm(comm), Stream(stream), &step.unfold()),
            },
            Step::Send { from, bytes, peer, .. } => {
                call!(self, send(from, bytes, BYTE, peer as c_int, comm, stream))
            }
            Step::Recv { to, bytes, peer, .. } => {
                call!(self, recv(to, bytes, BYTE, peer as c_int, comm, stream))
            }
        }
    }
}

/// Whether NCCL would find a network plugin under its usual name.
pub fn has_network_plugin() -> bool {
    // SAFETY: NCCL loads it in the same way. It stays loaded, in case it has started anything.
    unsafe { libloading::Library::new("libnccl-net.so") }.map(std::mem::forget).is_ok()
}

impl Nccl for Libnccl {
    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        call!(self, get_unique_id(&mut id)).map(|()| id)
    }

    fn version(&self) -> Result<i32> {
        let mut code = 0;
        call!(self, get_version(&mut code)).map(|()| code)
    }

    fn connect(
        &self,
        ids: &[UniqueId],
        rank: Rank,
        size: usize,
        config: &NcclConfig,
    ) -> Result<Comm> {
        let (mut comm, mut raw) = (0, config.raw());
        let (rank, size, count) = (rank as c_int, size as c_int, ids.len() as c_int);
        match ids {
            [id] => call!(self, comm_init_rank_config(&mut comm, size, *id, rank, &mut raw))?,
            _ => call!(
                self,
                comm_init_rank_scalable(&mut comm, size, rank, count, ids.as_ptr(), &mut raw)
            )?,
        }
        Ok(Comm(comm))
    }

    fn split(&self, parent: Comm, place: Option<(i32, Rank)>, config: &NcclConfig) -> Result<Comm> {
        let (mut comm, mut raw) = (0, config.raw());
        let (color, rank) = place.unwrap_or((sys::NO_COLOR, 0));
        call!(self, comm_split(parent.0, color, rank as c_int, &mut comm, &mut raw))?;
        Ok(Comm(comm))
    }

    fn launch(&self, comm: Comm, stream: Stream, steps: &[Step]) -> Result<()> {
        match steps {
            [] => Ok(()),
            [step] => self.enqueue(comm, stream, *step),
            _ => {
                let version = self.version()?;
                let enqueue = |alone| {
                    let mut chosen = steps.iter().filter(|step| runs_alone(step, version) == alone);
                    chosen.try_for_each(|step| self.enqueue(comm, stream, *step))
                };
                self.grouped(|| enqueue(false)).and_then(|()| enqueue(true))
            }
        }
    }

    fn async_error(&self, comm: Comm) -> Option<Symptom> {
        let mut status = Status::SUCCESS;
        let asked = call!(self, comm_get_async_error(comm.0, &mut status));
        if status == Status::IN_PROGRESS {
            return None;
        }
        let error = asked.and(self.check(status, "background work")).err()?;
        // A peer's death shows as a remote error on some links and as a system error on others.
        Some(Symptom::LinkLost { peer: None, detail: error.message })
    }

    fn abort(&self, comm: Comm) -> Result<()> {
        call!(self, comm_abort(comm.0))
    }

    /// Within a group, NCCL raises its abort flag at once and frees at the group's end.
    /// `ncclCommRevoke` would not do: it unmaps the proxy's queue under a call that is still running.
    fn abort_in_use(&self, comm: Comm, wait_for_them: &dyn Fn()) -> Result<()> {
        self.grouped(|| {
            let flagged = self.abort(comm);
            wait_for_them();
            flagged
        })
    }

    fn destroy(&self, comm: Comm) -> Result<()> {
        call!(self, comm_destroy(comm.0))
    }

    fn simulate(&self, comm: Comm, stream: Stream, step: Step) -> Result<Option<Duration>> {
        let Some(simulate_end) = self.0.group_simulate_end else { return Ok(None) };
        let mut info = sys::SimInfo::default();
        call!(self, group_start())?;
        let enqueued = self.enqueue(comm, stream, step);
        // SAFETY: as for `call!`.
        enqueued.and(self.check(unsafe { simulate_end(&mut info) }, "group_simulate_end"))?;
        Ok(Duration::try_from_secs_f32(info.microseconds / 1e6).ok())
    }

    fn set_suspended(&self, comm: Comm, is_suspended: bool) -> Result<()> {
        // SAFETY: as for `call!`.
        unsafe {
            match self.0.comm_suspend.zip(self.0.comm_resume) {
                Some((suspend, _)) if is_suspended => {
                    self.check(suspend(comm.0, sys::SUSPEND_MEMORY), "comm_suspend")
                }
                Some((_, resume)) => self.check(resume(comm.0), "comm_resume"),
                None => Ok(()),
            }
        }
    }

    fn memory(&self, comm: Comm) -> Result<Option<[usize; 2]>> {
        let Some(ask) = self.0.comm_mem_stats else { return Ok(None) };
        let count = |statistic| {
            let mut bytes = 0;
            // SAFETY: as for `call!`.
            let status = unsafe { ask(comm.0, statistic, &mut bytes) };
            self.check(status, "comm_mem_stats").map(|()| bytes as usize)
        };
        Ok(Some([count(sys::SUSPENDABLE_BYTES)?, count(sys::PERSISTENT_BYTES)?]))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut addr = 0;
        call!(self, mem_alloc(&mut addr, bytes)).map(|()| addr)
    }

    fn free(&self, addr: usize) -> Result<()> {
        call!(self, mem_free(addr))
    }

    fn register(
        &self,
        comm: Comm,
        addr: usize,
        bytes: usize,
        symmetric: bool,
    ) -> Result<Registration> {
        let mut handle = 0;
        if symmetric {
            let too_old = || Error::unsupported("symmetric registration needs NCCL 2.27 or later");
            let register = self.0.comm_window_register.ok_or_else(too_old)?;
            // SAFETY: as for `call!`.
            let status =
                unsafe { register(comm.0, addr, bytes, &mut handle, sys::WINDOW_SYMMETRIC) };
            self.check(status, "comm_window_register")?;
        } else {
            call!(self, comm_register(comm.0, addr, bytes, &mut handle))?;
        }
        Ok(Registration { handle, symmetric })
    }

    fn deregister(&self, comm: Comm, registration: Registration) -> Result<()> {
        match self.0.comm_window_deregister {
            Some(deregister) if registration.symmetric => {
                // SAFETY: the handle came from this communicator and is released once.
                let status = unsafe { deregister(comm.0, registration.handle) };
                self.check(status, "comm_window_deregister")
            }
            _ => call!(self, comm_deregister(comm.0, registration.handle)),
        }
    }
}
