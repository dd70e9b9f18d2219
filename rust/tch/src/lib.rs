//! Collectives on [`tch::Tensor`], on the CPU and on CUDA.
//!
//! ```
//! use rsccl_tch::{Communicator, ReduceOp};
//! use tch::Tensor;
//!
//! let comm = Communicator::from_env()?;
//! let mut ranks = Tensor::from(1);
//! comm.all_reduce(&mut ranks, ReduceOp::Sum)?;
//! assert_eq!(ranks.int64_value(&[]), comm.size() as i64);
//! # Ok::<(), rsccl_tch::Error>(())
//! ```
//!
//! A call on the CPU is over when it returns. One on CUDA is then in order on the default stream,
//! which is where tch runs everything. Autograd does not see the calls.

#![warn(missing_docs)]

mod staging;

use rsccl_engine::{Call, Kind, Op};
pub use rsccl_engine::{Error, ErrorKind, Group, Options, Rank, ReduceOp, Result};
use staging::{Staged, failure, place};
use std::cell::RefCell;
use std::time::Duration;
use tch::Tensor;

const TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A [`Group`] that takes tensors. A tensor that has a part for each rank divides evenly.
pub struct Communicator(Group);

impl From<Group> for Communicator {
    fn from(group: Group) -> Self {
        Self(group)
    }
}

impl Communicator {
    /// [`Group::from_env`], with the default options and a timeout of 30 minutes.
    pub fn from_env() -> Result<Self> {
        Group::from_env(TIMEOUT, Options::default()).map(Self)
    }

    /// The group beneath, for what is not a call on tensors.
    pub fn group(&self) -> &Group {
        &self.0
    }

    /// This process's position in the group.
    pub fn rank(&self) -> Rank {
        self.0.rank()
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Gives every rank the reduction of all ranks' `tensor`.
    pub fn all_reduce(&self, tensor: &mut Tensor, reduce: ReduceOp) -> Result<()> {
        self.run(Kind::AllReduce, Some(tensor), Some(tensor), reduce, None)
    }

    /// Gives `root` the reduction of all ranks' `tensor`.
    pub fn reduce(&self, tensor: &mut Tensor, reduce: ReduceOp, root: Rank) -> Result<()> {
        self.run(Kind::Reduce, self.on(root, tensor), Some(tensor), reduce, Some(root))
    }

    /// Gives every rank the `tensor` of `root`.
    pub fn broadcast(&self, tensor: &mut Tensor, root: Rank) -> Result<()> {
        self.copy(Kind::Broadcast, Some(tensor), self.on(root, tensor), Some(root))
    }

    /// Gives every rank all ranks' `input`, end to end.
    pub fn all_gather(&self, output: &mut Tensor, input: &Tensor) -> Result<()> {
        self.copy(Kind::AllGather, Some(output), Some(input), None)
    }

    /// Gives `root` all ranks' `input`. The other ranks' `output` is ignored.
    pub fn gather(&self, output: &mut Tensor, input: &Tensor, root: Rank) -> Result<()> {
        self.copy(Kind::Gather, self.on(root, output), Some(input), Some(root))
    }

    /// Gives each rank its part of the `input` of `root`. The other ranks' is ignored.
    pub fn scatter(&self, output: &mut Tensor, input: &Tensor, root: Rank) -> Result<()> {
        self.copy(Kind::Scatter, Some(output), self.on(root, input), Some(root))
    }

    /// Gives each rank its part of the reduction of all ranks' `input`.
    pub fn reduce_scatter(
        &self,
        output: &mut Tensor,
        input: &Tensor,
        reduce: ReduceOp,
    ) -> Result<()> {
        self.run(Kind::ReduceScatter, Some(output), Some(input), reduce, None)
    }

    /// Gives each rank its part of every rank's `input`.
    pub fn all_to_all(&self, output: &mut Tensor, input: &Tensor) -> Result<()> {
        self.copy(Kind::AllToAll, Some(output), Some(input), None)
    }

    /// Gives `tensor` to the rank `to`, which receives it.
    pub fn send(&self, tensor: &Tensor, to: Rank) -> Result<()> {
        self.copy(Kind::Send, None, Some(tensor), Some(to))
    }

    /// Fills `tensor` with what the rank `from` sends.
    pub fn recv(&self, tensor: &mut Tensor, from: Rank) -> Result<()> {
        self.copy(Kind::Recv, Some(tensor), None, Some(from))
    }

    /// Waits for all ranks, and for the GPU if the group has used one.
    pub fn barrier(&self) -> Result<()> {
        let device = self.0.gpu().map_or(tch::Device::Cpu, |gpu| tch::Device::Cuda(gpu as usize));
        // SAFETY: a barrier has no buffers.
        unsafe { self.submit(Op::barrier(), device) }
    }

    fn on<'a>(&self, root: Rank, tensor: &'a Tensor) -> Option<&'a Tensor> {
        (self.rank() == root).then_some(tensor)
    }

    fn copy(
        &self,
        kind: Kind,
        output: Option<&Tensor>,
        input: Option<&Tensor>,
        peer: Option<Rank>,
    ) -> Result<()> {
        self.run(kind, output, input, ReduceOp::Sum, peer)
    }

    fn run(
        &self,
        kind: Kind,
        output: Option<&Tensor>,
        input: Option<&Tensor>,
        reduce: ReduceOp,
        peer: Option<Rank>,
    ) -> Result<()> {
        let _below_autograd = tch::no_grad_guard();
        let staged = Staged::new(kind, output, input)?;
        // SAFETY: `staged` holds the buffers during the call. After it, torch's allocator reuses
        // CUDA memory only in the order of the stream that the call is on.
        unsafe { self.submit(Op { reduce, peer, ..staged.op() }, staged.device()) }?;
        staged.finish()
    }

    /// # Safety
    /// As for [`Group::submit`], with the buffers on `device`.
    unsafe fn submit(&self, op: Op, device: tch::Device) -> Result<()> {
        let spare = RefCell::new(Vec::new());
        let scratch = &|bytes: usize| {
            let tensor =
                Tensor::f_empty([bytes as i64], (tch::Kind::Uint8, device)).map_err(failure)?;
            let addr = tensor.data_ptr() as usize;
            spare.borrow_mut().push(tensor);
            Ok(addr)
        };
        let call = Call {
            place: place(device)?,
            is_async: false,
            wants_work: false,
            timeout: None,
            scratch,
        };
        // SAFETY: the caller vouches for the buffers, and the scratch space lives as long.
        unsafe { self.0.submit(&mut [op], &call) }.map(drop)
    }
}
