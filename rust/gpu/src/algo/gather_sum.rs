//! Each rank reads all its peers and sums.

use super::peer_sum::{HEADERS, PeerSum, Shape, Tiling, source};
use crate::link::peer::{ROW_BYTES, STAGING_ROWS};

pub static GATHER_SUM: PeerSum = PeerSum {
    names: &["gather_sum", "one_shot"],
    source: &source("gather_sum", &[HEADERS, include_str!("../../kernels/gather_sum.cu")]),
    is_deterministic: true,
    link_bytes: |bytes, ranks| (ranks - 1) * bytes,
    tiling,
};

fn tiling(shape: Shape) -> Tiling {
    match shape.shares_input {
        true => Tiling { entry: c"gather_sum_direct", tile_bytes: ROW_BYTES, deepest: 4 },
        false => Tiling { entry: c"gather_sum", tile_bytes: ROW_BYTES, deepest: STAGING_ROWS },
    }
}
