//! NCCL's C interface, served by the engine. docs/nccl-library.md describes it.
//!
//! The process may hold the real NCCL's communicators too. Under `LD_PRELOAD` the real NCCL even
//! calls some of its own functions here. So a call on any communicator that this library did not make
//! goes to the real one.
//!
//! Every function trusts its caller for what nccl.h demands: that pointers, streams and device
//! addresses are valid.

mod call;
mod communicator;
mod config;
mod exports;
mod failure;
mod grouping;
mod handle;
mod life;
mod meeting;
mod pointers;
mod process;
mod real;
mod real_peers;
mod reductions;
mod unique_id;

/// By this the engine tells the library from the real NCCL, whatever its file is called.
#[unsafe(export_name = "rsccl_stands_in_for_nccl")]
static MARK: u8 = 0;
