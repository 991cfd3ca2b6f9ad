//! What to run, for how long, and how rounds become one figure.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the cases whose names have all these comma-separated parts, such as
    /// "cluster, 1 key". Repeat it to run more
    #[arg(long, value_name = "PARTS")]
    only: Vec<String>,
    /// How many rounds each median is taken over
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// How long each contender runs in a round
    #[arg(long, default_value = "300ms", value_parser = dripgate::parse_period)]
    duration: Duration,
    /// Run each case for a moment and with few keys, only to show that it works
    #[arg(long, conflicts_with_all = ["rounds", "duration"])]
    pub(crate) smoke: bool,
    /// Draw the `redis` suite's Cluster comparison in this SVG file
    #[arg(long, value_name = "FILE")]
    pub(crate) chart: Option<PathBuf>,
    #[arg(skip)]
    selected_any: Cell<bool>,
}

impl Options {
    /// Whether to run the case with this name, whose parts are separated by ", ".
    pub(crate) fn selects(&self, name: &str) -> bool {
        let has = |wanted: &str| name.split(", ").any(|it| it.eq_ignore_ascii_case(wanted.trim()));
        let selected = self.only.is_empty() || self.only.iter().any(|it| it.split(", ").all(has));
        self.selected_any.set(self.selected_any.get() || selected);
        selected
    }

    pub(crate) fn selected_any(&self) -> bool {
        self.selected_any.get()
    }

    pub(crate) fn duration(&self) -> Duration {
        if self.smoke { Duration::from_millis(10) } else { self.duration }
    }

    /// How many keys or entries to use for a case that calls for `size`.
    pub(crate) fn size(&self, size: usize) -> usize {
        if self.smoke { size.min(200) } else { size }
    }

    /// Measures `N` contenders in turn, round after round, and returns each one's rounds. Every
    /// round starts with the next contender, so that none always follows the same one.
    pub(crate) fn alternate<T, const N: usize>(
        &self,
        mut measure: impl FnMut(usize) -> T,
    ) -> [Rounds<T>; N] {
        let mut results = [(); N].map(|()| Rounds(Vec::new()));
        for round in 0..if self.smoke { 1 } else { self.rounds.get() } {
            for contender in (round..round + N).map(|turn| turn % N) {
                results[contender].0.push(measure(contender));
            }
        }
        results
    }
}

/// One contender's measurements.
pub(crate) struct Rounds<T>(Vec<T>);

impl<T> Rounds<T> {
    pub(crate) fn median(&self, figure: impl Fn(&T) -> f64) -> f64 {
        let mut figures: Vec<f64> = self.0.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
    }
}
