//! Makes a subgroup's communicator from its parent's, which spares NCCL a meeting from scratch.

use super::routing::Transport;
use crate::channel::Origin;
use rsccl_core::{Interrupt, Result};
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
            let (nccl, config) = (parent.member.device.nccl, self.group.config.nccl.clone());
            let pass = move |comm| nccl.split(comm, None, &config).map(drop);
            let passed = self.channels.with_comm_in_time(parent, timeout, interrupt, pass)?;
            return passed.map_err(|error| self.group.report(error));
        };
        let has_nccl = parent.has_nccl();
        let origin = if has_nccl { Origin::Split { parent, color } } else { Origin::Call };
        child.channels.add(device, None, origin)?;
        let connected = child.prepare(device, timeout, interrupt);
        // Only an abort gets the connecting thread out of this group's communicator.
        connected.map_err(|error| if has_nccl { self.group.report(error) } else { error })
    }
}
