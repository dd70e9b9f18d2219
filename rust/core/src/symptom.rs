//! What a transport can see of a failure, and who turns that into its cause.

use crate::{Error, ErrorKind, Rank, Signature};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Collectives are ordered within a kind of device. The two kinds are independent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum DeviceKind {
    Cpu,
    Gpu,
}

/// A failure as one rank sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Symptom {
    /// `call` did not finish in time. `waiting_for` holds direct neighbours, if any are known:
    /// they may be waiting for someone else in turn.
    Stalled { device: DeviceKind, call: Signature, after: Duration, waiting_for: Vec<Rank> },
    /// The link to `peer` broke, or NCCL reported a remote error without naming anyone.
    LinkLost { peer: Option<Rank>, detail: String },
    /// This rank's `call` on the CPU does not match a peer's.
    Mismatch { call: Signature, error: Error },
    /// The cause is already known here: an interrupt, a local system error.
    Known(Error),
}

impl Symptom {
    /// A stall of which nothing is known but the call.
    pub fn stalled(device: DeviceKind, call: Signature, after: Duration) -> Self {
        let peer = call.peer().filter(|_| call.kind.is_point_to_point());
        Self::Stalled { device, call, after, waiting_for: peer.into_iter().collect() }
    }

    /// The best message that can be given without asking other ranks.
    pub fn into_error(self) -> Error {
        match self {
            Self::Stalled { call, after, waiting_for, .. } => {
                let ranks: Vec<_> = waiting_for.iter().map(|rank| format!("rank {rank}")).collect();
                let whom = if ranks.is_empty() { "its peers".into() } else { ranks.join(", ") };
                let message = format!("{call} timed out after {after:.1?} waiting for {whom}");
                Error::new(ErrorKind::Timeout, message)
            }
            Self::LinkLost { peer: Some(peer), detail } => {
                Error::new(ErrorKind::PeerLost, format!("lost the link to rank {peer}: {detail}"))
            }
            Self::LinkLost { peer: None, detail } => Error::new(ErrorKind::PeerLost, detail),
            Self::Mismatch { error, .. } | Self::Known(error) => error,
        }
    }
}

/// Hears of a transport's first failure before any waiter does.
pub trait Supervisor: Send + Sync {
    /// Finds the cause, tells the other ranks, and returns the error that this rank's waiters get.
    ///
    /// It may block for about a second, and may abort the calling transport from any thread
    /// meanwhile, so the caller holds no lock that an abort needs.
    fn diagnose(&self, symptom: Symptom) -> Error;
}
