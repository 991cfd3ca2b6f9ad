//! Logs on standard error, as text or JSON.

use std::io::{self, IsTerminal};
use std::sync::Mutex;
use std::time::{Duration, Instant};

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

/// When one place last logged, so that clients cannot flood the log through it.
pub(crate) struct LogThrottle(pub(crate) Mutex<Option<Instant>>);

impl LogThrottle {
    const PAUSE: Duration = Duration::from_secs(10);

    pub(crate) fn is_due(&self) -> bool {
        let Ok(mut last) = self.0.try_lock() else { return false };
        let due = last.is_none_or(|last| last.elapsed() >= Self::PAUSE);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}

/// `tracing::warn!`, at most once in ten seconds for each place that uses it.
macro_rules! warn_throttled {
    ($($event:tt)*) => {{
        use $crate::logging::LogThrottle;
        static PLACE: LogThrottle = LogThrottle(std::sync::Mutex::new(None));
        if PLACE.is_due() {
            tracing::warn!($($event)*);
        }
    }};
}
pub(crate) use warn_throttled;
