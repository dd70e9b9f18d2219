//! The host API of NVSHMEM as a table loaded at run time.
//!
//! Most of these functions end the process when they are misused, and report nothing otherwise.

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::ffi::{c_int, c_uint};

pub const INIT_WITH_UNIQUE_ID: c_uint = 1 << 3;
pub const TEAM_WORLD: c_int = 0;
pub const SIGNAL_SET: c_int = 9;
pub const SIGNAL_ADD: c_int = 10;
pub const COMPARE_AT_LEAST: c_int = 5;

/// How far the library has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Status(pub c_int);

impl Status {
    pub const NOT_INITIALIZED: Self = Self(0);
    /// The PEs have met, but have no heap.
    pub const BOOTSTRAPPED: Self = Self(1);
    pub const INITIALIZED: Self = Self(2);
    /// PEs share a GPU on which they cannot all run at once.
    pub const LIMITED_SHARING: Self = Self(3);
    pub const FULL_SHARING: Self = Self(4);
}

/// What each structure starts with: its revision and its size.
const fn first_revision<T>() -> c_int {
    (1 << 16) + size_of::<T>() as c_int
}

/// `nvshmemx_uniqueid_t`, aligned for the socket address that NVSHMEM keeps in it.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct UniqueId(pub [u8; 128]);

impl Default for UniqueId {
    fn default() -> Self {
        let mut bytes = [0; 128];
        bytes[..4].copy_from_slice(&first_revision::<Self>().to_ne_bytes());
        Self(bytes)
    }
}

#[repr(C)]
struct UniqueIdArgs {
    version: c_int,
    id: *const UniqueId,
    rank: c_int,
    size: c_int,
}

#[repr(C)]
struct InitArgs {
    version: c_int,
    unique_id: UniqueIdArgs,
    reserved: [u8; 96],
}

/// `nvshmemx_init_attr_v1`, which later releases still read.
#[repr(C)]
pub struct InitAttributes {
    version: c_int,
    mpi_comm: usize,
    args: InitArgs,
}

const _: () = assert!(size_of::<InitAttributes>() == 144);

impl Default for InitAttributes {
    fn default() -> Self {
        let version = first_revision::<UniqueIdArgs>();
        let unique_id = UniqueIdArgs { version, id: std::ptr::null(), rank: -1, size: -1 };
        let args = InitArgs { version: first_revision::<InitArgs>(), unique_id, reserved: [0; 96] };
        Self { version: first_revision::<Self>(), mpi_comm: 0, args }
    }
}

/// Device addresses and streams, which the host never follows, are plain integers.
pub type Addr = usize;
pub type Stream = usize;
pub type Pe = c_int;

macro_rules! functions {
    ($($name:ident: $symbol:ident ($($arg:ty),*) $(-> $ret:ty)?,)*) => {
        /// NVSHMEM's functions. Destinations come before sources.
        #[derive(Clone, Copy)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
        }

        /// # Safety
        /// `library` is NVSHMEM 3, and is never unloaded.
        unsafe fn resolve(library: &Library) -> Result<Api, libloading::Error> {
            // SAFETY: each type is the one that NVSHMEM's headers declare for the symbol.
            unsafe { Ok(Api { $($name: *library.get(stringify!($symbol))?,)* }) }
        }
    };
}

functions! {
    version: nvshmemx_vendor_get_version_info(*mut c_int, *mut c_int, *mut c_int),
    status: nvshmemx_init_status() -> Status,
    unique_id: nvshmemx_get_uniqueid(*mut UniqueId) -> c_int,
    set_id: nvshmemx_set_attr_uniqueid_args(Pe, Pe, *const UniqueId, *mut InitAttributes) -> c_int,
    init: nvshmemx_hostlib_init_attr(c_uint, *mut InitAttributes) -> c_int,
    finalize: nvshmemx_hostlib_finalize(),
    my_pe: nvshmem_my_pe() -> Pe,
    n_pes: nvshmem_n_pes() -> Pe,
    malloc: nvshmem_malloc(usize) -> Addr,
    free: nvshmem_free(Addr),
    peer_address: nvshmem_ptr(Addr, Pe) -> Addr,
    all_to_all: nvshmemx_alltoallmem_on_stream(c_int, Addr, Addr, usize, Stream) -> c_int,
    put: nvshmemx_putmem_on_stream(Addr, Addr, usize, Pe, Stream),
    get: nvshmemx_getmem_on_stream(Addr, Addr, usize, Pe, Stream),
    signal: nvshmemx_signal_op_on_stream(Addr, u64, c_int, Pe, Stream),
    wait_signal: nvshmemx_signal_wait_until_on_stream(Addr, c_int, u64, Stream),
    quiet: nvshmemx_quiet_on_stream(Stream),
    barrier: nvshmemx_barrier_all_on_stream(Stream),
}

impl Api {
    /// The name by which the dynamic linker finds the library, or the copy that torch has loaded.
    pub const LIBRARY: &str = "libnvshmem_host.so.3";

    /// # Safety
    /// `name` is that of NVSHMEM 3's host library, if it is that of any.
    pub unsafe fn load(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: NVSHMEM's initialisers only register its kernels.
        let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) }?;
        // SAFETY: the caller vouches for the library, and its handle is never closed.
        unsafe { resolve(&std::mem::ManuallyDrop::new(library)) }
    }
}
