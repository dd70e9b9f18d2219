//! The libraries are loaded when a call first names a GPU. They must be the ones that torch uses.

use libloading::os::unix::{Library, RTLD_NOW};
use rsccl_core::{Error, Result};
use std::ffi::c_int;
use std::fmt::Display;
use std::sync::OnceLock;

pub fn missing(library: &str, cause: impl Display) -> Error {
    Error::unsupported(format_args!("CUDA tensors need {library}, which did not load: {cause}"))
}

/// The driver's function `name`.
///
/// # Safety
/// `F` is its type.
#[cold]
pub unsafe fn driver_function<F: Copy>(name: &str) -> Result<F> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    // The CUDA runtime loads this name. `libcuda.so` is for linkers, and may be the toolkit's stub.
    // SAFETY: loading the driver has no preconditions.
    let load =
        || unsafe { Library::new("libcuda.so.1") }.map_err(|e| missing("the NVIDIA driver", e));
    let library = LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)?;
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let function = unsafe { library.get::<F>(name) };
    function.map(|function| *function).map_err(|error| missing("a newer driver", error))
}

/// A function of Rust that has the arguments of one in C.
pub trait Binding: Sized {
    type InC: Copy;

    /// The driver's function `name`, whose address is kept in `known`.
    ///
    /// # Safety
    /// This is the binding of that function, and `known` serves no other.
    #[inline]
    unsafe fn in_driver(self, name: &str, known: &OnceLock<usize>) -> Result<Self::InC> {
        let address = match known.get() {
            Some(address) => *address,
            // SAFETY: any function's address is an integer.
            None => unsafe { driver_function(name) }.map(|found| *known.get_or_init(|| found))?,
        };
        // SAFETY: the caller vouches that this is the address of a function of that type.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

macro_rules! bindings {
    () => {
        impl<R> Binding for unsafe fn() -> R {
            type InC = unsafe extern "C" fn() -> R;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<R, $first, $($rest),*> Binding for unsafe fn($first, $($rest),*) -> R {
            type InC = unsafe extern "C" fn($first, $($rest),*) -> R;
        }
        bindings!($($rest)*);
    };
}

bindings!(A B C D E F G H I J K);

/// The major version of the CUDA runtime that torch is linked to, if this process has torch.
fn torchs_cuda() -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut version = 0;
    // SAFETY: nothing new is loaded, and the function only writes the local. A search from torch's
    // library finds its own runtime, whichever others the process holds.
    let status = unsafe {
        let torch = Library::open(Some("libtorch_cuda.so"), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        torch.get::<GetVersion>("cudaRuntimeGetVersion").ok()?(&mut version)
    };
    (status == 0).then_some(version / 1000)
}

/// Torch's NVRTC comes first: what a newer one compiles may not run on a driver that suits torch.
pub fn nvrtc() -> Result<Library, libloading::Error> {
    // SAFETY: loading NVRTC has no preconditions.
    let open = |major| unsafe { Library::new(format!("libnvrtc.so.{major}")) };
    let torchs = torchs_cuda().and_then(|major| open(major).ok());
    torchs.map_or_else(|| open(13).or_else(|_| open(12)), Ok)
}
