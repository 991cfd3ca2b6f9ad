//! The cases of the `redis` suite, and their targets.

use std::time::Duration;

use super::Callers;
use crate::report::Target::{self, AtLeast, AtMost};
use crate::report::counted;
use crate::traffic::Shape;

pub(super) const ADDED_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Topology {
    Standalone,
    /// Standalone, behind a proxy that adds [`ADDED_DELAY`] to each round trip.
    Distant,
    Cluster,
}

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) topology: Topology,
    pub(super) callers: Callers,
    pub(super) keys: usize,
    pub(super) limits: usize,
    pub(super) shape: Shape,
}

pub(super) struct Targets {
    pub(super) speed: Option<Target>,
    pub(super) p50_against_script: Option<Target>,
    pub(super) p99: Option<Target>,
}

const USUAL: Case = Case {
    topology: Topology::Standalone,
    callers: Callers::Tasks(100),
    keys: 100,
    limits: 1,
    shape: Shape::Plain,
};

pub(super) fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    let topologies = [Topology::Standalone, Topology::Cluster];
    for topology in topologies {
        for keys in [1, 10, 50, 100, 100_000] {
            cases.extend([1, 3].map(|limits| Case { topology, keys, limits, ..USUAL }));
        }
    }
    let variations = [
        Case { callers: Callers::Tasks(1), ..USUAL },
        Case { callers: Callers::Threads(100), keys: 1, ..USUAL },
        Case { callers: Callers::Threads(100), ..USUAL },
        Case { callers: Callers::Processes { count: 4, tasks: 25 }, keys: 1, ..USUAL },
        Case { shape: Shape::Zipf, keys: 10_000, ..USUAL },
        Case { shape: Shape::MostlyRefused, ..USUAL },
        Case { shape: Shape::VariedLengths, keys: 73, limits: 2, ..USUAL },
    ];
    for variation in variations {
        cases.extend(topologies.map(|topology| Case { topology, ..variation }));
    }
    cases.extend([1, 100].map(|keys| Case { topology: Topology::Distant, keys, ..USUAL }));
    cases
}

impl Case {
    pub(super) fn name(&self) -> String {
        let topology = match self.topology {
            Topology::Standalone => "Standalone",
            Topology::Distant => "Standalone, 1 ms away",
            Topology::Cluster => "Cluster",
        };
        let callers = match self.callers {
            Callers::Tasks(count) => counted(count, "caller"),
            Callers::Threads(count) => counted(count, "thread"),
            Callers::Processes { count, .. } => format!("{count} processes"),
        };
        let (keys, limits) = (counted(self.keys, "key"), counted(self.limits, "limit"));
        format!("{topology}, {callers}, {keys}, {limits}{}", self.shape.suffix())
    }

    /// `None` unless it is one of the Cluster's usual cases.
    pub(super) fn chart_label(&self) -> Option<String> {
        let is_usual = matches!(self.callers, Callers::Tasks(100)) && self.shape == Shape::Plain;
        (is_usual && self.topology == Topology::Cluster)
            .then(|| format!("{}, {}", counted(self.keys, "key"), counted(self.limits, "limit")))
    }

    pub(super) fn targets(&self) -> Targets {
        let speed =
            |ratio| Targets { speed: Some(AtLeast(ratio)), p50_against_script: None, p99: None };
        match self.callers {
            _ if self.topology == Topology::Distant => speed(1.0),
            _ if self.keys > 100 => speed(1.5),
            Callers::Tasks(1) => {
                Targets { speed: None, p50_against_script: Some(AtMost(1.1)), p99: None }
            }
            Callers::Tasks(_) => {
                Targets { p99: Some(AtMost(1.0)), ..speed(if self.keys == 1 { 5.0 } else { 2.0 }) }
            }
            Callers::Threads(_) | Callers::Processes { .. } => speed(2.0),
        }
    }
}
