//! The table that `rsccl tune` saves and "auto" follows.

use crate::Algorithm;
use serde::{Deserialize, Serialize};

pub const TUNING_VERSION: u32 = 1;

/// A file of tables, one for each arrangement of hardware that was tuned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub version: u32,
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub hardware: String,
    /// For ordinary tensors.
    pub ordinary: Vec<Rule>,
    /// For tensors in memory that the ranks allocated together.
    pub peer_memory: Vec<Rule>,
}

/// Holds up to its size, and beyond if no rule has a larger one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub up_to_bytes: u64,
    pub algorithm: Algorithm,
}

impl Table {
    /// Never a lossy algorithm, whatever the file says.
    pub fn choose(&self, bytes: u64, in_peer_memory: bool) -> Algorithm {
        let rules = if in_peer_memory { &self.peer_memory } else { &self.ordinary };
        let size = |rule: &&Rule| rule.up_to_bytes;
        let fitting = rules.iter().filter(|rule| rule.up_to_bytes >= bytes).min_by_key(size);
        let rule = fitting.or_else(|| rules.iter().max_by_key(size));
        rule.map(|rule| rule.algorithm).filter(|chosen| !chosen.is_quantized()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Algorithm::*;

    #[test]
    fn the_smallest_rule_that_fits_decides_and_the_largest_covers_the_rest() {
        let rule = |up_to_bytes, algorithm| Rule { up_to_bytes, algorithm };
        let table = Table {
            ordinary: vec![rule(100, TwoShot), rule(10, BroadcastSum), rule(50, Int4)],
            ..Table::default()
        };
        let chosen = [10, 11, 51, 1000].map(|bytes| table.choose(bytes, false));
        assert_eq!(chosen, [BroadcastSum, Auto, TwoShot, TwoShot]);
        assert_eq!(table.choose(10, true), Auto);
    }
}
