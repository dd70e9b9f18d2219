//! How the ranks of a region hand each other the descriptors of its parts.

use crate::bootstrap::Bootstrap;
use rsccl_core::{Error, Rank, Result};
use rsccl_net::{DescriptorSocket, random};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, OwnedFd};

#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    bytes: usize,
    socket: u64,
    /// Sent with the rank's descriptor, since any process can write to a socket.
    token: [u8; 32],
}

pub struct Courier {
    rank: Rank,
    socket: DescriptorSocket,
    offers: Vec<Offer>,
}

impl Courier {
    /// Returns once each rank's part of `bytes` waits to be received by all the others. The outer
    /// error is the bootstrap's. The inner one is the same on all ranks.
    pub fn start(
        bootstrap: &Bootstrap,
        bytes: usize,
        own: Result<OwnedFd>,
    ) -> Result<Result<Self>> {
        let own = own.and_then(|own| Ok((DescriptorSocket::bind().map_err(passing_failed)?, own)));
        let offer =
            own.as_ref().map(|(socket, _)| Offer { bytes, socket: socket.id, token: random() });
        let offers = first_failure(bootstrap.gather("offer", &offer.map_err(Error::clone))?);
        let (offers, (socket, descriptor)) = match offers.and_then(equal_sizes) {
            Ok(offers) => (offers, own?),
            Err(error) => return Ok(Err(error)),
        };
        let courier = Self { rank: bootstrap.member.rank, socket, offers };
        Ok(first_failure(bootstrap.gather("sent", &courier.send(descriptor))?).map(|_| courier))
    }

    pub fn send(&self, descriptor: OwnedFd) -> Result<()> {
        let token = &self.offers[self.rank].token;
        let peers = self.offers.iter().filter(|offer| offer.token != *token);
        let mut sent = peers.map(|peer| self.socket.send(peer.socket, token, descriptor.as_fd()));
        sent.try_for_each(|outcome| outcome.map_err(passing_failed))
    }

    /// Drops the descriptors that wait to be received.
    pub fn discard(&self) -> Result<()> {
        while self.socket.receive().map_err(passing_failed)?.is_some() {}
        Ok(())
    }

    /// Gives `map` each peer's descriptor, once all have been sent.
    pub fn receive(&self, mut map: impl FnMut(Rank, OwnedFd) -> Result<()>) -> Result<()> {
        let mut awaited: Vec<_> =
            (0..self.offers.len()).filter(|peer| *peer != self.rank).collect();
        while !awaited.is_empty() {
            let lost = || passing_failed(std::io::ErrorKind::UnexpectedEof.into());
            let (token, descriptor) =
                self.socket.receive().map_err(passing_failed)?.ok_or_else(lost)?;
            if let Some(index) = awaited.iter().position(|peer| self.offers[*peer].token == token) {
                map(awaited.swap_remove(index), descriptor.map_err(passing_failed)?)?;
            }
        }
        Ok(())
    }
}

/// Whether every rank has mapped all parts.
pub fn all_mapped(bootstrap: &Bootstrap, own: Result<()>) -> Result<Result<()>> {
    Ok(first_failure(bootstrap.gather("mapped", &own)?).map(drop))
}

fn passing_failed(error: std::io::Error) -> Error {
    Error::system("passing a descriptor", error)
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
        Error::unsupported(format_args!("rank {rank} cannot share memory with its peers: {error}"))
    };
    outcomes.into_iter().enumerate().map(|(rank, o)| o.map_err(|e| explain(rank, e))).collect()
}
