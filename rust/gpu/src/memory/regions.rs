//! Finds out whether a caller's tensor lies in memory that all ranks allocated together.

use super::mappings::Addresses;
use super::symmetric::Region;
use crate::bootstrap::Holdings;
use crate::sys::whole_pages;
use parking_lot::Mutex;
use rsccl_core::{Buffer, DType, Op};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// A group's memory: the regions for its caller's tensors, and what its links hold.
#[derive(Default)]
pub struct Regions {
    pub holdings: Holdings,
    made: AtomicU64,
    live: Mutex<Vec<(u64, Weak<Region>)>>,
}

impl Regions {
    /// The next region's number, which is the same on all ranks.
    pub fn next_number(&self) -> u64 {
        self.made.fetch_add(1, Relaxed)
    }

    pub fn add(&self, number: u64, region: &Arc<Region>) {
        let mut live = self.live.lock();
        live.retain(|(_, region)| region.strong_count() > 0);
        live.push((number, Arc::downgrade(region)));
    }

    /// This rank's share of the regions that are still in use.
    pub fn bytes(&self) -> usize {
        let live = self.live.lock();
        live.iter().filter_map(|(_, region)| region.upgrade()).map(|it| whole_pages(it.bytes)).sum()
    }

    /// The region that holds `buffer`, by its number, and the buffer's offset there.
    fn find(&self, buffer: Buffer, dtype: DType) -> Option<(u64, Arc<Region>, usize)> {
        self.live.lock().iter().find_map(|(number, region)| {
            let region = region.upgrade()?;
            let offset = buffer.addr.checked_sub(region.addr())?;
            (offset + buffer.bytes(dtype) <= region.bytes).then_some((*number, region, offset))
        })
    }

    /// Every rank's `buffer`, if it lies in a region.
    pub fn addresses(&self, buffer: Buffer, dtype: DType) -> Option<Addresses> {
        let (_, region, offset) = self.find(buffer, dtype)?;
        Some(region.addresses.map(|addr| addr + offset))
    }

    /// The value for [`Op::placement`].
    #[inline]
    pub fn placement(&self, op: &Op) -> u64 {
        let place =
            |buffer| self.find(buffer, op.dtype).map(|(number, _, offset)| (number, offset));
        // A signature that has a norm's width has no room for this, so the ranks could differ in it.
        let any = self.made.load(Relaxed) > 0 && op.epilogue.is_none();
        let Some(input) = any.then(|| place(op.input.whole())).flatten() else { return 0 };
        let mut hasher = DefaultHasher::new();
        (input, place(op.output.whole())).hash(&mut hasher);
        hasher.finish() | 1 << 63
    }
}
