//! Finds the real NCCL, even where rsccl's own library has been given its name.

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const NAME: &str = "libnccl.so.2";
/// Only rsccl's library has this symbol.
const MARK: &str = "rsccl_stands_in_for_nccl";

/// The NCCL that the process has loaded, so that torch and rsccl share one copy. Without one, the
/// dynamic linker searches for it. Its threads may outlive any owner, so it is never unloaded.
pub fn library() -> Result<&'static Library, String> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let named = open(Path::new(NAME)).map_err(|error| describe(&error))?;
    let real = match mark(&named) {
        None => named,
        Some(mark) => (folders(mark).filter_map(|folder| open(&folder.join(NAME)).ok()))
            .find(|library| self::mark(library).is_none())
            .ok_or(format!(
                "{NAME} is rsccl's library; add the real one's folder to LD_LIBRARY_PATH"
            ))?,
    };
    Ok(LIBRARY.get_or_init(|| real))
}

/// With the dynamic linker's own words.
pub(crate) fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

fn open(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: NCCL's initialisers only register its kernels.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
}

fn mark(library: &Library) -> Option<*const c_void> {
    // SAFETY: only the symbol's address is used.
    unsafe { library.get::<*const c_void>(MARK) }.ok().map(|symbol| *symbol)
}

/// Where the real one may be, given an address in the library that hides it.
fn folders(inside: *const c_void) -> impl Iterator<Item = PathBuf> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: on success the call fills the struct, with the name of a library that is loaded.
    let file = unsafe {
        (libc::dladdr(inside, found.as_mut_ptr()) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.assume_init().dli_fname).to_bytes()))
    };
    let file = file.and_then(|file| std::fs::canonicalize(file).ok());
    let of_pip = file.map(|file| file.with_file_name("../../nvidia/nccl/lib"));
    let listed =
        Vec::from_iter(env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default()));
    let of_system = [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into()];
    listed.into_iter().chain(of_pip).chain(of_system.map(PathBuf::from))
}
