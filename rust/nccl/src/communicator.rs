//! One rank of one group, on one GPU.

use crate::call::{Batch, Call};
use crate::config::Settings;
use crate::failure::{Failure, Result};
use crate::reductions::{Reduction, Reductions, Scalar};
use rsccl_engine::{self as engine, Buffer, ErrorKind, Gpu, Group, Parts, Place, Scaling, Stream};
use rsccl_nccl_sys::Comm;
use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;

pub struct Communicator {
    pub group: Group,
    pub gpu: Gpu,
    /// Equal for the group's ranks.
    pub key: u64,
    pub settings: Settings,
    pub reductions: Reductions,
    /// The program has stopped it, so that is no error.
    pub is_revoked: AtomicBool,
    real: Result<Comm>,
}

impl Communicator {
    /// All ranks call it.
    pub fn connect(group: Group, gpu: Gpu, key: u64, settings: Settings) -> Result<Self> {
        group.prepare_gpu(gpu.ordinal())?;
        let (reductions, is_revoked) = Default::default();
        let real = match group.connect_gpu(gpu.ordinal()) {
            Err(error) if error.kind != ErrorKind::Unsupported => return Err(error.into()),
            found => found.map_err(Into::into),
        };
        Ok(Self { group, gpu, key, settings, reductions, is_revoked, real })
    }

    /// The real NCCL's communicator of the same ranks. The inner error says why there is none.
    pub fn real(&self) -> Result<Result<Comm>> {
        // Only for the error of a group that has ended. A suspended one would be refused too, and it
        // still holds registrations that the program may end.
        if !self.group.is_usable() {
            self.group.connect_gpu(self.gpu.ordinal())?;
        }
        Ok(self.real.clone())
    }

    /// `statistic` is an `ncclCommMemStat_t`.
    pub fn memory_statistic(&self, statistic: c_int) -> Result<u64> {
        let used = self.group.memory_use()?;
        let (freed, kept) = (used.links + used.nccl_freed, used.nccl_kept);
        let values = [freed, self.group.is_suspended().into(), kept, freed + kept];
        let unknown = || Failure::argument(format_args!("there is no statistic {statistic}"));
        values.get(statistic as usize).map(|value| *value as u64).ok_or_else(unknown)
    }

    #[inline]
    pub fn add(&self, call: Call, batch: &mut Batch) -> Result {
        call.add_to(batch, (self.group.rank(), self.group.size()), &self.reductions)
    }

    /// Runs the batch on the first of its streams, after all of them and before all of them.
    #[inline]
    pub fn launch(&self, batch: &mut Batch) -> Result {
        let Some(&stream) = batch.streams.first() else { return Ok(()) };
        let scratch = Scratch { gpu: &self.gpu, stream, addresses: RefCell::default() };
        let (device, others) = (self.gpu.ordinal(), &batch.streams[1..]);
        let call = engine::Call {
            place: Place::Gpu { device, stream },
            is_async: false,
            wants_work: false,
            timeout: None,
            scratch: &|bytes| scratch.allocate(bytes),
        };
        // SAFETY: the program vouches for its streams and buffers, and the scratch space is freed
        // behind the call.
        unsafe {
            others.iter().try_for_each(|other| self.gpu.order(*other, stream))?;
            for &(index, reduction) in &batch.scaled {
                if let Reduction::IntegerPreMulSum(scalar) = reduction {
                    let op = &mut batch.ops[index];
                    let (input, dtype) = (op.input.whole(), op.dtype);
                    let addr = scratch.allocate(input.bytes(dtype))?;
                    self.gpu.scale(stream, dtype, &scaling(input, addr, scalar, 1))?;
                    op.input = Parts::Whole(Buffer { addr, ..input });
                }
            }
            self.group.enqueue(&mut batch.ops, &call)?;
            for &(index, reduction) in &batch.scaled {
                if let Reduction::IntegerAverage = reduction {
                    let (sum, dtype) = (batch.ops[index].output.whole(), batch.ops[index].dtype);
                    let divide = scaling(sum, sum.addr, Scalar::Host(1), self.group.size());
                    self.gpu.scale(stream, dtype, &divide)?;
                }
            }
            drop(scratch);
            Ok(others.iter().try_for_each(|other| self.gpu.order(stream, *other))?)
        }
    }
}

fn scaling(input: Buffer, output: usize, scalar: Scalar, divisor: usize) -> Scaling {
    let (factor, factor_on_device) = match scalar {
        Scalar::Host(bits) => (bits, 0),
        Scalar::Device(addr) => (0, addr),
    };
    let (count, divisor) = (input.count, divisor as u64);
    Scaling { input: input.addr, output, count, factor, factor_on_device, divisor }
}

/// One launch's memory, which is freed behind it on its stream.
struct Scratch<'a> {
    gpu: &'a Gpu,
    stream: Stream,
    addresses: RefCell<Vec<usize>>,
}

impl Scratch<'_> {
    fn allocate(&self, bytes: usize) -> engine::Result<usize> {
        // SAFETY: the program vouches for its stream.
        let addr = unsafe { self.gpu.allocate(self.stream, bytes) }?;
        self.addresses.borrow_mut().push(addr);
        Ok(addr)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        for addr in self.addresses.take() {
            // SAFETY: the stream holds all that uses the memory, or waits for it. A failure is the
            // stream's, and shows in the program's next call.
            let _ = unsafe { self.gpu.free(self.stream, addr) };
        }
    }
}
