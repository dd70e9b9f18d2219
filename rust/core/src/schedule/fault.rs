use crate::{Error, Rank};

/// Why a schedule stopped early.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Mismatch(Error),
    /// The driver gave up while the schedule was waiting for these ranks.
    Stalled(Vec<Rank>),
    LinkLost(Rank, String),
}

pub type Step = Result<(), Box<Fault>>;
