//! The one way in which a group fails.

use crate::record::{REGISTRY, Record};
use crate::{clock, trace};
use rsccl_core::{Error, ErrorKind};
use std::sync::Arc;

/// How many failed groups stay in the trace after they are destroyed.
const KEPT_FAILURES: usize = 4;

/// The first failure stands. The caller holds no lock.
pub fn fail(record: &Arc<Record>, error: Error) {
    {
        // Held until the trace is on its way, so that a waiter who wakes cannot exit without it.
        let mut writer = trace::WRITER.get().lock();
        if record.failure().is_some() {
            return;
        }
        let failed_at = *record.failed_at.get_or_init(clock::stamp);
        if error.kind != ErrorKind::Aborted {
            let mut failures = REGISTRY.get().failures.lock();
            failures.insert(0, (record.clone(), failed_at));
            failures.truncate(KEPT_FAILURES);
            writer.request();
        }
        record.end.finish(Err(error));
    }
    record.announce();
}
