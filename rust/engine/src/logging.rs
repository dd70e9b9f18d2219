//! Sends the engine's log to standard error, one line an event.

use std::fmt;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

struct LogFormat;

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(writer, "[rsccl {}] ", event.metadata().level())?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Starts that, at the level of `RSCCL_LOG`.
pub fn start_logging() -> rsccl_core::Result<()> {
    let logger = tracing_subscriber::fmt().with_max_level(crate::settings::log_level()?);
    // It fails only if it has been started before.
    let _ = logger.with_writer(|| rsccl_os::stderr::Stderr).event_format(LogFormat).try_init();
    Ok(())
}
