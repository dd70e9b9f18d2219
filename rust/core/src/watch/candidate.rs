//! Who a joining rank says it is. A group is its name and its members, in order.

use crate::Rank;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub rank: Rank,
    /// For each rank of the group, its rank in the whole job.
    pub members: Arc<[Rank]>,
}

impl Candidate {
    pub(super) fn lists(&self, members: &Arc<[Rank]>) -> bool {
        Arc::ptr_eq(&self.members, members) || self.members == *members
    }

    /// The same words at both ends.
    pub(super) fn disagreement(&self, other: &Self) -> String {
        let mut sides =
            [self, other].map(|it| (it.members.get(it.rank).unwrap_or(&it.rank), &it.members));
        sides.sort();
        let [(a, first), (b, second)] = sides;
        if [first, second].iter().all(|it| it.iter().copied().eq(0..it.len())) {
            return format!(
                "rank {a} expects {} ranks, but rank {b} expects {}",
                first.len(),
                second.len()
            );
        }
        let shared = first.iter().zip(second.iter()).take_while(|(a, b)| a == b).count();
        format!(
            "ranks disagree on its members: global rank {a} lists {}, but global rank {b} lists {}. \
             All ranks must make the same groups, in the same order",
            excerpt(first, shared),
            excerpt(second, shared),
        )
    }
}

/// "[4-7, 0, 1]", or as much of a long list as lies around position `focus`.
fn excerpt(ranks: &[Rank], focus: usize) -> String {
    const MOST_RUNS: usize = 12;
    let runs = |ranks| <[Rank]>::chunk_by(ranks, |a, b| a + 1 == *b);
    let skipped = runs(&ranks[..focus]).count().saturating_sub(MOST_RUNS / 2);
    let mut shown = runs(ranks).skip(skipped).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        [first, second] => format!("{first}, {second}"),
        _ => run[0].to_string(),
    });
    let middle = Vec::from_iter(shown.by_ref().take(MOST_RUNS)).join(", ");
    let before = if skipped > 0 { "..., " } else { "" };
    format!("[{before}{middle}{}]", shown.next().map_or("", |_| ", ..."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_shown_where_they_differ() {
        let list = |odd| (0..1000).map(|place| 8 * place + usize::from(place == odd)).collect();
        let text = Candidate { rank: 0, members: list(1000) }
            .disagreement(&Candidate { rank: 1, members: list(500) });
        assert!(text.contains("3992, 4000, 4008") && text.contains("3992, 4001, 4008"), "{text}");
        assert!(text.len() < 400);
    }
}
