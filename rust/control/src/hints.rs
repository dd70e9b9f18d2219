//! What torch knows of a group, and does not pass to the backend that it makes for it.

use crate::record::REGISTRY;
use rsccl_core::{Rank, Result};
use std::cell::Cell;

/// The name of the backend with which a rank is making the group, if that is known not to be rsccl.
pub type BackendOf = Box<dyn Fn(Rank) -> Result<Option<String>>>;

#[derive(Default)]
pub struct GroupHints {
    /// What the program calls the group.
    pub description: Option<String>,
    /// Asked of ranks that are slow to join.
    pub backend_of: Option<BackendOf>,
}

thread_local! {
    static NEXT: Cell<GroupHints> = Cell::default();
}

/// The hints hold for the next group that this thread joins.
pub fn hint_next_group(hints: GroupHints) {
    NEXT.set(hints);
}

pub fn take() -> GroupHints {
    NEXT.take()
}

/// For a group that has formed without a description.
pub fn describe_group(name: &str, description: &str) {
    let groups = REGISTRY.get().groups.lock();
    if let Some(record) = groups.iter().rfind(|record| record.naming.group == name) {
        record.naming.description.get_or_init(|| description.into());
    }
}
