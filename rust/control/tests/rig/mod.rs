//! Ranks as threads, over real sockets.

use parking_lot::Mutex;
use rsccl_control::{Joining, Member, join};
use rsccl_core::{Buffer, DType, Kind, Op, Parts, Rank, Result, Roster, Store};
use std::collections::HashMap;
use std::thread;
use std::time::Duration;

pub const LONG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Memory(Mutex<HashMap<String, Vec<u8>>>);

impl Store for Memory {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.0.lock().remove(key);
        Ok(())
    }
}

/// Joins as each `(rank, size)` at once. Later ones start first, so they meet any stale keys.
pub fn attempt(
    store: &Memory,
    ranks: &[(Rank, usize)],
    timeout: Duration,
) -> Vec<Result<(Member, Roster)>> {
    rsccl_net::hint_master("127.0.0.1");
    thread::scope(|scope| {
        let start = |&(rank, size): &(Rank, usize)| {
            scope.spawn(move || {
                let (global_ranks, card) = (&Vec::from_iter(0..size), vec![rank as u8]);
                let interrupt = &|| false;
                join(Joining { store, name: "g", rank, global_ranks, card, timeout, interrupt })
            })
        };
        let threads: Vec<_> = ranks.iter().rev().map(start).collect();
        threads.into_iter().rev().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn joined(store: &Memory, size: usize) -> (Vec<Member>, Vec<Roster>) {
    let ranks: Vec<_> = (0..size).map(|rank| (rank, size)).collect();
    attempt(store, &ranks, LONG).into_iter().map(Result::unwrap).unzip()
}

pub fn group(size: usize) -> Vec<Member> {
    joined(&Memory::default(), size).0
}

pub fn all_reduce(count: usize) -> Op {
    let side = Parts::Whole(Buffer { addr: 64, count });
    Op { input: side.clone(), output: side, ..Op::new(Kind::AllReduce, DType::F32) }
}
