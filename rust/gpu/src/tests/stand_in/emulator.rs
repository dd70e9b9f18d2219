//! Runs the peer link's real kernels, compiled for the host. `emulator.h` is the other half.

use super::memory::View;
use super::world::Command;
use crate::link::queues::ENTRIES;
use crate::sys::Grid;
use libloading::Library;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

type Access = unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize, bool);
type Start = unsafe extern "C" fn(*const u8, u32, u32) -> usize;
type Advance = unsafe extern "C" fn(usize, Access, *mut c_void) -> i32;

pub fn entries() -> [&'static str; ENTRIES.len()] {
    ENTRIES.map(|entry| entry.to_str().unwrap())
}

/// Compiles each source once for all tests.
pub fn compile(source: &str) -> &'static Library {
    static LIBRARIES: Mutex<BTreeMap<String, &OnceLock<Library>>> = Mutex::new(BTreeMap::new());
    let library =
        *LIBRARIES.lock().entry(source.into()).or_insert_with(|| Box::leak(Box::default()));
    library.get_or_init(|| {
        let folder = tempfile::tempdir().unwrap();
        let (text, built) = (folder.path().join("kernels.cpp"), folder.path().join("kernels.so"));
        let source = source.replace(include_str!("../../../kernels/ptx.cuh"), "");
        let entries = entries().map(|entry| format!("ENTRY({entry})\n")).concat();
        std::fs::write(&text, [include_str!("emulator.h"), &source, &entries].concat()).unwrap();
        let mut compiler = std::process::Command::new("c++");
        compiler.args(["-std=c++20", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o"]);
        assert!(compiler.arg(&built).arg(&text).status().unwrap().success());
        // SAFETY: the library has no initialisers but those of its own variables.
        unsafe { Library::new(built) }.unwrap()
    })
}

unsafe extern "C" fn access(
    view: *mut c_void,
    addr: usize,
    data: *mut u8,
    bytes: usize,
    writes: bool,
) {
    // SAFETY: `launch` passes its view, and the emulator a word on a thread's stack.
    let (view, data) =
        unsafe { (&mut *view.cast::<View>(), std::slice::from_raw_parts_mut(data, bytes)) };
    if writes { view.write(addr, data) } else { data.copy_from_slice(&view.read(addr, bytes)) }
}

/// # Safety
/// `argument` points to the struct that the kernel takes.
pub unsafe fn launch(
    library: &'static Library,
    entry: &str,
    grid: Grid,
    argument: *const (),
) -> Command {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    // SAFETY: the types are those of `emulator.h`, and the caller vouches for the argument.
    let (start, advance, argument) = unsafe {
        let bytes = **library.get::<*const usize>(format!("{entry}_bytes").as_str()).unwrap();
        let mut copy = Arc::<[u8]>::new_uninit_slice(bytes);
        Arc::get_mut(&mut copy).unwrap().as_mut_ptr().copy_from(argument.cast(), bytes);
        let start = *library.get::<Start>(format!("{entry}_start").as_str()).unwrap();
        (start, *library.get::<Advance>("advance").unwrap(), copy)
    };
    // Where warps share out their work, three are enough to show what goes wrong between them.
    let has_shares = matches!(entry, "transfer_packets" | "transfer_slots");
    let threads = if has_shares { grid.threads } else { grid.threads.min(96) };
    // A graph runs the same command again.
    let running = Mutex::new(None);
    Command::until(move |view| {
        let (_alone, mut running) = (ONE_AT_A_TIME.lock(), running.lock());
        // SAFETY: as above. A grid is not used again once it has ended.
        let outcome = unsafe {
            let begin = || start(argument.as_ptr().cast(), grid.blocks as u32, threads as u32);
            advance(*running.get_or_insert_with(begin), access, std::ptr::from_mut(view).cast())
        };
        view.has_progressed = outcome > 0;
        running.take_if(|_| outcome == 2).is_some()
    })
}
