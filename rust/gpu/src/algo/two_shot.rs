//! Each rank sums a slice and gives it to all.

use super::peer_sum::{HEADERS, PeerSum, Shape, Tiling, source};
use crate::link::peer::{ROW_BYTES, STAGING_ROWS};

pub static TWO_SHOT: PeerSum = PeerSum {
    names: &["two_shot"],
    source: &source("two_shot", &[HEADERS, include_str!("../../kernels/two_shot.cu")]),
    is_deterministic: true,
    link_bytes: |bytes, ranks| 2 * (bytes - bytes / ranks),
    tiling,
};

fn tiling(shape: Shape) -> Tiling {
    let tile_bytes = shape.ranks * ROW_BYTES;
    match shape.shares_input && shape.shares_output {
        true => Tiling { entry: c"two_shot_direct", tile_bytes, deepest: 1 },
        false => Tiling { entry: c"two_shot", tile_bytes, deepest: STAGING_ROWS / shape.ranks },
    }
}
