//! Waiting for the GPU, which can only be polled if the wait is to end on a failure.

use rsccl_core::{Error, Interrupt, Result};
use rsccl_net::clock;
use std::time::Duration;

const SPIN: Duration = Duration::from_micros(500);
const LONGEST_NAP: Duration = Duration::from_millis(1);
const INTERRUPT_PERIOD: Duration = Duration::from_millis(20);

/// Polls `is_done` for at most `limit`, and says whether it came true.
pub fn poll_until(
    limit: Duration,
    interrupt: Interrupt,
    mut is_done: impl FnMut() -> bool,
) -> Result<bool> {
    if is_done() {
        return Ok(true);
    }
    let start = clock::now();
    let mut next_check = INTERRUPT_PERIOD;
    while !is_done() {
        let waited = clock::since(start);
        if waited >= limit {
            return Ok(false);
        }
        if waited >= next_check {
            if interrupt() {
                return Err(Error::interrupted());
            }
            next_check = waited + INTERRUPT_PERIOD;
        }
        if waited < SPIN {
            std::thread::yield_now();
        } else {
            std::thread::sleep((waited / 16).min(LONGEST_NAP));
        }
    }
    Ok(true)
}

/// The same, for waits that nobody interrupts.
pub fn poll_for(limit: Duration, is_done: impl FnMut() -> bool) -> bool {
    poll_until(limit, &|| false, is_done) == Ok(true)
}
