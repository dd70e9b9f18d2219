//! The list of what a group's links hold, so that a suspended group can give it back.

use parking_lot::{Mutex, RwLock};
use rsccl_core::Result;
use std::sync::{Arc, Weak};

/// Where memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryKind {
    #[default]
    Gpu,
    Pinned,
}

/// Memory that can be given back while its addresses stay reserved, so that captured graphs stay
/// valid. It returns zeroed.
///
/// Every rank finishes one step before any begins the next, and none of the group's work is running.
pub trait Holding: Send + Sync {
    /// This rank's share, while it has the memory.
    fn size(&self) -> (MemoryKind, usize);

    fn release(&self) -> Result<()>;

    /// Takes this rank's own part again.
    fn restore(&self) -> Result<()>;

    /// Maps the parts that the other ranks have restored.
    fn map_peers(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct Holdings {
    list: Mutex<Vec<Weak<dyn Holding>>>,
    /// Whoever would have the GPU touch the memory outside a call holds this meanwhile.
    pub are_released: RwLock<bool>,
}

impl Holdings {
    /// It is listed for as long as it lives.
    pub fn add(&self, holding: &Arc<impl Holding + 'static>) {
        let mut list = self.list.lock();
        list.retain(|it| it.strong_count() > 0);
        list.push(Arc::downgrade(holding) as _);
    }

    pub fn all(&self) -> Vec<Arc<dyn Holding>> {
        self.list.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
