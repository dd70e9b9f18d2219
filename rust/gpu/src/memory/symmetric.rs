//! GPU memory that all ranks allocate together, and map from each other.
//!
//! It comes from the driver's virtual-memory calls, and lives until the last rank has unmapped it. So
//! ranks may let go of it in any order.

use crate::bootstrap::{Bootstrap, Member};
use crate::device::Device;
use rsccl_core::{Error, MOST_PEERS, Rank, Result};
use rsccl_net::{DescriptorSocket, random};
use serde::{Deserialize, Serialize};
use std::os::fd::AsFd;

/// Each rank's address of the same thing, as this rank sees it.
pub type Addresses = [usize; MOST_PEERS];

/// GPU memory of which each rank has a part and sees all. It is zeroed at first. Dropping it waits
/// for the device.
pub struct Region {
    device: &'static Device,
    rank: Rank,
    pub(super) bytes: usize,
    pub(crate) addresses: Addresses,
}

#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    bytes: usize,
    socket: u64,
    /// Sent with the rank's descriptor, since any process can write to a socket.
    token: [u8; 32],
}

impl Region {
    /// The outer error is the bootstrap's. The inner one is the same on all ranks.
    pub(crate) fn share(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        let Member { device, rank, size, .. } = bootstrap.member;
        let mut region = Self { device, rank, bytes, addresses: [0; MOST_PEERS] };
        let failed = |error| Error::system("passing a descriptor", error);

        let own = DescriptorSocket::bind().map_err(failed).and_then(|socket| {
            let (addr, descriptor) = device.cuda.allocate(bytes)?;
            region.addresses[rank] = addr;
            Ok((socket, descriptor))
        });
        let offer =
            own.as_ref().map(|(socket, _)| Offer { bytes, socket: socket.id, token: random() });
        let offers = first_failure(bootstrap.gather("offer", &offer.map_err(Error::clone))?);
        let (offers, (socket, descriptor)) = match offers.and_then(equal_sizes) {
            Ok(offers) => (offers, own?),
            Err(error) => return Ok(Err(error)),
        };

        let peers = (0..size).filter(|peer| *peer != rank);
        let send =
            |peer: Rank| socket.send(offers[peer].socket, &offers[rank].token, descriptor.as_fd());
        let sent = peers.clone().try_for_each(send).map_err(failed);
        if let Err(error) = first_failure(bootstrap.gather("sent", &sent)?) {
            return Ok(Err(error));
        }

        let mut map_all = || {
            while peers.clone().any(|peer| region.addresses[peer] == 0) {
                let lost = || failed(std::io::ErrorKind::UnexpectedEof.into());
                let (token, descriptor) = socket.receive().map_err(failed)?.ok_or_else(lost)?;
                if let Some(peer) = peers.clone().find(|peer| offers[*peer].token == token) {
                    region.addresses[peer] =
                        device.cuda.import(descriptor.map_err(failed)?.as_fd(), bytes)?;
                }
            }
            Ok(())
        };
        let mapped: Result<()> = map_all();
        Ok(first_failure(bootstrap.gather("mapped", &mapped)?).map(|_| region))
    }

    /// This rank's own part.
    pub fn addr(&self) -> usize {
        self.addresses[self.rank]
    }
}

fn equal_sizes(offers: Vec<Offer>) -> Result<Vec<Offer>> {
    let first = offers[0].bytes;
    match offers.iter().position(|offer| offer.bytes != first) {
        None => Ok(offers),
        Some(other) => Err(Error::invalid(format_args!(
            "rank 0 allocates {first} bytes, but rank {other} allocates {}",
            offers[other].bytes
        ))),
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
        let mapped: Vec<_> = self.addresses.into_iter().filter(|addr| *addr != 0).collect();
        let _ = self.device.cuda.unmap(&mapped, self.bytes);
    }
}
