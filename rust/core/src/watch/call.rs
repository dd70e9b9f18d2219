use crate::{DeviceKind, Kind, Signature};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A call, with its place among those that it is ordered with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NumberedCall {
    pub device: DeviceKind,
    /// Counts from one: among the device's collectives, or its sends to or receives from this peer.
    pub number: u64,
    pub signature: Signature,
}

impl NumberedCall {
    pub fn is_collective(&self) -> bool {
        !self.signature.kind.is_point_to_point()
    }

    /// Whether it can finish on no rank before every rank has made it.
    pub fn needs_all(&self) -> bool {
        use Kind::*;
        matches!(self.signature.kind, AllReduce | AllGather | ReduceScatter | Barrier)
    }
}

impl fmt::Display for NumberedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = if self.device == DeviceKind::Gpu { "GPU " } else { "" };
        write!(f, "{device}{} #{}", self.signature, self.number)
    }
}
