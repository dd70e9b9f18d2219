//! Finds the table for this hardware.

use rsccl_core::{TUNING_VERSION, Table, Tuning};
use std::path::PathBuf;

/// `RSCCL_TUNING_FILE`, or else a file in the user's cache.
pub fn tuning_file() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("RSCCL_TUNING_FILE").or_else(|| Some(cache()?.join("rsccl/tuning.json")))
}

/// The saved tables. A bad file costs speed at most, so it is reported and does not stop the job.
pub fn load() -> Vec<Table> {
    let Some(path) = tuning_file().filter(|path| path.exists()) else { return Vec::new() };
    let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).unwrap_or_else(|reason| {
        tracing::warn!("ignoring {}: {reason}; `rsccl tune` writes a new one", path.display());
        Vec::new()
    })
}

fn parse(text: &str) -> Result<Vec<Table>, String> {
    let text = text.trim_start_matches('\u{feff}');
    let value: serde_json::Value = serde_json::from_str(text).map_err(|e| e.to_string())?;
    if value["version"] != TUNING_VERSION {
        let version = &value["version"];
        return Err(format!("its version is {version}, and this rsccl reads {TUNING_VERSION}"));
    }
    serde_json::from_str(text).map(|tuning: Tuning| tuning.tables).map_err(|e| e.to_string())
}

#[cfg(test)]
mod tests {
    use super::parse;
    use rsccl_core::Algorithm;

    const VERSION_1: &str = r#"{"version": 1, "tables": [{"hardware": "2 ranks", "peer_memory": [],
        "ordinary": [{"up_to_bytes": 1024, "algorithm": "two_shot", "microseconds": 4.2}]}]}"#;

    #[test]
    fn version_1_is_read_however_an_editor_saved_it() {
        for text in [VERSION_1.to_owned(), format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))] {
            assert_eq!(parse(&text).unwrap()[0].choose(8, false), Algorithm::TwoShot);
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        assert!(parse(&VERSION_1.replace(": 1,", ": 2,")).unwrap_err().contains("version is 2"));
        assert!(parse(&VERSION_1.replace("two_shot", "fast")).unwrap_err().contains("`fast`"));
    }
}
