//! Sets up memory that a group's ranks map from each other.
//!
//! A nested result holds the group's failure outside, and inside a refusal that all ranks share and
//! that leaves the group usable.

use super::routing::Transport;
use super::submission::Submission;
use crate::bootstrap::{Bootstrap, LocalTopology, MemoryKind};
use crate::channel::Channel;
use crate::link::PeerLink;
use crate::memory::Region;
use rsccl_core::{DeviceKind, Error, ErrorKind, Interrupt, Op, Result, Signature, Symptom};
use rsccl_net::clock;
use std::sync::Arc;
use std::time::Duration;

fn local_topology(channel: &Channel) -> Result<&LocalTopology> {
    channel.topology.get().ok_or_else(|| channel.closed())?.local()
}

impl Transport {
    /// The value for [`Op::placement`] of an all-reduce.
    #[inline]
    pub fn placement(&self, op: &Op) -> u64 {
        self.group.regions.placement(op)
    }

    /// Makes the channel's peer link, as part of `op`, unless it has one.
    pub(super) fn connect_peer_link(
        &self,
        channel: &Channel,
        memory: MemoryKind,
        op: &Op,
        call: &Submission,
    ) -> Result<Result<()>> {
        if let Some(link) = &*channel.peer_link.read() {
            return Ok(link.as_ref().map(drop).map_err(Error::clone));
        }
        let link = match local_topology(channel) {
            Ok(local) => {
                self.meet(channel, "arena", op, call.timeout, call.interrupt, |bootstrap| {
                    PeerLink::share(bootstrap, local, memory)
                })?
            }
            Err(apart) => Err(apart),
        };
        *channel.peer_link.write() = Some(link.map(Arc::new));
        Ok(channel.peer_link().map(drop))
    }

    /// Allocates memory on `device` that the kernels use without staging. All ranks call it alike.
    pub fn allocate(
        &self,
        device: i32,
        bytes: usize,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<Arc<Region>> {
        let (group, op) = (&self.group, Op::barrier());
        // In the journal, a rank that does not come is named like one that skips a barrier.
        let receipt = group.journal.begin(&op, timeout);
        let channel = self.channels.connected(device, timeout, interrupt)?;
        let _entered = channel.member.device.enter()?;
        let number = group.regions.next_number();
        let share = |bootstrap: &Bootstrap| Region::share_for_tensors(bootstrap, bytes);
        let region = match local_topology(&channel) {
            Ok(_) => {
                self.meet(&channel, &format!("region{number}"), &op, timeout, interrupt, share)?
            }
            Err(apart) => Err(apart),
        };
        group.journal.end(receipt);
        let region = Arc::new(region?);
        group.regions.add(number, &region);
        Ok(region)
    }

    /// What a tuning table for the group is tied to. All ranks call it if none is connected yet.
    pub fn hardware(&self, device: i32, timeout: Duration, interrupt: Interrupt) -> Result<String> {
        Ok(local_topology(&*self.channels.connected(device, timeout, interrupt)?)?.hardware.clone())
    }

    /// Runs a bootstrap on the caller's thread, as part of `op`.
    #[cold]
    fn meet<T>(
        &self,
        channel: &Channel,
        topic: &str,
        op: &Op,
        timeout: Duration,
        interrupt: Interrupt,
        run: impl FnOnce(&Bootstrap) -> Result<T>,
    ) -> Result<T> {
        let (group, start) = (&self.group, clock::now());
        let keep_waiting = &|| match group.failure.get() {
            Some(failure) => Err(failure.clone()),
            None if clock::since(start) >= timeout => Err(Error::new(ErrorKind::Timeout, "")),
            None if interrupt() => Err(Error::interrupted()),
            None => Ok(()),
        };
        run(&channel.bootstrap(topic, keep_waiting)).map_err(|error| match error.kind {
            ErrorKind::Timeout => group.journal.diagnose(Symptom::stalled(
                DeviceKind::Gpu,
                Signature::of(op),
                timeout,
            )),
            _ => group.report(error),
        })
    }
}
