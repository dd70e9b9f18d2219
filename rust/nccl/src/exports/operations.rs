//! Collectives, sends and receives, their reductions and their groups.

use super::table::{export, real_of, served};
use crate::call::Call;
use crate::grouping::{self, enqueue};
use crate::pointers::{In, Out};
use crate::real::real;
use rsccl_engine::Kind;
use rsccl_nccl_sys::{Addr, Comm, DataType, RedOp, Stream};
use std::ffi::c_int;

/// Each has a twin that also takes an `ncclCollConfig_t`. That sets up NCCL's own kernels, so a call
/// that has one goes to the real NCCL.
macro_rules! collectives {
    ($(fn $name:ident / $twin:ident($($arg:ident: $type:ty),*) $comm:ident => $call:expr;)*) => {$(
        served! { grouped fn $name($($arg: $type),*) $comm => |handle| enqueue(handle, $call); }
        served! {
            grouped fn $twin($($arg: $type,)* config: Addr) $comm => |handle| match config {
                0 => enqueue(handle, $call),
                _ => {
                    let ($comm, kept) = real_of($comm)?;
                    grouping::include_real(kept.as_ref())?;
                    real!($twin($($arg: $type,)* config: Addr))
                }
            };
        }
    )*};
}

collectives! {
    fn ncclAllReduce / ncclAllReduceConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, op: RedOp, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::AllReduce, (from, to), count, dtype, stream).op(op);

    fn ncclReduce / ncclReduceConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, op: RedOp, root: c_int, comm: Comm,
        stream: Stream
    ) comm => Call::new(Kind::Reduce, (from, to), count, dtype, stream).op(op).peer(root);

    fn ncclReduceScatter / ncclReduceScatterConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, op: RedOp, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::ReduceScatter, (from, to), count, dtype, stream).op(op);

    fn ncclBroadcast / ncclBroadcastConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, root: c_int, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::Broadcast, (from, to), count, dtype, stream).peer(root);

    fn ncclAllGather / ncclAllGatherConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::AllGather, (from, to), count, dtype, stream);

    fn ncclAlltoAll / ncclAlltoAllConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::AllToAll, (from, to), count, dtype, stream);

    fn ncclGather / ncclGatherConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, root: c_int, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::Gather, (from, to), count, dtype, stream).peer(root);

    fn ncclScatter / ncclScatterConfig(
        from: Addr, to: Addr, count: usize, dtype: DataType, root: c_int, comm: Comm, stream: Stream
    ) comm => Call::new(Kind::Scatter, (from, to), count, dtype, stream).peer(root);
}

served! {
    grouped
    fn ncclBcast(at: Addr, count: usize, dtype: DataType, root: c_int, comm: Comm, stream: Stream)
    comm => |own| enqueue(own, Call::new(Kind::Broadcast, (at, at), count, dtype, stream).peer(root));

    fn ncclSend(from: Addr, count: usize, dtype: DataType, peer: c_int, comm: Comm, stream: Stream)
    comm => |own| enqueue(own, Call::new(Kind::Send, (from, 0), count, dtype, stream).peer(peer));

    fn ncclRecv(to: Addr, count: usize, dtype: DataType, peer: c_int, comm: Comm, stream: Stream)
    comm => |own| enqueue(own, Call::new(Kind::Recv, (0, to), count, dtype, stream).peer(peer));
}

served! {
    immediate
    fn ncclRedOpCreatePreMulSum(
        op: Out<RedOp>, scalar: In<u8>, dtype: DataType, residence: c_int, comm: Comm
    ) comm => |own| op.set(own.get()?.reductions.create(scalar, dtype, residence)?);

    fn ncclRedOpDestroy(op: RedOp, comm: Comm) comm => |own| own.get()?.reductions.destroy(op);
}

export! {
    fn ncclGroupStart() {
        grouping::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        grouping::end()
    }

    fn ncclGroupSimulateEnd(estimate: Addr) {
        grouping::end_by(|| real!(ncclGroupSimulateEnd(estimate: Addr)))
    }
}
