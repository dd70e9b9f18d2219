//! Writes this process's record of recent operations, in the format that `rsccl trace` reads.

use crate::clock;
use crate::record::{REGISTRY, Record};
use parking_lot::Mutex;
use rsccl_core::watch::{Entry, NumberedCall, Timestamp};
use rsccl_core::{Error, Rank, Result};
use rsccl_os::{PerProcess, descriptor, path, thread};
use serde::Serialize;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

const FORMAT_VERSION: u32 = 1;

pub static WRITER: PerProcess<Mutex<Writer>> = PerProcess::new();

#[derive(Serialize)]
struct Trace<'a> {
    format: &'static str,
    version: u32,
    rsccl: &'static str,
    host: &'a str,
    pid: u32,
    written_us: u64,
    groups: Vec<Group<'a>>,
}

#[derive(Serialize)]
struct Group<'a> {
    id: String,
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<&'a String>,
    rank: Rank,
    global_ranks: &'a [Rank],
    failure: Option<&'a Error>,
    failed_us: Option<u64>,
    collectives: Counts,
    operations: Vec<Operation>,
}

#[derive(Serialize)]
struct Counts {
    cpu: u64,
    gpu: u64,
}

#[derive(Serialize)]
struct Operation {
    device: &'static str,
    number: u64,
    kind: &'static str,
    call: String,
    bytes: u64,
    peer: Option<u32>,
    tag: i32,
    began_us: u64,
    ended_us: Option<u64>,
}

static SUFFIX: std::sync::OnceLock<&str> = std::sync::OnceLock::new();

/// Sets this engine's files apart from those of another in the same process.
pub fn set_trace_suffix(suffix: &'static str) {
    SUFFIX.get_or_init(|| suffix);
}

/// Where traces go unless told otherwise: `RSCCL_TRACE_DIR`, else a directory of this user's among
/// the temporary files.
pub fn trace_directory() -> PathBuf {
    path::from_env("RSCCL_TRACE_DIR").unwrap_or_else(private_directory)
}

/// Writes the record of all of this process's groups, and returns the file's path.
pub fn dump_trace(directory: Option<&Path>) -> Result<PathBuf> {
    let registry = REGISTRY.get();
    let mut records = registry.groups.lock().clone();
    for (failed, _) in registry.failures.lock().iter() {
        if !records.iter().any(|record| Arc::ptr_eq(record, failed)) {
            records.insert(0, failed.clone());
        }
    }
    let (now, written) = (clock::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let micros = |time: Duration| time.as_micros() as u64;
    let wall_time = |stamp| micros(written.saturating_sub(now.since(stamp)));
    let (host, pid) = (rsccl_net::host_name(), std::process::id());
    let trace = Trace {
        format: "rsccl-trace",
        version: FORMAT_VERSION,
        rsccl: rsccl_net::VERSION,
        host: &host,
        pid,
        written_us: micros(written),
        groups: records.iter().map(|record| group(record, wall_time)).collect(),
    };
    let directory = directory.and_then(path::from_user).unwrap_or_else(trace_directory);
    let suffix = SUFFIX.get().unwrap_or(&"");
    let path = directory.join(format!("rsccl-{}-{pid}{suffix}.json", host.replace('/', "_")));
    write(&trace, &directory, &path)
        .map_err(|cause| Error::system(format_args!("writing {}", path.display()), cause))?;
    Ok(path)
}

fn group(record: &Record, wall_time: impl Fn(Timestamp) -> u64) -> Group<'_> {
    let journal = record.journal.lock();
    let mut entries: Vec<_> = journal.entries().collect();
    let [cpu, gpu] = journal.collectives();
    drop(journal);
    entries.sort_by_key(|(entry, _)| entry.began);
    let operation = |(Entry { call, began, .. }, ended): (Entry, Option<Timestamp>)| {
        let NumberedCall { device, number, signature } = call;
        Operation {
            device: device.into(),
            number,
            kind: signature.kind.name(),
            call: signature.to_string(),
            bytes: signature.count * signature.dtype.size() as u64,
            peer: signature.peer,
            tag: signature.tag,
            began_us: wall_time(began),
            ended_us: ended.map(&wall_time),
        }
    };
    Group {
        id: format!("{:032x}", record.id),
        name: &record.naming.group,
        description: record.naming.description.get(),
        rank: record.naming.rank,
        global_ranks: &record.naming.global_ranks,
        failure: record.failure(),
        failed_us: record.failed_at.get().copied().map(&wall_time),
        collectives: Counts { cpu, gpu },
        operations: entries.into_iter().map(operation).collect(),
    }
}

/// Readers see the old file or the new one, never a part.
fn write(trace: &Trace, directory: &Path, path: &Path) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    if directory == private_directory() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        if fs::symlink_metadata(directory)?.uid() != user() {
            return Err(io::Error::other("the directory is another user's; set RSCCL_TRACE_DIR"));
        }
    }
    fs::create_dir_all(directory)?;
    let partial = path.with_extension(format!("part{}", WRITES.fetch_add(1, Ordering::Relaxed)));
    let written =
        descriptor::open(|| File::create(&partial)).map(BufWriter::new).and_then(|mut file| {
            serde_json::to_writer(&mut file, trace)?;
            file.flush()?;
            fs::rename(&partial, path)
        });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

fn private_directory() -> PathBuf {
    path::from_env("TMPDIR")
        .unwrap_or_else(|| "/tmp".into())
        .join(format!("rsccl-traces-{}", user()))
}

fn user() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() }
}

/// Writes after failures and stalls, on a thread of its own: a slow file system must not hold up
/// the protocol, and one death may fail hundreds of groups.
#[derive(Default)]
pub struct Writer {
    thread: Option<JoinHandle<()>>,
    is_running: bool,
    is_wanted: bool,
}

impl Writer {
    pub fn request(&mut self) {
        self.is_wanted = true;
        if !self.is_running {
            let on_panic = |_| WRITER.get().lock().is_running = false;
            self.thread = thread::spawn("trace", write_while_wanted, on_panic).ok();
            self.is_running = self.thread.is_some();
        }
    }
}

/// Waits until the trace of every failure so far is on disk.
pub fn finish_writing() {
    let thread = WRITER.get().lock().thread.take();
    if let Some(thread) = thread {
        let _ = thread.join();
    }
}

fn write_while_wanted() {
    let mut written = None;
    loop {
        let mut writer = WRITER.get().lock();
        writer.is_running = std::mem::take(&mut writer.is_wanted);
        if !writer.is_running {
            break;
        }
        drop(writer);
        written = Some(dump_trace(None));
    }
    match written {
        Some(Ok(path)) => tracing::warn!(
            "recent operations are recorded in {}; `rsccl trace` compares the ranks' records",
            path.display()
        ),
        Some(Err(error)) => tracing::warn!("recent operations could not be recorded: {error}"),
        None => {}
    }
}
