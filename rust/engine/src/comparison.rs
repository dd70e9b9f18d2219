//! NCCL does not check that ranks made the same call, so a wait that holds the thread for GPU work
//! lasts until the control plane has.

use crate::epoch::Epoch;
use crate::process::interrupted;
use rsccl_core::watch::{Peers, Scope};
use rsccl_core::{Op, Result, Signature};
use std::time::Duration;

impl Epoch {
    /// What a wait for `ops`, which have just been submitted to the GPU, must cover.
    #[inline]
    pub fn scope_of(&self, ops: &[Op]) -> Scope {
        let is_transfer = |op: &Op| op.kind.is_point_to_point();
        let transfers = match ops {
            _ if !ops.iter().any(is_transfer) => Peers::None,
            [Op { peer: Some(peer), .. }] => Peers::One(*peer),
            _ => Peers::All,
        };
        let has_collective = !ops.iter().all(is_transfer);
        Scope {
            collectives: if has_collective { self.member.gpu_collectives() } else { 0 },
            transfers,
        }
    }

    pub fn compare(&self, scope: Scope, call: Signature, limit: Duration) -> Result<()> {
        let compared = self.member.await_comparison(scope, call, limit, &interrupted);
        compared.map_err(|error| self.note_interrupt(error))
    }

    /// Covers every GPU call so far, for a barrier that has waited for them.
    pub fn compare_all(&self, barrier: &Op, limit: Duration) -> Result<()> {
        let scope = Scope { collectives: self.member.gpu_collectives(), transfers: Peers::All };
        self.compare(scope, Signature::of(barrier), limit)
    }
}
