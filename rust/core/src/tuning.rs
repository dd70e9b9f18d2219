//! The table that `rsccl tune` saves and "auto" follows.

use crate::{AlgorithmName, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
    if *version != TUNING_VERSION {
        let reason = format!("its version is {version}, and this rsccl reads {TUNING_VERSION}");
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

    /// The algorithm that the rules name for a tensor, which may be one that does not exist.
    pub fn choose(&self, bytes: u64, in_peer_memory: bool) -> AlgorithmName {
        let rules = if in_peer_memory { &self.peer_memory } else { &self.ordinary };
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
            let chosen = [1, 4, 16].map(|kib| table.choose(kib << 10, false));
            assert_eq!(chosen.map(String::from), ["broadcast_sum", "gather_sum", "auto"]);
            let chosen = [1, 4].map(|kib| table.choose(kib << 10, true));
            assert_eq!(chosen.map(String::from), ["two_shot", "ring"]);
        }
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
        assert!(refusal("\"version\": 1", "\"version\": 2").contains("version is 2"));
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
        assert_eq!(written, serde_json::json!({"version": 1, "note": 7, "tables": tables}));
    }

    #[test]
    fn the_smallest_rule_that_fits_decides_and_the_largest_covers_the_rest() {
        let rule = |up_to_bytes, name| Rule { up_to_bytes, algorithm: AlgorithmName::new(name) };
        let table = Table {
            ordinary: vec![rule(100, "large"), rule(10, "small"), rule(50, "medium")],
            ..Table::default()
        };
        let chosen = [10, 11, 51, 1000].map(|bytes| table.choose(bytes, false));
        assert_eq!(chosen.map(String::from), ["small", "medium", "large", "large"]);
        assert_eq!(table.choose(10, true), AlgorithmName::AUTO);
    }
}
