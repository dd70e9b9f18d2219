//! How a channel's ranks tell each other small things, over the group's control links.

use super::holdings::Holdings;
use crate::device::Device;
use crate::sys::Stream;
use rsccl_core::{Error, Rank, Result, SideChannel};
use rsccl_net::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

const ASK_EVERY: Duration = Duration::from_millis(20);
const VALUES_A_MESSAGE: usize = 128;

/// This rank's place among a channel's ranks.
#[derive(Clone, Copy)]
pub struct Member {
    pub device: &'static Device,
    pub rank: Rank,
    pub size: usize,
    /// Where the channel is a pair's, the other's rank in the group.
    pub peer: Option<Rank>,
}

pub struct Bootstrap<'a> {
    pub member: Member,
    /// Each rank's number in the group, where the ranks are some of a larger channel's.
    pub subset: Option<Vec<Rank>>,
    pub side_channel: &'a dyn SideChannel,
    /// The group's. Memory that is made for a link enters itself there.
    pub holdings: &'a Holdings,
    /// The group's, which a connection proves that it knows.
    pub secret: &'a Secret,
    /// The channel's own, on which its asynchronous calls run.
    pub stream: Stream,
    /// Equal on all ranks, and used for nothing else.
    pub key: String,
    /// Asked now and then during a wait. An error ends it.
    pub keep_waiting: &'a dyn Fn() -> Result<()>,
}

impl Bootstrap<'_> {
    /// The same among `ranks` alone, which all call it. Each is then known by its index there.
    pub fn among(&self, ranks: &[Rank]) -> Self {
        let rank = ranks.iter().position(|rank| *rank == self.member.rank).expect("it is one");
        Self {
            member: Member { rank, size: ranks.len(), ..self.member },
            subset: Some(ranks.iter().map(|rank| self.group_rank(*rank)).collect()),
            key: format!("{}/among", self.key),
            ..*self
        }
    }

    /// The same ranks, for an exchange whose topics another has used.
    pub fn under(&self, name: &str) -> Self {
        Self { subset: self.subset.clone(), key: format!("{}/{name}", self.key), ..*self }
    }

    /// What the group calls another of the channel's ranks.
    pub fn group_rank(&self, rank: Rank) -> Rank {
        self.member.peer.unwrap_or(self.subset.as_ref().map_or(rank, |ranks| ranks[rank]))
    }

    /// To one of the channel's ranks, or else to all the others.
    pub fn send(&self, to: Option<Rank>, topic: &str, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value).map_err(|error| Error::system("encoding", error))?;
        let key = format!("{}/{topic}", self.key);
        let Member { rank, size, peer, .. } = self.member;
        let send = |to| self.side_channel.send(self.group_rank(to), &key, &bytes);
        match to {
            _ if size == 1 => Ok(()),
            Some(to) => send(to),
            None if peer.is_none() && self.subset.is_none() => {
                self.side_channel.broadcast(&key, &bytes)
            }
            None => (0..size).filter(|to| *to != rank).try_for_each(send),
        }
    }

    /// Waits for what another of the channel's ranks sends.
    pub fn receive<T: DeserializeOwned>(&self, from: Rank, topic: &str) -> Result<T> {
        let (from, key) = (self.group_rank(from), format!("{}/{topic}", self.key));
        loop {
            if let Some(bytes) = self.side_channel.receive(from, &key, ASK_EVERY) {
                let malformed =
                    |error| Error::system(format_args!("reading a peer's {topic}"), error);
                return postcard::from_bytes(&bytes).map_err(malformed);
            }
            (self.keep_waiting)()?;
        }
    }

    /// What `make` gives on the first rank.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.member.rank != 0 {
            return self.receive(0, topic);
        }
        let value = make()?;
        self.send(None, topic, &value).map(|()| value)
    }

    /// Every rank's value on the first, and none on the others.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, topic: &str, own: T) -> Result<Vec<T>> {
        if self.member.rank != 0 {
            return self.send(Some(0), topic, &own).map(|()| Vec::new());
        }
        let others = (1..self.member.size).map(|rank| self.receive(rank, topic));
        [Ok(own)].into_iter().chain(others).collect()
    }

    /// Every rank's value, by way of the first.
    pub fn gather_many<T: Serialize + DeserializeOwned + Clone>(
        &self,
        topic: &str,
        own: T,
    ) -> Result<Vec<T>> {
        let (collected, size, mut all) = (self.collect(topic, own)?, self.member.size, Vec::new());
        for first in (0..size).step_by(VALUES_A_MESSAGE) {
            let some = || Ok(collected[first..size.min(first + VALUES_A_MESSAGE)].to_vec());
            all.extend(self.broadcast(&format!("{topic}/{first}"), some)?);
        }
        Ok(all)
    }

    /// Every rank's value. It is for few ranks, since each tells every other.
    pub fn gather<T: Serialize + DeserializeOwned + Clone>(
        &self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        self.send(None, topic, own)?;
        let of = |rank| match rank == self.member.rank {
            true => Ok(own.clone()),
            false => self.receive(rank, topic),
        };
        (0..self.member.size).map(of).collect()
    }
}
