//! What torch knows of a group, and does not pass to the backend that it makes for it.

use crate::record::REGISTRY;
use std::cell::Cell;

#[derive(Default)]
pub struct GroupHints {
    /// What the program calls the group.
    pub description: Option<String>,
    /// Other ranks may be making the group with gloo or nccl, through the same store.
    pub may_be_mixed: bool,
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
