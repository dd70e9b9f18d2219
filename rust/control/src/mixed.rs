//! The signs, in a group's store, of ranks that are making it with one of torch's own backends.

use rsccl_core::{Rank, Result, Store};

const NCCL_ID_BYTES: usize = 128;

/// The backend that `rank` runs, if it is known not to be rsccl.
pub fn backend_of(store: &dyn Store, rank: Rank) -> Result<Option<&'static str>> {
    // Gloo publishes an address for each rank.
    if store.get(&format!("0/{rank}"))?.is_some() {
        return Ok(Some("gloo"));
    }
    // Torch's nccl publishes only rank 0's id, at the first call. Where rsccl is installed, the
    // Python package leaves a mark for it at once.
    let has_id = rank == 0 && store.get("0")?.is_some_and(|id| id.len() == NCCL_ID_BYTES);
    Ok((has_id || store.get(&format!("rsccl/runs_nccl/{rank}"))?.is_some()).then_some("nccl"))
}
