//! The table that `rsccl tune` saves and "auto" follows.

use crate::{AlgorithmName, Error, Kind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

/// Version 1 lacks `link` and `operations`, and so is a version 2 too.
pub const TUNING_VERSION: u32 = 2;

/// A file of tables, one for each arrangement of hardware that was tuned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub version: u32,
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub hardware: String,
    /// Where the named algorithms meet.
    #[serde(default)]
    pub link: TunedLink,
    /// For all-reduces of ordinary tensors.
    pub ordinary: Vec<Rule>,
    /// For those of tensors in memory that the ranks allocated together.
    pub peer_memory: Vec<Rule>,
    /// For the other operations.
    #[serde(default)]
    pub operations: BTreeMap<TunedOperation, Vec<Rule>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunedLink {
    #[default]
    Peer,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunedOperation {
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    SendRecv,
}

/// Holds up to its size, and beyond if no rule has a larger one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub up_to_bytes: u64,
    pub algorithm: AlgorithmName,
}

impl Tuning {
    /// Reads the text of a file.
    pub fn parse(text: &str) -> Result<Self> {
        parse(text)
    }
}

/// A file of tables as its writer sees it: with every field, known to this release or not.
#[derive(Debug, Serialize, Deserialize)]
pub struct TuningDocument {
    version: u32,
    tables: Vec<StoredTable>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredTable {
    hardware: String,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Default for TuningDocument {
    fn default() -> Self {
        Self { version: TUNING_VERSION, tables: Vec::new(), rest: Map::new() }
    }
}

impl TuningDocument {
    /// Reads the text of a file.
    pub fn parse(text: &str) -> Result<Self> {
        parse(text)
    }

    /// Puts `table`, which is JSON, in place of the one for the same hardware.
    pub fn replace(&mut self, table: &str) -> Result<()> {
        let table: StoredTable = serde_json::from_str(table).map_err(Error::invalid)?;
        self.tables.retain(|other| !is_same_hardware(&other.hardware, &table.hardware));
        self.tables.push(table);
        self.version = TUNING_VERSION;
        Ok(())
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("all keys are strings")
    }
}

/// Looks at the version first, since another version may have another shape.
fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = text.trim_start_matches('\u{feff}');
    let version = &serde_json::from_str::<Value>(text).map_err(Error::invalid)?["version"];
    if !(1..=TUNING_VERSION).any(|known| *version == known) {
        let reason =
            format!("its version is {version}, and this rsccl reads 1 to {TUNING_VERSION}");
        return Err(Error::invalid(reason));
    }
    serde_json::from_str(text).map_err(Error::invalid)
}

/// People edit the file, and paste into it from web pages, so the spaces may be of any kind.
fn is_same_hardware(one: &str, other: &str) -> bool {
    one.split_whitespace().eq(other.split_whitespace())
}

impl Table {
    /// Whether the table was tuned on `hardware`.
    pub fn is_for(&self, hardware: &str) -> bool {
        is_same_hardware(&self.hardware, hardware)
    }

    /// Whether it covers more than the all-reduce, which is all that version 1 has.
    pub fn is_complete(&self) -> bool {
        !self.operations.is_empty()
    }

    pub fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        [&mut self.ordinary, &mut self.peer_memory]
            .into_iter()
            .chain(self.operations.values_mut())
            .flatten()
    }

    /// The algorithm that the rules name for a call, which may be one that does not exist. Where
    /// ranks do not know each other's sizes, the smallest rule holds for all.
    pub fn choose(&self, kind: Kind, bytes: u64, in_peer_memory: bool) -> AlgorithmName {
        let of = |operation| self.operations.get(&operation).map_or(&[][..], |rules| rules);
        let (rules, bytes) = match kind {
            Kind::AllReduce if in_peer_memory => (&self.peer_memory[..], bytes),
            Kind::AllReduce | Kind::Barrier => (&self.ordinary[..], bytes),
            Kind::Reduce => (of(TunedOperation::Reduce), bytes),
            Kind::Broadcast => (of(TunedOperation::Broadcast), bytes),
            Kind::AllGather => (of(TunedOperation::AllGather), bytes),
            Kind::ReduceScatter => (of(TunedOperation::ReduceScatter), bytes),
            Kind::Gather => (of(TunedOperation::Gather), 0),
            Kind::Scatter => (of(TunedOperation::Scatter), 0),
            Kind::AllToAll => (of(TunedOperation::AllToAll), 0),
            Kind::Send | Kind::Recv => (of(TunedOperation::SendRecv), 0),
        };
        let size = |rule: &&Rule| rule.up_to_bytes;
        let fitting = rules.iter().filter(|rule| rule.up_to_bytes >= bytes).min_by_key(size);
        let rule = fitting.or_else(|| rules.iter().max_by_key(size));
        rule.map(|rule| rule.algorithm).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = include_str!("../../../tests/released/tuning.json");

    #[test]
    fn version_1_is_read_however_an_editor_saved_it() {
        for text in [RELEASED.to_owned(), format!("\u{feff}{}", RELEASED.replace('\n', "\r\n"))] {
            let table = &Tuning::parse(&text).unwrap().tables[0];
            let chosen = [1, 4, 16].map(|kib| table.choose(Kind::AllReduce, kib << 10, false));
            assert_eq!(chosen.map(String::from), ["broadcast_sum", "gather_sum", "auto"]);
            let chosen = [1, 4].map(|kib| table.choose(Kind::AllReduce, kib << 10, true));
            assert_eq!(chosen.map(String::from), ["two_shot", "ring"]);
        }
    }

    #[test]
    fn a_size_that_only_some_ranks_know_decides_nothing() {
        let rules = r#"[{"up_to_bytes": 9, "algorithm": "large"}, {"up_to_bytes": 1, "algorithm": "small"}]"#;
        let text = format!(
            r#"{{"version": 2, "tables": [{{"hardware": "", "link": "host", "ordinary": [], "peer_memory": [],
            "operations": {{"all_gather": {rules}, "all_to_all": {rules}, "send_recv": {rules}}}}}]}}"#
        );
        let table = &Tuning::parse(&text).unwrap().tables[0];
        let kinds = [Kind::AllGather, Kind::AllToAll, Kind::Send, Kind::Recv, Kind::Gather];
        let chosen = kinds.map(|kind| String::from(table.choose(kind, 8, false)));
        assert_eq!(
            (table.link, chosen),
            (TunedLink::Host, ["large", "small", "small", "small", "auto"].map(String::from))
        );
        assert!(
            Tuning::parse(&text.replace("all_gather", "allgather"))
                .unwrap_err()
                .message
                .contains("allgather")
        );
    }

    #[test]
    fn hardware_matches_however_it_is_spaced() {
        let table = Table { hardware: " 2\u{a0}ranks  on H100 ".into(), ..Table::default() };
        assert!(table.is_for("2 ranks on H100"));
        assert!(!table.is_for("2 ranks on H 100") && !table.is_for("2 ranks on"));
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        let refusal = |from, to| Tuning::parse(&RELEASED.replace(from, to)).unwrap_err().message;
        assert!(refusal("\"version\": 1", "\"version\": 3").contains("version is 3"));
        assert!(refusal("two_shot", "the_fastest_there_is").contains("the_fastest"));
    }

    #[test]
    fn replacing_a_table_keeps_all_else() {
        let text = r#"{"version": 1, "note": 7, "tables": [{"hardware": "a"}, {"hardware": "b", "x": 0.1}]}"#;
        let mut document = TuningDocument::parse(text).unwrap();
        document.replace(r#"{"hardware": "a", "y": 2}"#).unwrap();
        assert!(document.replace("{}").unwrap_err().message.contains("hardware"));
        let tables = serde_json::json!([{"hardware": "b", "x": 0.1}, {"hardware": "a", "y": 2}]);
        let written: Value = serde_json::from_str(&document.to_json()).unwrap();
        assert_eq!(written, serde_json::json!({"version": 2, "note": 7, "tables": tables}));
    }

    #[test]
    fn the_smallest_rule_that_fits_decides_and_the_largest_covers_the_rest() {
        let rule = |up_to_bytes, name| Rule { up_to_bytes, algorithm: AlgorithmName::new(name) };
        let table = Table {
            ordinary: vec![rule(100, "large"), rule(10, "small"), rule(50, "medium")],
            ..Table::default()
        };
        let chosen = [10, 11, 51, 1000].map(|bytes| table.choose(Kind::AllReduce, bytes, false));
        assert_eq!(chosen.map(String::from), ["small", "medium", "large", "large"]);
        assert_eq!(table.choose(Kind::AllReduce, 10, true), AlgorithmName::AUTO);
    }
}
