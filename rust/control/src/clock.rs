//! Time stamps for the path of every call, where the system's clock would be half of the cost.

use rsccl_core::watch::{Now, Timestamp};
use std::sync::LazyLock;
use std::time::Instant;

struct Origin {
    instant: Instant,
    /// The cycle counter at that instant, if it can be trusted.
    cycles: Option<u64>,
}

static ORIGIN: LazyLock<Origin> = LazyLock::new(|| {
    // The kernel uses the counter only if it is steady and equal on all cores.
    let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    let trusted = std::fs::read_to_string(source).is_ok_and(|name| name.trim() == "tsc");
    Origin { instant: Instant::now(), cycles: cycles().filter(|_| trusted) }
});

#[inline]
pub fn stamp() -> Timestamp {
    let origin = &*ORIGIN;
    match origin.cycles.and_then(|first| Some(cycles()?.saturating_sub(first))) {
        Some(cycles) => cycles,
        None => origin.instant.elapsed().as_nanos() as u64,
    }
}

/// The rate is measured over the whole life of the process, so nothing waits for a calibration.
pub fn now() -> Now {
    let stamp = stamp();
    Now { stamp, seconds_per_tick: ORIGIN.instant.elapsed().as_secs_f64() / stamp.max(1) as f64 }
}

#[inline]
fn cycles() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}
