//! Logs on standard error, as text or JSON.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::line_writer::LineWriter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn install(format: Format, level: LevelFilter) -> io::Result<()> {
    let writer = LineWriter::to_stream("events", io::stderr())?;
    // The debug logs of HTTP libraries can hold request headers, and so credentials.
    let filter =
        Targets::new().with_target("dripgate", level).with_default(level.min(LevelFilter::WARN));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(move || writer.clone())
        .with_target(false)
        .log_internal_errors(false);
    let logs = tracing_subscriber::registry().with(filter);
    match format {
        Format::Text => logs.with(lines.with_ansi(io::stderr().is_terminal())).init(),
        Format::Json => logs.with(lines.json().flatten_event(true)).init(),
    }
    Ok(())
}

/// `tracing::warn!`, a few times in ten seconds at most, so that clients cannot flood the log.
macro_rules! warn_throttled {
    ($($event:tt)*) => {{
        static THROTTLE: dripgate::internal::LogThrottle = dripgate::internal::LogThrottle::new();
        if let Some(suppressed) = THROTTLE.admit(std::time::SystemTime::now()) {
            tracing::warn!(suppressed = (suppressed > 0).then_some(suppressed), $($event)*);
        }
    }};
}
pub(crate) use warn_throttled;
