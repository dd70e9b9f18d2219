//! What the control plane costs: for each call, and for each group.
//!
//! `cargo run --release -p rsccl-control --example control_cost`

#[path = "../tests/rig/mod.rs"]
mod rig;

use rig::{LONG, Memory, all_reduce, group, joined};
use rsccl_core::Lane;
use std::hint::black_box;
use std::time::{Duration, Instant};

fn median(mut measure: impl FnMut() -> Duration) -> Duration {
    let mut times: Vec<_> = (0..51).map(|_| measure()).collect();
    times.sort();
    times[times.len() / 2]
}

fn main() {
    const CALLS: u32 = 2000;
    let (members, op) = (group(2), all_reduce(256));
    for lane in [Lane::Cpu, Lane::Gpu] {
        let time = median(|| {
            std::thread::sleep(Duration::from_millis(10));
            let began = Instant::now();
            for member in &members {
                (0..CALLS).for_each(|_| member.end(member.begin(lane, black_box(&op), LONG)));
            }
            began.elapsed() / (2 * CALLS)
        });
        println!("begin and end on {lane:?}, 400,000 calls a second: {time:?}");
    }
    drop(members);
    for size in [1, 2, 8] {
        let time = median(|| {
            let began = Instant::now();
            joined(&Memory::default(), size);
            began.elapsed()
        });
        println!("join and leave, {size} ranks as threads: {time:?}");
    }
}
