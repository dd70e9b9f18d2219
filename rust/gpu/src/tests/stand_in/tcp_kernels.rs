//! The TCP link's real kernels, compiled for the CPU. They run on threads of their own, because they
//! wait for real sockets.

use super::memory::View;
use super::world::Command;
use crate::link::tcp::job::{self, HostSums, Job, THREADS};
use libloading::Library;
use parking_lot::Mutex;
use std::sync::LazyLock;
use std::thread::{self, JoinHandle};

/// What stands for the two instructions in `kernels/common.cuh`.
const CONVERSIONS: [(&str, &str); 2] = [
    (
        r#"asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value))"#,
        "bits = std::bit_cast<u16>(_Float16(value))",
    ),
    (
        r#"asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits))"#,
        "value = std::bit_cast<_Float16>(bits)",
    ),
];

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let text = job::kernel(job::EXCHANGE, 1).module.text();
    let text = text.replace(include_str!("../../../kernels/ptx.cuh"), "");
    let text = CONVERSIONS.iter().fold(text, |text, (ptx, portable)| text.replace(ptx, portable));
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("tcp.cpp"), folder.path().join("tcp.so"));
    let whole = [include_str!("threads.h"), &text, include_str!("tcp_entries.h")].concat();
    std::fs::write(&source, whole).unwrap();
    // An index past the end of an array, or a misaligned access, ends the process.
    let flags = "-std=c++20 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -Wl,-z,now \
                 -fsanitize=bounds-strict,alignment -fsanitize-undefined-trap-on-error";
    let mut compiler = std::process::Command::new("g++");
    compiler.args(flags.split_whitespace()).arg(source).arg("-o").arg(&library);
    assert!(compiler.status().unwrap().success());
    // SAFETY: it has no initialisers.
    unsafe { Library::new(library) }.unwrap()
});

/// Runs one of `blocks` to its end.
///
/// # Safety
/// `argument` is what `entry` takes, with addresses of this process.
pub unsafe fn run_block<T>(entry: &str, argument: &T, block: usize, blocks: usize) {
    type Run = unsafe extern "C" fn(*const (), *const (), u32, u32, u32) -> bool;
    // SAFETY: the types are those of `threads.h`.
    let is_even = unsafe {
        let kernel = LIBRARY.get::<*const ()>(format!("run_{entry}").as_str()).unwrap();
        let run = LIBRARY.get::<Run>("run_block").unwrap();
        run(
            *kernel,
            std::ptr::from_ref(argument).cast(),
            block as u32,
            blocks as u32,
            THREADS as u32,
        )
    };
    assert!(is_even, "the threads of {entry} took different barriers");
}

/// The kernel, if `entry` is one of the link's.
///
/// # Safety
/// `argument` points to the struct that it takes.
pub unsafe fn command(entry: &'static str, argument: *const (), blocks: usize) -> Option<Command> {
    // SAFETY: the caller vouches for the type.
    unsafe {
        match entry {
            "exchange" | "exchange_and_sum" => {
                Some(on_threads(entry, *argument.cast(), blocks, locate_job))
            }
            "sum_in_host" => {
                let job: HostSums = *argument.cast();
                Some(on_threads(entry, job, blocks.min(2 * job.sums as usize), locate_sums))
            }
            _ => None,
        }
    }
}

fn on_threads<T: Copy + Send + Sync + 'static>(
    entry: &'static str,
    argument: T,
    blocks: usize,
    locate: fn(&mut T, &mut View),
) -> Command {
    let running = Mutex::new(Vec::new());
    Command::until(move |view| {
        let threads = &mut *running.lock();
        if threads.is_empty() {
            let mut argument = argument;
            locate(&mut argument, view);
            view.memory.kernels_running += 1;
            let run = |block| {
                // SAFETY: the addresses are now real ones.
                thread::spawn(move || unsafe { run_block(entry, &argument, block, blocks) })
            };
            threads.extend((0..blocks).map(run));
        }
        let has_ended = threads.iter().all(JoinHandle::is_finished);
        if has_ended {
            threads.drain(..).for_each(|thread| thread.join().unwrap());
            view.memory.kernels_running -= 1;
        }
        has_ended
    })
}

fn locate_job(job: &mut Job, view: &mut View) {
    for (transfers, count) in job.transfers.iter_mut().zip(job.counts) {
        for transfer in &mut transfers[..count as usize] {
            view.locate(&mut transfer.rings, 1);
            view.locate(&mut transfer.data, transfer.bytes);
        }
    }
    if job.output != 0 {
        let bytes = job.transfers[1][0].bytes;
        view.locate(&mut job.own, bytes);
        view.locate(&mut job.output, bytes / job.term.size() * job.result.size());
    }
}

fn locate_sums(job: &mut HostSums, view: &mut View) {
    let own = &mut job.own[..job.sums as usize];
    let (last, count) = ((own.len() - 1) * job.step, own[own.len() - 1].count);
    view.locate(&mut job.terms, last + job.stride * job.ranks as usize);
    view.locate(&mut job.output, last + count * job.result.size());
    for own in own.iter_mut().filter(|own| own.count > 0) {
        view.locate(&mut own.data, own.count * job.term.size());
    }
}
