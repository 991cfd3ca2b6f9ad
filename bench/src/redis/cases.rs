//! The cases of the `redis` suite, and their targets.

use std::time::Duration;

use super::load::Callers;
use super::work::Work;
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
    pub(super) work: Work,
    pub(super) shape: Shape,
}

#[derive(Default)]
pub(super) struct Targets {
    pub(super) speed: Option<Target>,
    pub(super) p50_against_script: Option<Target>,
    pub(super) p99: Option<Target>,
    pub(super) cpu_against_script: Option<Target>,
}

const USUAL: Case = Case {
    topology: Topology::Standalone,
    callers: Callers::Tasks(100),
    keys: 100,
    work: Work::Limits(1),
    shape: Shape::Plain,
};

/// The kinds of work whose geometric mean is held to a target.
const WORKS: [Work; 5] =
    [Work::Limits(1), Work::TwoRules, Work::FixedWindow, Work::SlidingCounter, Work::SlidingLog];

pub(super) fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    let topologies = [Topology::Standalone, Topology::Cluster];
    for topology in topologies {
        for keys in [1, 10, 50, 100, 100_000] {
            cases.extend([1, 3].map(|limits| Case {
                topology,
                keys,
                work: Work::Limits(limits),
                ..USUAL
            }));
        }
    }
    for work in WORKS.into_iter().skip(1).chain([Work::SharedRule, Work::Settle, Work::Quota]) {
        for topology in topologies {
            let counts =
                [1, 100, 100_000].into_iter().filter(|&keys| keys > 1 || WORKS.contains(&work));
            cases.extend(counts.map(|keys| Case { topology, keys, work, ..USUAL }));
        }
    }
    let variations = [
        Case { callers: Callers::Tasks(1), ..USUAL },
        Case { callers: Callers::Threads(100), keys: 1, ..USUAL },
        Case { callers: Callers::Threads(100), ..USUAL },
        Case { callers: Callers::Processes { count: 4, tasks: 25 }, keys: 1, ..USUAL },
        Case { shape: Shape::Zipf, keys: 10_000, ..USUAL },
        Case { shape: Shape::MostlyRefused, ..USUAL },
        Case { shape: Shape::VariedLengths, keys: 73, work: Work::Limits(2), ..USUAL },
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
        let (keys, work) = (counted(self.keys, "key"), self.work.name());
        format!("{topology}, {callers}, {keys}, {work}{}", self.shape.suffix())
    }

    fn is_usual(&self) -> bool {
        matches!(self.callers, Callers::Tasks(100))
            && self.shape == Shape::Plain
            && self.topology != Topology::Distant
    }

    /// Whether it counts toward the geometric mean.
    pub(super) fn is_in_mean(&self) -> bool {
        self.is_usual() && WORKS.contains(&self.work) && [1, 100, 100_000].contains(&self.keys)
    }

    /// `None` unless it is one of the Cluster's usual cases of token buckets.
    pub(super) fn chart_label(&self) -> Option<String> {
        (self.is_usual()
            && self.topology == Topology::Cluster
            && matches!(self.work, Work::Limits(_)))
        .then(|| format!("{}, {}", counted(self.keys, "key"), self.work.name()))
    }

    pub(super) fn targets(&self) -> Targets {
        let is_cluster = self.topology == Topology::Cluster;
        let speed = match (self.work, self.callers) {
            (Work::FixedWindow, _) if is_cluster && self.keys > 1 => 0.8,
            (Work::Settle | Work::Quota, _) if !is_cluster => 1.5,
            (Work::Limits(_), _) if self.topology == Topology::Distant => 1.0,
            (Work::Limits(_), _) if self.shape == Shape::MostlyRefused => 5.0,
            (Work::Limits(_), _) if self.keys > 100 => 1.5,
            (Work::Limits(_), Callers::Tasks(1)) => {
                return Targets { p50_against_script: Some(AtMost(1.1)), ..Targets::default() };
            }
            (Work::Limits(_), Callers::Tasks(_)) if self.keys == 1 => 5.0,
            (Work::Limits(_), _) => 2.0,
            _ => 1.0,
        };
        let is_small = self.keys <= 100 && self.topology != Topology::Distant;
        let has_p99 =
            is_small && matches!((self.work, self.callers), (Work::Limits(_), Callers::Tasks(_)));
        Targets {
            speed: Some(AtLeast(speed)),
            p50_against_script: None,
            p99: has_p99.then_some(AtMost(1.0)),
            cpu_against_script: (self.is_in_mean() && !is_cluster).then_some(AtMost(0.7)),
        }
    }
}
