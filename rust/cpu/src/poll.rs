//! What passes between a driver and the work that it polls.

/// How hard a poll tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Quick,
    /// Also checks deadlines, and makes sure that the doorbell rings when there is more to do.
    BeforeSleep,
}

/// What a poll found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Blocked,
    Moved,
    /// The driver has what it came for.
    Finished,
}
