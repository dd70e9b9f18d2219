//! Shares a short program out among the warps of `kernels/one_step.cu`.

use super::program::{PACKED_PIECE_BYTES, Transfer};
use std::ffi::CStr;

/// The most in a block, as in `kernels/transfers.cu`.
pub const WARPS: usize = 17;
/// What a warp loads from a slot with one instruction.
const ROW_BYTES: usize = 32 * 16;

/// As `Share` in `kernels/one_step.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Share {
    index: u8,
    warps: u8,
    start: u16,
    end: u16,
}

pub struct OneStep {
    pub entry: &'static CStr,
    pub shares: [Share; WARPS],
    pub warps: usize,
}

impl OneStep {
    /// `None` if a lane has two chunks for some port, or too few warps. The kernel for slots has no
    /// registers to spare for narrow words either. And where one transfer passes on what others
    /// bring, they run in turn, so each is quicker with all the warps of the general kernel.
    pub fn of(transfers: &[Transfer], lanes: usize, ranks: usize) -> Option<Self> {
        let (is_packed, mut used) = (transfers.first()?.is_packed(), 0);
        for transfer in transfers {
            if transfer.ports & used != 0
                || transfer.chunks() > lanes
                || transfer.is_packed() != is_packed
                || !(is_packed || transfer.is_aligned() && !transfer.passes_on())
            {
                return None;
            }
            used |= transfer.ports;
        }
        let unit = if is_packed { PACKED_PIECE_BYTES } else { ROW_BYTES };
        let rows = |it: &Transfer| it.longest_chunk().div_ceil(unit).max(1);
        let loads = |it: &Transfer| rows(it) * if it.reduces() { ranks } else { 1 };
        let (spare, all_loads) =
            (WARPS.checked_sub(transfers.len())?, transfers.iter().map(loads).sum::<usize>());

        let entry = if is_packed { c"transfer_packets" } else { c"transfer_slots" };
        let mut step = Self { entry, shares: Default::default(), warps: 0 };
        for (index, transfer) in (0..).zip(transfers) {
            // A thread moves one packet, and any number of a slot's words.
            let most =
                if is_packed { rows(transfer) } else { 1 + spare * loads(transfer) / all_loads };
            let each = rows(transfer).div_ceil(most);
            let (warps, pieces) = (rows(transfer).div_ceil(each), each * unit / PACKED_PIECE_BYTES);
            let shares = step.shares.get_mut(step.warps..step.warps + warps)?;
            for (share, start) in shares.iter_mut().zip((0..).step_by(pieces)) {
                *share = Share { index, warps: warps as u8, start, end: start + pieces as u16 };
            }
            step.warps += warps;
        }
        Some(step)
    }
}
