//! Each rank gives its bytes straight to those that need them.

use super::algorithm::{Algorithm, Schedule, objection_to_queues, whole_bytes};
use crate::bootstrap::MemoryKind;
use crate::link::Writer;
use rsccl_core::{Kind, Op};

pub struct Direct;

impl Algorithm for Direct {
    fn names(&self) -> &'static [&'static str] {
        &["direct"]
    }

    fn objection(&self, op: &Op, size: usize) -> Option<&'static str> {
        objection_to_queues(op, size)
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn uses_peer_memory(&self) -> bool {
        true
    }

    fn link_bytes(&self, op: &Op, size: usize, memory: MemoryKind) -> Option<usize> {
        let bytes = whole_bytes(op);
        Some(match op.kind {
            // The host's memory serves all readers, and a GPU's link each in turn.
            Kind::Broadcast if memory == MemoryKind::Pinned => bytes,
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => (size - 1) * bytes,
            Kind::Send | Kind::Recv => bytes,
            _ => bytes - bytes / size,
        })
    }

    fn schedule(&self) -> Option<Schedule> {
        Some(|writer: Writer| writer.direct())
    }
}
