//! Each rank pushes flagged packets to all its peers, with no separate barrier.

use super::peer_sum::{HEADERS, PeerSum, Shape, Tiling, source};
use crate::link::peer::ROW_BYTES;

pub static BROADCAST_SUM: PeerSum = PeerSum {
    names: &["broadcast_sum", "one_shot_ll"],
    source: &source("broadcast_sum", &[HEADERS, include_str!("../../kernels/broadcast_sum.cu")]),
    is_deterministic: true,
    link_bytes: |bytes, ranks| 2 * (ranks - 1) * bytes,
    tiling,
};

/// Half of each packet is its flag.
fn tiling(_: Shape) -> Tiling {
    Tiling { entry: c"broadcast_sum", tile_bytes: ROW_BYTES / 2, deepest: 1 }
}
