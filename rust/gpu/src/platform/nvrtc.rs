//! Compiles the kernels with the NVRTC that torch's wheels bring. It needs no GPU.
//!
//! cudarc looks for only one major version of the library, and torch comes with either.

use super::missing;
use libloading::Library;
use rsccl_core::{Error, Result};
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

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

/// Machine code for a compute capability, such as 90.
pub fn compile(name: &str, source: &str, capability: i32) -> Result<Vec<u8>> {
    let text = |text: &str| CString::new(text).expect("source text has no NUL");
    let (name, source) = (text(name), text(source));
    let target = text(&format!("--gpu-architecture=sm_{capability}"));
    // Fusing would make the bits depend on how the compiler saw each loop.
    let options = [
        target.as_ptr(),
        c"--fmad=false".as_ptr(),
        c"--device-int128".as_ptr(),
        c"--device-as-default-execution-space".as_ptr(),
    ];

    // SAFETY: the types are those of nvrtc.h, strings outlive the calls, and each output buffer has
    // the size that NVRTC asked for.
    let compiled = (|| unsafe {
        let library = Library::new("libnvrtc.so.13").or_else(|_| Library::new("libnvrtc.so.12"))?;
        let mut program = null_mut();
        let name = name.as_ptr();
        library.get::<Create>("nvrtcCreateProgram")?(
            &mut program,
            source.as_ptr(),
            name,
            0,
            null(),
            null(),
        );
        let compile = library.get::<Compile>("nvrtcCompileProgram")?;
        let succeeded = compile(program, options.len() as c_int, options.as_ptr()) == 0;
        let getter = if succeeded { "nvrtcGetCUBIN" } else { "nvrtcGetProgramLog" };
        let mut size = 0;
        library.get::<GetSize>(format!("{getter}Size").as_str())?(program, &mut size);
        let mut output = vec![0; size];
        library.get::<Get>(getter)?(program, output.as_mut_ptr());
        library.get::<Destroy>("nvrtcDestroyProgram")?(&mut program);
        Ok::<_, libloading::Error>((succeeded, output))
    })();
    match compiled.map_err(|error| missing("NVRTC for this call", error))? {
        (true, image) => Ok(image),
        (false, log) => Err(Error::system("compiling kernels", String::from_utf8_lossy(&log))),
    }
}
