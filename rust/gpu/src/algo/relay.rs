//! Each slice goes to the rank that owns it, which reduces it if need be, and passes it on.

use super::algorithm::{Algorithm, Schedule, objection_to_queues, whole_bytes};
use crate::bootstrap::MemoryKind;
use crate::link::Writer;
use rsccl_core::{Kind, Op};

pub struct Relay;

impl Algorithm for Relay {
    fn names(&self) -> &'static [&'static str] {
        &["relay"]
    }

    fn objection(&self, op: &Op, size: usize) -> Option<&'static str> {
        match op.kind {
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => objection_to_queues(op, size),
            _ => Some("it takes all_reduce, reduce and broadcast"),
        }
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn link_bytes(&self, op: &Op, size: usize, _: MemoryKind) -> Option<usize> {
        let bytes = whole_bytes(op);
        Some(if op.kind == Kind::AllReduce { 2 * (bytes - bytes / size) } else { bytes })
    }

    fn schedule(&self) -> Option<Schedule> {
        Some(|writer: Writer| writer.relay())
    }
}
