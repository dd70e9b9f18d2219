//! The ranks that an error knows to be dead.
//!
//! They are a line of its message, because nothing else survives the way through C++ exceptions,
//! futures and pickles.

use crate::{Error, Rank};
use std::collections::BTreeSet;

const START: &str = "\n(Lost ranks: ";
const END: &str = ".)";
/// Bounds what a text from elsewhere can make this allocate.
const MOST_RANKS: usize = 1 << 20;

impl Error {
    /// The ranks that are known to have died, left or been cut off, in order. They are ranks of the
    /// group that failed, as shrinking it takes them.
    pub fn lost_ranks(&self) -> Vec<Rank> {
        let list = self.message.rsplit_once(START).and_then(|(_, rest)| rest.split_once(END));
        let run = |run: &str| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let runs = list.into_iter().flat_map(|(list, _)| list.split(", ").filter_map(run));
        runs.flatten().take(MOST_RANKS).collect()
    }

    /// The same error with these as its [lost ranks](Self::lost_ranks), and no others.
    pub fn with_lost_ranks(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.message.truncate(self.message.find(START).unwrap_or(self.message.len()));
        let ranks = Vec::from_iter(BTreeSet::from_iter(ranks));
        let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            [first, second] => format!("{first}, {second}"),
            _ => run[0].to_string(),
        });
        if !ranks.is_empty() {
            self.message += &format!("{START}{}{END}", Vec::from_iter(runs).join(", "));
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use crate::Error;

    #[test]
    fn a_list_of_any_length_comes_back_whole() {
        let error = Error::invalid("rank 9 died").with_lost_ranks([7, 0, 1, 5, 6, 7]);
        assert_eq!(error.message, "rank 9 died\n(Lost ranks: 0, 1, 5-7.)");
        assert_eq!(Error::invalid(format!("a: {error}\nb")).lost_ranks(), [0, 1, 5, 6, 7]);
        let odd = Vec::from_iter((1..4096).step_by(2));
        assert_eq!(error.clone().with_lost_ranks(odd.clone()).lost_ranks(), odd);
        assert_eq!(error.with_lost_ranks([]), Error::invalid("rank 9 died"));
    }
}
