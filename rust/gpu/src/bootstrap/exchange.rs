//! How a channel's ranks tell each other small things through the store.

use crate::device::Device;
use rsccl_core::{Error, Rank, Result, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// This rank's place among a channel's ranks.
#[derive(Clone, Copy)]
pub struct Member {
    pub device: &'static Device,
    pub rank: Rank,
    pub size: usize,
}

pub struct Bootstrap<'a> {
    pub member: Member,
    pub store: &'a dyn Store,
    /// Equal on all ranks, and used for nothing else.
    pub key: String,
    /// Asked between looks at the store. An error ends the wait.
    pub keep_waiting: &'a dyn Fn() -> Result<()>,
}

impl Bootstrap<'_> {
    fn publish(&self, topic: &str, value: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(value).map_err(|error| Error::system("encoding", error))?;
        match self.member.size {
            1 => Ok(()),
            _ => self.store.set(&format!("{}/{topic}/{}", self.key, self.member.rank), &bytes),
        }
    }

    /// Waits for what `rank` publishes.
    fn fetch<T: DeserializeOwned>(&self, topic: &str, rank: Rank) -> Result<T> {
        let mut pause = Duration::from_micros(500);
        loop {
            if let Some(bytes) = self.store.get(&format!("{}/{topic}/{rank}", self.key))? {
                let malformed =
                    |error| Error::system(format_args!("reading a peer's {topic}"), error);
                return postcard::from_bytes(&bytes).map_err(malformed);
            }
            (self.keep_waiting)()?;
            std::thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// What `make` gives on the first rank.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.member.rank != 0 {
            return self.fetch(topic, 0);
        }
        let value = make()?;
        self.publish(topic, &value).map(|()| value)
    }

    /// Every rank's value.
    pub fn gather<T: Serialize + DeserializeOwned + Clone>(
        &self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        self.publish(topic, own)?;
        let of =
            |rank| if rank == self.member.rank { Ok(own.clone()) } else { self.fetch(topic, rank) };
        (0..self.member.size).map(of).collect()
    }
}
