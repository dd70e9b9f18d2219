//! GPU memory that all ranks allocate together, and map from each other.
//!
//! It comes from the driver's virtual-memory calls, and lives until the last rank has unmapped it. So
//! ranks may let go of it in any order.

use super::mappings::{Addresses, Mappings, Offer, Ranges, passing_failed};
use crate::bootstrap::{Bootstrap, Holding};
use rsccl_core::{Error, Rank, Result};
use rsccl_net::{DescriptorSocket, random};
use std::sync::Arc;

/// GPU memory of which each rank has a part and sees all. It is zeroed at first. Dropping it waits
/// for the device.
pub struct Region {
    rank: Rank,
    pub(super) bytes: usize,
    pub(crate) addresses: Addresses,
    _memory: Arc<dyn Send + Sync>,
}

impl Region {
    /// Memory for a link. A suspended group gives it back, and has it again zeroed, at the same
    /// addresses.
    ///
    /// The outer error is the bootstrap's. The inner one is the same on all ranks.
    pub(crate) fn share(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        Ok(map_all(bootstrap, bytes)?.map(|mappings| {
            let addresses = mappings.ranges.lock().addresses;
            let mappings = Arc::new(mappings);
            bootstrap.holdings.add(&mappings);
            Self { rank: bootstrap.member.rank, bytes, addresses, _memory: mappings }
        }))
    }

    /// The same for the caller's tensors, which keep their memory and their values.
    pub(crate) fn share_for_tensors(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Self>> {
        Ok(map_all(bootstrap, bytes)?.map(|mappings| {
            let (rank, ranges) = (bootstrap.member.rank, mappings.ranges.into_inner());
            Self { rank, bytes, addresses: ranges.addresses, _memory: Arc::new(ranges) }
        }))
    }

    /// This rank's own part.
    pub fn addr(&self) -> usize {
        self.addresses[self.rank]
    }
}

fn map_all(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Mappings>> {
    let mut ranges = Ranges::new(bootstrap.member, bytes);
    let socket = DescriptorSocket::bind().map_err(passing_failed);
    let own = socket.and_then(|socket| Ok((socket, ranges.allocate()?)));
    let offer = own.as_ref().map(|(socket, _)| Offer { bytes, socket: socket.id, token: random() });
    let offers = first_failure(bootstrap.gather("offer", &offer.map_err(Error::clone))?);
    let (offers, (socket, descriptor)) = match offers.and_then(equal_sizes) {
        Ok(offers) => (offers, own?),
        Err(error) => return Ok(Err(error)),
    };
    let mappings = Mappings { ranges: ranges.into(), socket, offers };
    if let Err(error) = first_failure(bootstrap.gather("sent", &mappings.send(descriptor))?) {
        return Ok(Err(error));
    }
    Ok(first_failure(bootstrap.gather("mapped", &mappings.map_peers())?).map(|_| mappings))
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
