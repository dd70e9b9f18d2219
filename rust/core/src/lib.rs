//! What every part of rsccl agrees on. Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

// The engine exports the types of the modules that must have docs.
#[warn(missing_docs)]
mod algorithm;
#[warn(missing_docs)]
mod codec;
mod completion;
#[warn(missing_docs)]
mod dtype;
#[warn(missing_docs)]
mod error;
#[warn(missing_docs)]
mod lost_ranks;
mod op;
#[warn(missing_docs)]
mod paths;
pub mod quantized;
mod roster;
pub mod schedule;
mod side_channel;
mod signature;
#[warn(missing_docs)]
mod store;
pub mod strided;
mod subgroups;
mod symptom;
mod tuning;
#[warn(missing_docs)]
mod validate;
pub mod watch;

pub use algorithm::{AlgorithmName, MOST_PEERS};
pub use codec::Codec;
pub use completion::{Completion, Done, Interrupt, Outcome};
pub use dtype::{DType, Factor, ReduceOp};
pub use error::{Error, ErrorKind, Result};
pub use op::{Buffer, Kind, Op, Parts, Rank, RmsNorm};
pub use paths::{Compression, LocalTransport, NetworkTransport, Paths};
pub use roster::Roster;
pub use side_channel::{Listener, SideChannel};
pub use signature::{Signature, stamp_with};
pub use store::Store;
pub use subgroups::SubgroupNames;
pub use symptom::{DeviceKind, Supervisor, Symptom};
pub use tuning::{Rule, TUNING_VERSION, Table, TunedLink, Tuning, TuningDocument};
