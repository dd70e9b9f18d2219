//! Compiles the kernels with the NVRTC that torch's wheels bring. It needs no GPU.
//!
//! cudarc looks for only one major version of the library, and torch comes with either.

use super::loading::{self, missing};
use libloading::os::unix::Library;
use rsccl_core::{Error, Result};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;

/// Fusing would make the bits depend on how the compiler saw each loop.
const OPTIONS: [&CStr; 3] =
    [c"--fmad=false", c"--device-int128", c"--device-as-default-execution-space"];

/// Turns CUDA source into machine code.
pub trait Compiler: Send + Sync {
    /// All that the machine code depends on, apart from the source and the compute capability.
    fn identity(&self) -> Result<String>;
    /// Machine code for a compute capability, such as 90.
    fn compile(&self, name: &str, source: &str, capability: i32) -> Result<Vec<u8>>;
}

pub struct Nvrtc;

/// Calls `use_library` with NVRTC, and names it in the error.
fn with_library<T>(
    use_library: impl FnOnce(&Library) -> Result<T, libloading::Error>,
) -> Result<T> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let explain = |error| missing("NVRTC for this call", error);
    let load = || loading::nvrtc().map_err(explain);
    use_library(LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)?).map_err(explain)
}

impl Compiler for Nvrtc {
    fn identity(&self) -> Result<String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is that of nvrtc.h, and the function only writes the two locals.
        with_library(|library| unsafe {
            Ok(library.get::<Version>("nvrtcVersion")?(&mut major, &mut minor))
        })?;
        Ok(format!("NVRTC {major}.{minor} {OPTIONS:?}"))
    }

    fn compile(&self, name: &str, source: &str, capability: i32) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("source text has no NUL");
        let (name, source) = (text(name), text(source));
        let target = text(&format!("--gpu-architecture=sm_{capability}"));
        let options: Vec<_> = OPTIONS.into_iter().chain([&*target]).map(CStr::as_ptr).collect();

        // SAFETY: the types are those of nvrtc.h, strings outlive the calls, and each output buffer
        // has the size that NVRTC asked for.
        let compiled = with_library(|library| unsafe {
            let mut program = null_mut();
            let create = library.get::<Create>("nvrtcCreateProgram")?;
            create(&mut program, source.as_ptr(), name.as_ptr(), 0, null(), null());
            let compile = library.get::<Compile>("nvrtcCompileProgram")?;
            let succeeded = compile(program, options.len() as c_int, options.as_ptr()) == 0;
            let getter = if succeeded { "nvrtcGetCUBIN" } else { "nvrtcGetProgramLog" };
            let mut size = 0;
            library.get::<GetSize>(format!("{getter}Size").as_str())?(program, &mut size);
            let mut output = vec![0; size];
            library.get::<Get>(getter)?(program, output.as_mut_ptr());
            library.get::<Destroy>("nvrtcDestroyProgram")?(&mut program);
            Ok((succeeded, output))
        });
        match compiled? {
            (true, image) => Ok(image),
            (false, log) => Err(Error::system("compiling kernels", String::from_utf8_lossy(&log))),
        }
    }
}
