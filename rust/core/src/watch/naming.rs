//! How messages refer to a group and its ranks.

use crate::{Error, ErrorKind, Rank};
use std::fmt::{Display, Write};
use std::sync::{Arc, OnceLock};

/// One rank's place in a group.
#[derive(Clone, Debug)]
pub struct Naming {
    pub group: String,
    /// What the program calls the group, which may be said only after it has formed.
    pub description: OnceLock<String>,
    pub rank: Rank,
    /// One for each rank of the group.
    pub global_ranks: Arc<[Rank]>,
}

impl Naming {
    pub fn new(group: &str, rank: Rank, global_ranks: Arc<[Rank]>) -> Self {
        Self { group: group.into(), description: OnceLock::new(), rank, global_ranks }
    }

    /// What follows the word "group": "17", or "17 (tensor_parallel)".
    pub fn label(&self) -> String {
        match self.description.get() {
            Some(description) => format!("{} ({description})", self.group),
            None => self.group.clone(),
        }
    }

    pub fn size(&self) -> usize {
        self.global_ranks.len()
    }

    pub fn global(&self, rank: Rank) -> Rank {
        self.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    /// "rank 1", or "rank 1 (global rank 5)".
    pub fn one(&self, rank: Rank) -> String {
        self.all(&[rank])
    }

    /// "ranks 1, 4-7", for sorted `ranks`.
    pub fn all(&self, ranks: &[Rank]) -> String {
        let mut global: Vec<_> = ranks.iter().map(|&rank| self.global(rank)).collect();
        global.sort_unstable();
        match global == ranks {
            true => list(ranks),
            false => format!("{} (global {})", list(ranks), list(&global)),
        }
    }

    /// Adds global ranks to a text that was written with the group's ranks alone.
    pub fn translate(&self, text: impl Display) -> String {
        let text = text.to_string();
        let mut pieces = text.split("rank ");
        let mut translated = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
            match piece[..piece.len() - rest.len()].parse() {
                Ok(rank) if !translated.ends_with("global ") && !rest.starts_with(" (global") => {
                    translated += &(self.one(rank) + rest);
                }
                _ => translated += &format!("rank {piece}"),
            }
        }
        translated
    }

    pub fn say(&self, message: impl Display) -> String {
        format!("group {}: {message}", self.label())
    }

    pub fn error(&self, kind: ErrorKind, message: impl Display) -> Error {
        Error::new(kind, self.say(message))
    }

    /// A transport's error, as this rank's callers get it.
    pub fn own(&self, error: &Error) -> Error {
        self.error(error.kind, self.translate(error))
    }

    /// The same, as the other ranks get it.
    pub fn for_peers(&self, error: &Error) -> Error {
        let (me, cause) = (self.one(self.rank), self.translate(error));
        match error.kind {
            ErrorKind::Mismatch => self.own(error),
            ErrorKind::Aborted => self.error(error.kind, format_args!("{me} aborted the group")),
            ErrorKind::Interrupted => {
                self.error(ErrorKind::PeerLost, format_args!("{me} was interrupted (Ctrl-C)"))
            }
            ErrorKind::Timeout => self.error(error.kind, format_args!("{me} gave up: {cause}")),
            _ => self.error(ErrorKind::PeerLost, format_args!("{me} failed: {cause}")),
        }
    }
}

/// "ranks 1, 4-7", for sorted `ranks`.
pub(super) fn list(ranks: &[Rank]) -> String {
    const MOST_RUNS: usize = 12;
    let mut text = String::from(if ranks.len() == 1 { "rank" } else { "ranks" });
    let mut listed = 0;
    for run in ranks.chunk_by(|a, b| a + 1 == *b).take(MOST_RUNS) {
        let comma = if listed == 0 { "" } else { "," };
        let _ = match run {
            [first, _, .., last] => write!(text, "{comma} {first}-{last}"),
            [first, second] => write!(text, "{comma} {first}, {second}"),
            _ => write!(text, "{comma} {}", run[0]),
        };
        listed += run.len();
    }
    if listed < ranks.len() {
        let _ = write!(text, " and {} more", ranks.len() - listed);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naming(global_ranks: impl Iterator<Item = Rank>) -> Naming {
        Naming::new("g", 0, global_ranks.collect())
    }

    #[test]
    fn long_lists_stay_short() {
        let world = naming(0..4096);
        assert_eq!(world.all(&[1, 3, 4, 6, 7, 8]), "ranks 1, 3, 4, 6-8");
        let odd: Vec<_> = (1..4096).step_by(2).collect();
        assert!(world.all(&odd).ends_with("21, 23 and 2036 more"));
    }

    #[test]
    fn global_ranks_are_added_once_and_only_where_they_differ() {
        let group = naming([0, 5].into_iter());
        let once = group.translate("rank 0 and rank 1, any rank or rank 7");
        assert_eq!(once, "rank 0 and rank 1 (global rank 5), any rank or rank 7");
        assert_eq!(group.translate(&once), once);
    }
}
