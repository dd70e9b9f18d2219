//! One rank that times operations on host memory, as `benchmarks/cpu/compare.py` directs.

use rsccl_engine::{
    Buffer, Call, DType, Error, Group, Kind, Membership, Operation, Options, Parts, Place, Result,
    Store,
};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

/// A store with a file for each key.
struct Folder(PathBuf);

impl Folder {
    fn path(&self, key: &str) -> PathBuf {
        self.0.join(key.replace('/', "-"))
    }
}

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let draft = self.0.join(format!("draft-{}", std::process::id()));
        let written = fs::write(&draft, value).and_then(|()| fs::rename(&draft, self.path(key)));
        written.map_err(|cause| Error::system("writing to the store", cause))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(fs::read(self.path(key)).ok())
    }

    fn remove(&self, key: &str) -> Result<()> {
        fs::remove_file(self.path(key)).map_err(|cause| Error::system("removing a key", cause))
    }
}

/// Aligned like a torch tensor.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached by address")] [u8; 64]);

/// The calls that make up one run of the operation `name`.
fn calls(name: &str, dtype: DType, whole: Buffer, other: Buffer, group: &Group) -> Vec<Operation> {
    let (rank, size) = (group.membership().rank, group.size());
    let op = |kind, input, output| Operation {
        input: Parts::Whole(input),
        output: Parts::Whole(output),
        ..Operation::new(kind, dtype)
    };
    let (part, none) = (other.slice(0, other.count / size, dtype), Buffer::default());
    match name {
        "all_reduce" => vec![op(Kind::AllReduce, whole, whole)],
        "all_gather" => vec![op(Kind::AllGather, part, whole)],
        "reduce_scatter" => vec![op(Kind::ReduceScatter, whole, part)],
        "broadcast" => vec![Operation { peer: Some(0), ..op(Kind::Broadcast, whole, whole) }],
        "all_to_all" => vec![op(Kind::AllToAll, whole, other)],
        "send_recv" if rank ^ 1 == size => vec![],
        "send_recv" => {
            let mut trip = [op(Kind::Send, whole, none), op(Kind::Recv, none, other)];
            trip.rotate_left(rank % 2);
            trip.map(|op| Operation { peer: Some(rank ^ 1), ..op }).into()
        }
        _ => panic!("no operation is named {name}"),
    }
}

fn time(group: &Group, ops: &mut [Operation], runs: usize, is_async: bool) -> Result<Duration> {
    let scratch = &|_| Err(Error::unsupported("these calls need no scratch space"));
    let call = Call { place: Place::Host, is_async, wants_work: false, timeout: None, scratch };
    let start = Instant::now();
    for _ in 0..runs {
        for op in ops.chunks_mut(1) {
            // SAFETY: the buffers outlive this function, which waits for each call.
            if let Some(work) = unsafe { group.enqueue(op, &call) }? {
                work.wait(None)?;
            }
        }
    }
    Ok(start.elapsed())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = PathBuf::from(env::args().nth(1).ok_or("compare.py starts this program")?);
    let (rank, size) = (env::var("RANK")?.parse()?, env::var("WORLD_SIZE")?.parse()?);
    let store = Arc::new(Folder(address.with_file_name("")));
    let membership = Membership { name: "timer".into(), rank, global_ranks: (0..size).collect() };
    let group = Group::join(store, membership, Duration::from_secs(120), Options::default())?;

    let connection = UnixStream::connect(address)?;
    let mut memory: [Vec<CacheLine>; 2] = Default::default();
    for command in BufReader::new(&connection).lines() {
        let command = command?;
        let [_, name, dtype, mode, bytes, runs] = command.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("not a command: {command}").into());
        };
        let dtype = dtype.parse::<DType>()?;
        let (bytes, runs): (usize, usize) = (bytes.parse()?, runs.parse()?);
        let [whole, other] = memory.each_mut().map(|lines| {
            lines.resize(bytes.div_ceil(size_of::<CacheLine>()), CacheLine([0; 64]));
            Buffer { addr: lines.as_mut_ptr() as usize, count: bytes / dtype.size() / size * size }
        });
        let (mut ops, is_async) = (calls(name, dtype, whole, other, &group), mode == "async");
        time(&group, &mut ops, runs / 8 + 1, is_async)?;
        time(&group, &mut [Operation::barrier()], 1, false)?;
        writeln!(&connection, "{}", time(&group, &mut ops, runs, is_async)?.as_secs_f64())?;
    }
    Ok(())
}
