//! Timeouts as torch gives them: milliseconds, with zero or less for none.

use std::time::Duration;

pub fn positive_millis(milliseconds: i64) -> Option<Duration> {
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds as u64))
}

/// A group's timeout, which is without limit unless it is positive.
pub fn timeout(milliseconds: i64) -> Duration {
    positive_millis(milliseconds).unwrap_or(Duration::MAX)
}
