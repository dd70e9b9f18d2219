//! Finding out, after a barrier, whether all ranks want to take a step that some may not know of.

use crate::group::Group;
use crate::process::interrupted;
use rsccl_core::{Error, Rank, Result, SideChannel};
use std::time::{Duration, Instant};

/// How long a rank waits to be asked. Rank 0 waits twice that for the answers.
const GRACE: Duration = Duration::from_secs(1);
/// Ranks that pass on the verdict may have exited.
const VERDICT_LIMIT: Duration = Duration::from_secs(10);
const INTERRUPT_PERIOD: Duration = Duration::from_millis(20);

impl Group {
    /// Whether every rank calls this right after the barrier that has just ended. Rank 0 decides for
    /// all. The ranks that do not call it do nothing, so `false` takes a second or two.
    pub fn is_unanimous(&self) -> Result<bool> {
        let epoch = self.usable_epoch()?;
        let (member, start) = (&epoch.member, Instant::now());
        let key = format!("unanimous/{}", self.sequence_number());
        let receive = |from: Rank, limit: Duration| {
            while start.elapsed() < limit && member.failure().is_none() {
                if let Some(bytes) = member.receive(from, &key, INTERRUPT_PERIOD) {
                    return Ok(Some(bytes));
                }
                if interrupted() {
                    return Err(epoch.give_up(Error::interrupted()));
                }
            }
            Ok(None)
        };
        if self.rank() != 0 {
            let is_asked = receive(0, GRACE)?.is_some() && member.send(0, &key, &[]).is_ok();
            return Ok(is_asked && receive(0, VERDICT_LIMIT)? == Some(vec![1]));
        }
        let mut is_unanimous = member.broadcast(&key, &[]).is_ok();
        for rank in 1..self.size() {
            is_unanimous = is_unanimous && receive(rank, 2 * GRACE)?.is_some();
        }
        Ok(member.broadcast(&key, &[is_unanimous.into()]).is_ok() && is_unanimous)
    }
}
