//! Safe, blocking calls on slices of host memory.

use crate::group::Group;
use crate::submit::{Call, Place};
use rsccl_core::{Buffer, DType, Error, Kind, Op, Parts, Rank, ReduceOp, Result};

/// A type that ranks can exchange.
///
/// # Safety
/// It has the size and alignment of [`DTYPE`](Self::DTYPE), and every bit pattern is a value.
pub unsafe trait Element: Copy {
    /// What it is to other ranks.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        // SAFETY: it is the plain number that the dtype names.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64);
elements!(half::f16: F16, half::bf16: BF16, f32: F32, f64: F64);

fn input<T>(slice: &[T]) -> Parts {
    Parts::Whole(Buffer { addr: slice.as_ptr() as usize, count: slice.len() })
}

fn output<T>(slice: &mut [T]) -> Parts {
    Parts::Whole(Buffer { addr: slice.as_mut_ptr() as usize, count: slice.len() })
}

fn apart<T: Element>(kind: Kind, to: &mut [T], from: &[T]) -> Op {
    Op { input: input(from), output: output(to), ..Op::new(kind, T::DTYPE) }
}

fn in_place<T: Element>(kind: Kind, data: &mut [T]) -> Op {
    let both = output(data);
    Op { input: both.clone(), output: both, ..Op::new(kind, T::DTYPE) }
}

/// Blocking calls on host memory. A slice that has a part for each rank divides evenly.
impl Group {
    /// Gives every rank the reduction of all ranks' `data`.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], reduce: ReduceOp) -> Result<()> {
        self.run(Op { reduce, ..in_place(Kind::AllReduce, data) })
    }

    /// Gives `root` the reduction of all ranks' `data`.
    pub fn reduce<T: Element>(&self, data: &mut [T], reduce: ReduceOp, root: Rank) -> Result<()> {
        self.run(Op { reduce, peer: Some(root), ..in_place(Kind::Reduce, data) })
    }

    /// Gives every rank the `data` of `root`.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: Rank) -> Result<()> {
        self.run(Op { peer: Some(root), ..in_place(Kind::Broadcast, data) })
    }

    /// Gives every rank all ranks' `input`, end to end.
    pub fn all_gather<T: Element>(&self, output: &mut [T], input: &[T]) -> Result<()> {
        self.run(apart(Kind::AllGather, output, input))
    }

    /// Gives each rank its part of the reduction of all ranks' `input`.
    pub fn reduce_scatter<T: Element>(
        &self,
        output: &mut [T],
        input: &[T],
        reduce: ReduceOp,
    ) -> Result<()> {
        self.run(Op { reduce, ..apart(Kind::ReduceScatter, output, input) })
    }

    /// Gives each rank its part of every rank's `input`.
    pub fn all_to_all<T: Element>(&self, output: &mut [T], input: &[T]) -> Result<()> {
        self.run(apart(Kind::AllToAll, output, input))
    }

    /// Gives `data` to the rank `to`, which receives it.
    pub fn send<T: Element>(&self, data: &[T], to: Rank) -> Result<()> {
        self.run(Op { peer: Some(to), ..apart(Kind::Send, &mut [], data) })
    }

    /// Fills `data` with what the rank `from` sends.
    pub fn recv<T: Element>(&self, data: &mut [T], from: Rank) -> Result<()> {
        self.run(Op { peer: Some(from), ..apart(Kind::Recv, data, &[]) })
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Op::barrier())
    }

    fn run(&self, op: Op) -> Result<()> {
        // Only an input that overlaps the output needs scratch space, and borrows rule that out.
        let scratch = &|_| Err(Error::unsupported("a call on slices has no scratch space"));
        let call =
            Call { place: Place::Host, is_async: false, wants_work: false, timeout: None, scratch };
        // SAFETY: each caller borrows the operation's slices, and a blocking call is done with them
        // when it returns, even if it failed.
        unsafe { self.enqueue(&mut [op], &call) }.map(drop)
    }
}
