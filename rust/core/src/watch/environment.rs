use super::{Elsewhere, Now, Report, SharedJournal, Silence, Stack};
use crate::Rank;
use std::time::Duration;

/// What a health monitor can find out in its own process.
pub trait Environment {
    /// Since any fixed moment. It stands still during one call into the monitor.
    fn time(&self) -> Duration;
    fn now(&self) -> Now;
    fn journal(&self) -> &SharedJournal;
    /// If the process waits in another group, this also gets that group to
    /// explain it.
    fn elsewhere(&self) -> Option<Elsewhere>;
    fn stack(&self) -> Stack;
    /// What the process is doing in all its groups.
    fn report(&self) -> Report;
    /// Why a neighbour has not answered.
    fn probe(&self, rank: Rank) -> Silence;
    /// Whether this machine's kernel says that a signal ended the neighbour.
    fn was_killed(&self, rank: Rank) -> bool;
    /// Whether the link is too far behind to take more.
    fn is_congested(&self, rank: Rank) -> bool;
    /// A phrase that helps to find the rank's process.
    fn location(&self, rank: Rank) -> String;
}
