//! GPU memory that all ranks allocate together, and map from each other over CUDA IPC.

use crate::bootstrap::Bootstrap;
use crate::device::Device;
use rsccl_core::{Error, MOST_PEERS, Rank, Result};

/// Each rank's address of the same thing, as this rank sees it.
pub type Addresses = [usize; MOST_PEERS];

/// GPU memory of which each rank has a part and sees all. It is zeroed at first. Dropping
/// it waits for the device.
pub struct Region {
    device: &'static Device,
    rank: Rank,
    pub(super) bytes: usize,
    pub(crate) addresses: Addresses,
}

impl Region {
    /// The outer error is the bootstrap's. The inner one is the same on all ranks.
    pub(crate) fn share(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        let (device, rank) = (bootstrap.member.device, bootstrap.member.rank);
        let mut region = Self { device, rank, bytes, addresses: [0; MOST_PEERS] };
        let offer = device.cuda.allocate(bytes.max(1)).and_then(|addr| {
            region.addresses[rank] = addr;
            Ok((bytes, device.cuda.export(addr)?))
        });
        let offers = match first_failure(bootstrap.gather("handle", &offer)?) {
            Ok(offers) => offers,
            Err(error) => return Ok(Err(error)),
        };
        if let Some(other) = offers.iter().position(|offer| offer.0 != offers[0].0) {
            let (first, differing) = (offers[0].0, offers[other].0);
            return Ok(Err(Error::invalid(format_args!(
                "rank 0 allocates {first} bytes, but rank {other} allocates {differing}"
            ))));
        }
        let mut peers = offers.iter().enumerate().filter(|(peer, _)| *peer != rank);
        let mapped: Result<()> = peers.try_for_each(|(peer, (_, handle))| {
            region.addresses[peer] = device.cuda.import(handle)?;
            Ok(())
        });
        Ok(first_failure(bootstrap.gather("mapped", &mapped)?).map(|_| region))
    }

    /// This rank's own part.
    pub fn addr(&self) -> usize {
        self.addresses[self.rank]
    }
}

fn first_failure<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    let explain = |rank, error| {
        Error::unsupported(format_args!(
            "rank {rank} cannot share GPU memory with its peers: {error}"
        ))
    };
    outcomes.into_iter().enumerate().map(|(rank, o)| o.map_err(|e| explain(rank, e))).collect()
}

impl Drop for Region {
    fn drop(&mut self) {
        // These fail only once the driver is shutting down or the device is lost.
        let Ok(_entered) = self.device.enter() else { return };
        let cuda = self.device.cuda;
        for (rank, &addr) in self.addresses.iter().enumerate().filter(|(_, addr)| **addr != 0) {
            let _ = if rank == self.rank { cuda.free(addr) } else { cuda.unmap(addr) };
        }
    }
}
