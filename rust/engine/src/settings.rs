//! The environment variables that the engine reads.

use crate::method::Method;
use rsccl_core::{Error, Result};
use strum::VariantArray;
use tracing::level_filters::LevelFilter;

/// The value that the first of `names` to be set chooses among `choices`.
fn choice<T: Copy>(names: &[&str], choices: &[(&str, T)]) -> Result<Option<T>> {
    let given = names.iter().find_map(|name| {
        let value = std::env::var_os(name)?.to_string_lossy().trim().to_lowercase();
        (!value.is_empty()).then_some((name, value))
    });
    let Some((name, value)) = given else { return Ok(None) };
    let chosen = choices.iter().find(|(text, _)| *text == value).ok_or_else(|| {
        let valid: Vec<_> = choices.iter().map(|(text, _)| *text).collect();
        Error::invalid(format_args!("{name}={value} is not valid; use one of {}", valid.join(", ")))
    })?;
    Ok(Some(chosen.1))
}

/// The level that `RSCCL_LOG` asks for.
pub fn log_level() -> Result<LevelFilter> {
    let levels = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
    ];
    Ok(choice(&["RSCCL_LOG"], &levels)?.unwrap_or(LevelFilter::WARN))
}

/// The algorithm that `RSCCL_ALGO` asks for. A lossy one must be asked for call by call.
pub fn default_method() -> Result<Method> {
    let exact = Method::all().iter().filter(|(_, method)| !method.codec.is_lossy());
    let choices: Vec<_> = exact.copied().collect();
    Ok(choice(&["RSCCL_ALGO"], &choices)?.unwrap_or_default())
}

/// What the program has `given`, or else what the variable `name` asks for.
pub fn or_variable<T>(given: Option<T>, name: &str) -> Result<T>
where
    T: VariantArray + Copy + Default + Into<&'static str>,
{
    let choices: Vec<_> = T::VARIANTS.iter().map(|value| ((*value).into(), *value)).collect();
    given.map_or_else(|| Ok(choice(&[name], &choices)?.unwrap_or_default()), Ok)
}

/// What becomes of kernels that are still running when their group fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StuckWork {
    Leave,
    Abort,
    /// Aborted kernels leave garbage that the program could go on to read or save.
    EndProcess,
}

/// Torch's switches for failures on the GPU, with the meanings that they have for its own backend.
#[derive(Clone, Copy, Debug)]
pub struct GpuPolicy {
    pub stuck_work: StuckWork,
    /// Waits block the thread, not only the stream.
    pub blocking_wait: bool,
}

impl GpuPolicy {
    pub fn new(leaves_stuck_work: bool) -> Result<Self> {
        use StuckWork::*;
        if leaves_stuck_work {
            return Ok(Self { stuck_work: Leave, blocking_wait: false });
        }
        let yes = ["1", "y", "yes", "t", "true"].map(|text| (text, true));
        let no = ["0", "n", "no", "f", "false"].map(|text| (text, false));
        let blocking = ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"];
        let blocking_wait = choice(&blocking, &[yes, no].concat())?.unwrap_or(false);
        let handling = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"];
        let modes = [("0", Leave), ("1", EndProcess), ("2", Abort), ("3", EndProcess)];
        let stuck_work = choice(&handling, &modes)?.unwrap_or(EndProcess);
        Ok(Self { stuck_work: if blocking_wait { Abort } else { stuck_work }, blocking_wait })
    }
}
