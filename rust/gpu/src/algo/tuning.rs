//! Finds the tuning table for this hardware.

use super::registry::algorithm_names;
use crate::bootstrap::LocalTopology;
use crate::device::user_cache;
use rsccl_core::{AlgorithmName, Codec, Rule, Table, Tuning};
use std::path::PathBuf;

/// `RSCCL_TUNING_FILE`, or else a file in the user's cache.
pub fn tuning_file() -> Option<PathBuf> {
    rsccl_os::path::from_env("RSCCL_TUNING_FILE")
        .or_else(|| Some(user_cache()?.join("tuning.json")))
}

/// A bad file costs speed at most, so it is reported and does not stop the job.
pub fn load(local: &LocalTopology) -> Option<Table> {
    let path = tuning_file().filter(|path| path.exists())?;
    let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
    let tables = text.and_then(|text| parse(&text)).inspect_err(|reason| {
        tracing::warn!("ignoring {}: {reason}; `rsccl tune` writes a new one", path.display());
    });
    let (tables, hardware) = (tables.ok()?, &local.hardware);
    let find = |name| tables.iter().find(|table| table.is_for(name)).cloned();
    let table = find(hardware).or_else(|| find(&local.very_gpus));
    if table.is_none() {
        tracing::info!("{} has no table for {hardware:?}", path.display());
    }
    table
}

fn parse(text: &str) -> Result<Vec<Table>, String> {
    let mut tables = Tuning::parse(text).map_err(|error| error.message)?.tables;
    tables.iter_mut().flat_map(Table::rules_mut).try_for_each(resolve)?;
    Ok(tables)
}

/// Gives the rule its algorithm's own name. A table never makes a call lossy, whatever it says.
fn resolve(rule: &mut Rule) -> Result<(), String> {
    let word = rule.algorithm.as_str();
    let known = algorithm_names().into_iter().find(|(known, _)| *known == word);
    let is_lossy = word.parse().is_ok_and(Codec::is_lossy);
    let name = known.map(|(_, name)| name).or(is_lossy.then_some(AlgorithmName::AUTO));
    rule.algorithm = name.ok_or_else(|| format!("no algorithm is called `{word}`"))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::parse;

    const VERSION_1: &str = r#"{"version": 1, "tables": [{"hardware": "2 ranks", "peer_memory": [],
        "ordinary": [{"up_to_bytes": 1024, "algorithm": "two_shot", "microseconds": 4.2}]}]}"#;

    fn choice(text: &str) -> String {
        parse(text).unwrap()[0].choose(rsccl_core::Kind::AllReduce, 8, false).into()
    }

    #[test]
    fn an_alias_is_followed_and_a_lossy_codec_is_not() {
        assert_eq!(choice(&VERSION_1.replace("two_shot", "one_shot")), "gather_sum");
        assert_eq!(choice(&VERSION_1.replace("two_shot", "int4")), "auto");
    }

    #[test]
    fn an_unknown_algorithm_is_refused_by_name() {
        assert!(parse(&VERSION_1.replace("two_shot", "fast")).unwrap_err().contains("`fast`"));
    }
}
