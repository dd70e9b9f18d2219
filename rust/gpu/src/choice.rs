//! Chooses between a channel's link and rsccl's own kernels, and sets up what those need.
//!
//! A nested result holds the group's failure outside, and inside a refusal that all ranks share and
//! that leaves the group usable.

use crate::channel::Channel;
use crate::exchange::Exchange;
use crate::peer::{Arena, Neighbours, Region};
use crate::transport::{Call, Transport};
use rsccl_core::{
    Algorithm, DeviceKind, Error, ErrorKind, Interrupt, Op, Result, Signature, Symptom,
};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn neighbours(channel: &Channel) -> Result<&Neighbours> {
    let apart = || Error::unsupported("peer memory needs at most 8 ranks, all on one host");
    channel.neighbours.get().ok_or_else(apart)
}

impl Transport {
    /// The value for [`Op::placement`] of an all-reduce.
    #[inline]
    pub fn placement(&self, op: &Op) -> u64 {
        self.group.regions.placement(op)
    }

    /// The operations with "auto" decided, where that changes any.
    #[inline]
    pub(crate) fn choose(
        &self,
        channel: &Channel,
        ops: &[Op],
        call: &Call,
    ) -> Result<Result<Option<Vec<Op>>>> {
        let (seat, known) = (channel.seat, channel.neighbours.get());
        let mut chosen = None;
        for (index, op) in ops.iter().enumerate() {
            match op.algorithm {
                Algorithm::Auto => {
                    let kernel =
                        known.and_then(|known| known.choose(op, seat.size, seat.in_rank_order));
                    if let Some(kernel) = kernel
                        && self.prepare_arena(channel, op, call)?.is_ok()
                    {
                        chosen.get_or_insert_with(|| ops.to_vec())[index].algorithm = kernel;
                    }
                }
                Algorithm::Nccl if known.is_some_and(|known| known.need_mailboxes) => {
                    return Ok(Err(op
                        .algorithm
                        .refusal(op, "NCCL refuses ranks that share a GPU")));
                }
                asked if asked.uses_peer_memory() => {
                    if let Err(reason) = self.prepare_arena(channel, op, call)? {
                        return Ok(Err(asked.refusal(op, reason)));
                    }
                }
                _ => {}
            }
        }
        Ok(Ok(chosen))
    }

    fn prepare_arena(&self, channel: &Channel, op: &Op, call: &Call) -> Result<Result<()>> {
        if channel.arena.read().is_none() {
            let arena = match neighbours(channel) {
                Ok(known) => {
                    self.meet(channel, "arena", op, call.timeout, call.interrupt, |exchange| {
                        Arena::share(exchange, known.waiting_blocks)
                    })?
                }
                Err(apart) => Err(apart),
            };
            *channel.arena.write() = Some(arena.map(Arc::new));
        }
        Ok(channel.arena().map(drop))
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
        let channel = self.connected(device, timeout, interrupt)?;
        let _entered = channel.seat.device.enter()?;
        let number = group.regions.next_number();
        let share = |exchange: &Exchange| Region::share(exchange, bytes);
        let region = match neighbours(&channel) {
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
        Ok(neighbours(&*self.connected(device, timeout, interrupt)?)?.hardware.clone())
    }

    /// Runs an exchange on the caller's thread, as part of `op`.
    #[cold]
    fn meet<T>(
        &self,
        channel: &Channel,
        topic: &str,
        op: &Op,
        timeout: Duration,
        interrupt: Interrupt,
        run: impl FnOnce(&Exchange) -> Result<T>,
    ) -> Result<T> {
        let (group, start) = (&self.group, Instant::now());
        let keep_waiting = &|| match group.failure.get() {
            Some(failure) => Err(failure.clone()),
            None if start.elapsed() >= timeout => Err(Error::new(ErrorKind::Timeout, "")),
            None if interrupt() => Err(Error::interrupted()),
            None => Ok(()),
        };
        let key = format!("{}/{topic}", channel.key);
        let exchange = Exchange { seat: channel.seat, store: &*group.store, key, keep_waiting };
        run(&exchange).map_err(|error| match error.kind {
            ErrorKind::Timeout => group.journal.diagnose(Symptom::stalled(
                DeviceKind::Gpu,
                Signature::of(op),
                timeout,
            )),
            _ => group.report(error),
        })
    }
}
