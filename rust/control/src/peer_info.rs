//! What a rank publishes about itself.

use crate::process::Process;
use crate::settings::Settings;
use rsccl_net::{Endpoint, Secret};
use serde::{Deserialize, Serialize};

/// Names one rank of one group within its process. Random, so it never outlives them.
pub type MemberId = u64;

/// Stands for a process, whatever groups it is in.
pub const PROCESS: MemberId = 0;

/// How to reach a rank. It goes into the store, where other versions of rsccl must be able to read
/// it in order to say that they differ, so a change of layout needs a new [`Contact::FORMAT`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub endpoint: Endpoint,
    /// Names the listener. All of a process's groups share it, and share connections.
    pub node: u128,
    pub key: Secret,
    pub member: MemberId,
}

impl Contact {
    const FORMAT: u8 = 1;

    pub fn encode(&self) -> Vec<u8> {
        encode(&(Self::FORMAT, self))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[Self::FORMAT])?).ok()
    }
}

/// What every rank learns of every other.
#[derive(Serialize, Deserialize)]
pub struct PeerInfo {
    pub peer: Peer,
    pub host_id: String,
    pub transport: Vec<u8>,
    pub settings: Settings,
}

/// The part of it that the control plane keeps.
#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub contact: Contact,
    pub host_name: String,
    pub process: Process,
}

impl Peer {
    /// A phrase that helps to find the process.
    pub fn location(&self) -> String {
        format!("pid {} on {}", self.process.pid, self.host_name)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always serializes")
}
