//! The ranks share out an integral whose value is pi.
//!
//!     cargo build --example estimate_pi
//!     torchrun --nproc-per-node 4 --no-python target/debug/examples/estimate_pi

use rsccl_engine::{Group, Options, ReduceOp, Result};
use std::time::Duration;

const STRIPS: usize = 100_000;

fn main() -> Result<()> {
    let group = Group::from_env(Duration::from_secs(60), Options::default())?;
    let heights = (group.rank()..STRIPS).step_by(group.size()).map(|strip| {
        let x = (strip as f64 + 0.5) / STRIPS as f64;
        4.0 / (1.0 + x * x)
    });
    let mut area = [heights.sum::<f64>() / STRIPS as f64];
    group.all_reduce(&mut area, ReduceOp::Sum)?;
    if group.rank() == 0 {
        println!("{} ranks make pi {:.9}", group.size(), area[0]);
    }
    Ok(())
}
