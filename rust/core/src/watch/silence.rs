use serde::{Deserialize, Serialize};

/// What a neighbour can tell of a rank that does not answer, from the least telling to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Silence {
    Unknown,
    /// Its host does not acknowledge what is sent.
    Unreachable,
    /// Its host does.
    Frozen,
    /// Its host says that the process can run.
    Busy,
    /// Its host says that the process is stopped.
    Stopped,
    /// Its link closed without a departure notice.
    Dead,
}

impl Silence {
    /// What follows the rank's name in a sentence.
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Stopped => "is stopped (by a signal or a debugger)",
            Self::Busy => "is alive, but too busy to answer",
            Self::Frozen => "is stopped or frozen: its host answers and it does not",
            Self::Unreachable => "is unreachable: its host is down or cut off",
            Self::Unknown => "is unreachable: no rank that answered has a link to it",
            Self::Dead => "died: it was killed, or it crashed",
        }
    }

    /// Whether the rank may yet answer.
    pub(super) fn may_end(self) -> bool {
        matches!(self, Self::Unknown | Self::Busy)
    }
}
