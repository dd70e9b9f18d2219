//! NCCL's C API as a table loaded at run time.
//!
//! Enumerations are integer newtypes, because NCCL adds values between releases.

mod config;
mod library;

pub use config::Config;
pub use library::library;

use libloading::os::unix::Library;
use std::ffi::{c_char, c_int, c_void};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const UNHANDLED_CUDA_ERROR: Self = Self(1);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
    pub const IN_PROGRESS: Self = Self(7);
    pub const TIMEOUT: Self = Self(8);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct DataType(pub c_int);

impl DataType {
    pub const I8: Self = Self(0);
    pub const U8: Self = Self(1);
    pub const I32: Self = Self(2);
    pub const U32: Self = Self(3);
    pub const I64: Self = Self(4);
    pub const U64: Self = Self(5);
    pub const F16: Self = Self(6);
    pub const F32: Self = Self(7);
    pub const F64: Self = Self(8);
    pub const BF16: Self = Self(9);
    pub const F8E4M3: Self = Self(10);
    pub const F8E5M2: Self = Self(11);
}

/// A built-in reduction, or a handle from `ncclRedOpCreatePreMulSum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct RedOp(pub c_int);

impl RedOp {
    pub const SUM: Self = Self(0);
    pub const PROD: Self = Self(1);
    pub const MAX: Self = Self(2);
    pub const MIN: Self = Self(3);
    pub const AVG: Self = Self(4);
}

pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;
pub const NO_COLOR: c_int = -1;
pub const WINDOW_SYMMETRIC: c_int = 1;
pub const SUSPEND_MEMORY: c_int = 1;
pub const SUSPENDABLE_BYTES: c_int = 0;
pub const PERSISTENT_BYTES: c_int = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclSimInfo_t`, as of release 2.22.
#[repr(C)]
pub struct SimInfo {
    size: usize,
    magic: u32,
    version: u32,
    /// Negative if NCCL has no estimate.
    pub microseconds: f32,
}

impl Default for SimInfo {
    fn default() -> Self {
        Self { size: size_of::<Self>(), magic: 0x7468_5283, version: 22200, microseconds: -1.0 }
    }
}

/// Device addresses and opaque handles, which the host never follows, are plain integers.
pub type Comm = usize;
pub type Stream = usize;
pub type Addr = usize;

macro_rules! api {
    (
        required { $($name:ident = $symbol:literal ($($arg:ty),*) -> $ret:ty;)* }
        optional { $($newer:ident = $newer_symbol:literal ($($newer_arg:ty),*);)* }
    ) => {
        /// NCCL's functions. Those that older releases lack are optional.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> $ret,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_arg),*) -> Status>,)*
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that nccl.h declares for the symbol.
                unsafe {
                    Ok(Self {
                        $($name: *library.get($symbol)?,)*
                        $($newer: library.get($newer_symbol).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

api! {
    required {
        get_version = "ncclGetVersion" (*mut c_int) -> Status;
        get_error_string = "ncclGetErrorString" (Status) -> *const c_char;
        get_unique_id = "ncclGetUniqueId" (*mut UniqueId) -> Status;
        comm_init_rank_config = "ncclCommInitRankConfig"
            (*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
        comm_init_rank_scalable = "ncclCommInitRankScalable"
            (*mut Comm, c_int, c_int, c_int, *const UniqueId, *mut Config) -> Status;
        comm_split = "ncclCommSplit" (Comm, c_int, c_int, *mut Comm, *mut Config) -> Status;
        comm_destroy = "ncclCommDestroy" (Comm) -> Status;
        comm_abort = "ncclCommAbort" (Comm) -> Status;
        comm_get_async_error = "ncclCommGetAsyncError" (Comm, *mut Status) -> Status;
        group_start = "ncclGroupStart" () -> Status;
        group_end = "ncclGroupEnd" () -> Status;
        red_op_create_pre_mul_sum = "ncclRedOpCreatePreMulSum"
            (*mut RedOp, *const c_void, DataType, c_int, Comm) -> Status;
        red_op_destroy = "ncclRedOpDestroy" (RedOp, Comm) -> Status;
        all_reduce = "ncclAllReduce" (Addr, Addr, usize, DataType, RedOp, Comm, Stream) -> Status;
        reduce = "ncclReduce" (Addr, Addr, usize, DataType, RedOp, c_int, Comm, Stream) -> Status;
        reduce_scatter = "ncclReduceScatter"
            (Addr, Addr, usize, DataType, RedOp, Comm, Stream) -> Status;
        broadcast = "ncclBroadcast" (Addr, Addr, usize, DataType, c_int, Comm, Stream) -> Status;
        all_gather = "ncclAllGather" (Addr, Addr, usize, DataType, Comm, Stream) -> Status;
        send = "ncclSend" (Addr, usize, DataType, c_int, Comm, Stream) -> Status;
        recv = "ncclRecv" (Addr, usize, DataType, c_int, Comm, Stream) -> Status;
        mem_alloc = "ncclMemAlloc" (*mut Addr, usize) -> Status;
        mem_free = "ncclMemFree" (Addr) -> Status;
        comm_register = "ncclCommRegister" (Comm, Addr, usize, *mut usize) -> Status;
        comm_deregister = "ncclCommDeregister" (Comm, usize) -> Status;
    }
    optional {
        all_to_all = "ncclAlltoAll" (Addr, Addr, usize, DataType, Comm, Stream);
        comm_window_register = "ncclCommWindowRegister" (Comm, Addr, usize, *mut usize, c_int);
        comm_window_deregister = "ncclCommWindowDeregister" (Comm, usize);
        group_simulate_end = "ncclGroupSimulateEnd" (*mut SimInfo);
        comm_suspend = "ncclCommSuspend" (Comm, c_int);
        comm_resume = "ncclCommResume" (Comm);
        comm_mem_stats = "ncclCommMemStats" (Comm, c_int, *mut u64);
    }
}

impl Api {
    /// The functions of the real NCCL's [`library`].
    pub fn load() -> Result<Self, String> {
        Self::resolve(library()?).map_err(|error| library::describe(&error))
    }
}
