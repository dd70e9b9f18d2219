//! What this process tells other ranks of itself.

use crate::clock;
use crate::record::{REGISTRY, SetUp};
use parking_lot::Mutex;
use rsccl_core::watch::{GroupView, Report, Stack};
use rsccl_os::PerProcess;
use std::time::{Duration, Instant};

/// One stall makes dozens of groups ask at once.
const STACK_LASTS: Duration = Duration::from_millis(50);

pub fn stack() -> Stack {
    static LATEST: PerProcess<Mutex<Option<(Stack, Instant)>>> = PerProcess::new();
    let mut latest = LATEST.get().lock();
    latest.take_if(|(_, read)| read.elapsed() > STACK_LASTS);
    latest.get_or_insert_with(|| (Stack::new(rsccl_stacks::threads()), Instant::now())).0.clone()
}

pub fn report() -> Report {
    let records = REGISTRY.get().groups.lock().clone();
    let views = records.iter().map(|record| GroupView {
        id: record.id,
        naming: &record.naming,
        journal: &record.journal,
        failure: record.failure(),
    });
    let mut report = Report::of(&Vec::from_iter(views), clock::now());
    report.setting_up = REGISTRY.get().set_ups.lock().first().map(|it| describe(it));
    report.stack = stack();
    report
}

fn describe(SetUp { naming, began, missing }: &SetUp) -> String {
    let text = format!("group {} for {:.1?}", naming.label(), rsccl_net::clock::since(*began));
    match *missing.lock() {
        Some(rank) => format!("{text}; at least {} has not joined", naming.one(rank)),
        None => text,
    }
}
