//! Partial sums pass from neighbour to neighbour, and then the results do.

use super::peer_sum::{HEADERS, PeerSum, Shape, Tiling, source};
use crate::link::peer::ROW_BYTES;

pub static RING: PeerSum = PeerSum {
    names: &["ring"],
    source: &source("ring", &[HEADERS, include_str!("../../kernels/ring.cu")]),
    is_deterministic: false,
    // Partial sums travel in float32, which is twice the usual element.
    link_bytes: |bytes, ranks| 3 * (bytes - bytes / ranks),
    tiling,
};

fn tiling(shape: Shape) -> Tiling {
    Tiling { entry: c"ring", tile_bytes: shape.ranks * ROW_BYTES, deepest: 1 }
}
