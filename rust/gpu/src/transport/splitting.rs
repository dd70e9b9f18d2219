//! Makes a subgroup's communicator from its parent's, which spares NCCL a meeting from scratch.

use super::routing::Transport;
use crate::channel::Origin;
use rsccl_core::{Interrupt, Op, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

impl Transport {
    /// All of this group's ranks call it together, each with its new subgroup if it has one, and a
    /// number that only that subgroup's ranks give. It connects the subgroups on `device`.
    pub fn split(
        &self,
        child: Option<(&Self, i32)>,
        device: i32,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<()> {
        let parent = self.channels.connected(device, timeout, interrupt)?;
        let Some((child, color)) = child else {
            if !parent.has_nccl() {
                return Ok(());
            }
            let (is_done, group) = (Arc::new(AtomicBool::new(false)), self.group.clone());
            let (done, fail) = (is_done.clone(), move |error| drop(group.report(error)));
            let pass = move || {
                let config = &parent.group.config.nccl;
                let split = |comm| parent.member.device.nccl.split(comm, None, config);
                if let Err(error) = parent.with_comm(split) {
                    parent.group.report(error);
                }
                done.store(true, Release);
            };
            rsccl_os::thread::spawn("connect", pass, fail)?;
            let is_done = || is_done.load(Acquire);
            return self.channels.wait_until(&Op::barrier(), timeout, interrupt, is_done);
        };
        let has_nccl = parent.has_nccl();
        let origin = if has_nccl { Origin::Split { parent, color } } else { Origin::Call };
        child.channels.add(device, None, origin)?;
        let connected = child.prepare(device, timeout, interrupt);
        // Only an abort gets the connecting thread out of this group's communicator.
        connected.map_err(|error| if has_nccl { self.group.report(error) } else { error })
    }
}
