//! What a rank gives to others so that they can form a group with it, again and again.

use crate::control_thread::ControlThread;
use crate::peer_info::{Peer, encode};
use crate::process::Process;
use parking_lot::Mutex;
use rsccl_core::watch::AttemptId;
use rsccl_core::{Error, Rank, Result};
use rsccl_net::{host_name, random};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// A change of layout needs a new one.
const FORMAT: &str = "rsccl-handle/1/";

/// Says where a rank's process listens, and lets its holder connect there. As text it is one word.
#[derive(Clone, Serialize, Deserialize)]
pub struct Handle {
    pub(crate) peer: Peer,
    pub(crate) global_rank: Rank,
}

impl Handle {
    /// The rank's place in its job, when the handle was made.
    pub fn global_rank(&self) -> Rank {
        self.global_rank
    }

    /// Equal only for handles of one rank. It orders those that come in no order.
    pub fn id(&self) -> u64 {
        self.peer.contact.member
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FORMAT)?;
        encode(self).iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        let digits = text.strip_prefix(FORMAT).map(str::as_bytes);
        let bytes: Option<Vec<_>> = digits.and_then(|it| it.chunks(2).map(byte).collect());
        let whole = |bytes: Vec<u8>| match postcard::take_from_bytes(&bytes) {
            Ok((handle, [])) => Some(handle),
            _ => None,
        };
        bytes.and_then(whole).ok_or_else(|| {
            Error::invalid(format_args!("\"{text:.24}\" is not a handle of this version of rsccl"))
        })
    }
}

/// Keeps a handle good: the process answers for as long as this lives.
pub struct Presence {
    pub(crate) control: Arc<ControlThread>,
    handle: Handle,
    used_ids: Mutex<HashSet<i64>>,
    /// How often this rank has tried to shrink to each list of members.
    shrinks: Mutex<HashMap<AttemptId, u64>>,
}

impl Presence {
    pub fn new(global_rank: Rank) -> Result<Self> {
        let control = ControlThread::acquire()?;
        let contact = control.with(|state| state.manager.contact(u64::from_le_bytes(random())));
        let peer = Peer { contact, host_name: host_name(), process: Process::this() };
        Ok(Self::of(control, Handle { peer, global_rank }))
    }

    pub(crate) fn of(control: Arc<ControlThread>, handle: Handle) -> Self {
        Self { control, handle, used_ids: Mutex::default(), shrinks: Mutex::default() }
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The attempt that the caller has numbered `id`. No number serves twice.
    pub fn numbered_attempt(&self, id: i64, members: &[Handle]) -> Result<AttemptId> {
        match self.used_ids.lock().insert(id) {
            true => Ok(digest(("numbered", id), members)),
            false => Err(Error::unsupported(format_args!(
                "the uuid {id} was already used for this group; give each attempt a new one"
            ))),
        }
    }

    /// The next attempt to shrink to `members`. It does not depend on the way there, so ranks meet
    /// even if some have left the dead out one by one and others all at once.
    pub fn shrinking_attempt(&self, members: &[Handle]) -> AttemptId {
        let mut shrinks = self.shrinks.lock();
        let tries = shrinks.entry(digest("members", members)).or_default();
        *tries += 1;
        digest(("shrinking", *tries), members)
    }
}

pub(crate) fn digest(purpose: impl Serialize, members: &[Handle]) -> u128 {
    let hash = blake3::hash(&encode(&(purpose, Vec::from_iter(members.iter().map(Handle::id)))));
    u128::from_le_bytes(*hash.as_bytes().first_chunk().expect("32 bytes"))
}
