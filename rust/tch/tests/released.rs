//! The names and signatures of release 0.1.0. A change that stops this file from compiling breaks
//! someone's program.

#![allow(clippy::type_complexity)]

use rsccl_tch::{Communicator as Comm, Error, ErrorKind, Group, Options, Rank, ReduceOp, Result};
use std::time::Duration;
use tch::Tensor;

macro_rules! pin {
    ($($name:expr => $type:ty;)*) => { $(const _: $type = $name;)* };
}

pin! {
    Comm::from_env => fn() -> Result<Comm>;
    Comm::from => fn(Group) -> Comm;
    Comm::group => fn(&Comm) -> &Group;
    [Comm::rank, Comm::size] => [fn(&Comm) -> usize; 2];
    Comm::all_reduce => fn(&Comm, &mut Tensor, ReduceOp) -> Result<()>;
    Comm::reduce => fn(&Comm, &mut Tensor, ReduceOp, Rank) -> Result<()>;
    [Comm::broadcast, Comm::recv] => [fn(&Comm, &mut Tensor, Rank) -> Result<()>; 2];
    [Comm::all_gather, Comm::all_to_all] => [fn(&Comm, &mut Tensor, &Tensor) -> Result<()>; 2];
    [Comm::gather, Comm::scatter] => [fn(&Comm, &mut Tensor, &Tensor, Rank) -> Result<()>; 2];
    Comm::reduce_scatter => fn(&Comm, &mut Tensor, &Tensor, ReduceOp) -> Result<()>;
    Comm::send => fn(&Comm, &Tensor, Rank) -> Result<()>;
    Comm::barrier => fn(&Comm) -> Result<()>;
    Group::from_env => fn(Duration, Options) -> Result<Group>;
    |error| error.kind => fn(Error) -> ErrorKind;
}
