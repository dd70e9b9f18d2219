//! What the control plane costs: for each call, and for each group.
//!
//! `cargo run --release -p rsccl-control --example control_cost`

#[path = "../tests/fixture/mod.rs"]
mod fixture;

use fixture::{LONG, Memory, all_reduce, group, joined};
use rsccl_core::DeviceKind;
use std::hint::black_box;
use std::time::{Duration, Instant};

fn median(mut measure: impl FnMut() -> Duration) -> Duration {
    let mut times: Vec<_> = (0..51).map(|_| measure()).collect();
    times.sort();
    times[times.len() / 2]
}

/// Two ranks call at a steady rate. After two seconds, one call differs.
fn detection() -> Duration {
    const PER_MILLISECOND: u64 = 200;
    let (members, began) = (group(2), Instant::now());
    let mut bad_call = began;
    for millisecond in 0.. {
        std::thread::sleep(Duration::from_millis(millisecond).saturating_sub(began.elapsed()));
        if members.iter().all(|member| member.failure().is_some()) {
            break;
        }
        for (rank, member) in members.iter().enumerate() {
            for call in 0..PER_MILLISECOND {
                let is_bad = (rank, millisecond, call) == (1, 2000, 0);
                bad_call = if is_bad { Instant::now() } else { bad_call };
                member.end(member.begin(
                    DeviceKind::Gpu,
                    &all_reduce(4 + usize::from(is_bad)),
                    LONG,
                ));
            }
        }
    }
    bad_call.elapsed()
}

fn main() {
    const CALLS: u32 = 2000;
    let (members, op) = (group(2), all_reduce(256));
    for device in [DeviceKind::Cpu, DeviceKind::Gpu] {
        let time = median(|| {
            std::thread::sleep(Duration::from_millis(10));
            let began = Instant::now();
            for member in &members {
                (0..CALLS).for_each(|_| member.end(member.begin(device, black_box(&op), LONG)));
            }
            began.elapsed() / (2 * CALLS)
        });
        println!("begin and end on {device:?}: {time:?}");
    }
    drop(members);
    println!("from a bad GPU call to the failure, amid 200,000 calls a second: {:?}", detection());
    for size in [1, 2, 8] {
        let time = median(|| {
            let began = Instant::now();
            joined(&Memory::default(), size);
            began.elapsed()
        });
        println!("join and leave, {size} ranks as threads: {time:?}");
    }
}
