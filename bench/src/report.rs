//! Markdown tables, and the ratios that are held to targets.

use std::fmt;

/// A table that prints each row as soon as it is measured, and nothing if it has no rows.
pub(crate) struct Table {
    heading: Option<String>,
}

impl Table {
    pub(crate) fn new(title: &str, caption: &str, columns: &[&str]) -> Self {
        let (names, rule) = (columns.join(" | "), "--:|".repeat(columns.len()));
        let heading = format!("\n### {title}\n\n{caption}\n\n| Case | {names} |\n|---|{rule}");
        Self { heading: Some(heading) }
    }

    pub(crate) fn row(&mut self, case: &str, cells: &[String]) {
        if let Some(heading) = self.heading.take() {
            println!("{heading}");
        }
        println!("| {case} | {} |", cells.join(" | "));
    }
}

/// A count with its noun, such as "1 key" or "100,000 keys".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
pub(crate) fn grouped(number: usize) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// What a ratio must be.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "≥ {bound}x"),
            Self::AtMost(bound) => write!(f, "≤ {bound}x"),
        }
    }
}

struct Score {
    name: String,
    ratio: f64,
    target: Target,
}

impl Score {
    /// Below 1 for a miss.
    fn margin(&self) -> f64 {
        match self.target {
            Target::AtLeast(bound) => self.ratio / bound,
            Target::AtMost(bound) => bound / self.ratio,
        }
    }

    fn is_met(&self) -> bool {
        self.margin() >= 1.0
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:.2}x, target {}", self.name, self.ratio, self.target)
    }
}

/// Every ratio of a run, beside its target.
#[derive(Default)]
pub(crate) struct Scorecard {
    scores: Vec<Score>,
}

impl Scorecard {
    /// Holds a ratio to its target, and returns both as a table's cell.
    pub(crate) fn hold(&mut self, case: &str, figure: &str, ratio: f64, target: Target) -> String {
        let score = Score { name: format!("{case}: {figure}"), ratio, target };
        let verdict = if score.is_met() { "" } else { ", missed" };
        self.scores.push(score);
        let decimals = if ratio < 0.01 { 4 } else { 2 };
        format!("{ratio:.decimals$}x ({target}{verdict})")
    }

    pub(crate) fn passed(&self) -> bool {
        self.scores.iter().all(Score::is_met)
    }

    /// Prints the misses, and last the ratio that stands worst against its target.
    pub(crate) fn print(&self) {
        let Some(worst) = self.scores.iter().min_by(|a, b| a.margin().total_cmp(&b.margin()))
        else {
            return;
        };
        let missed: Vec<_> = self.scores.iter().filter(|score| !score.is_met()).collect();
        println!("\nMet {} of {} targets.", self.scores.len() - missed.len(), self.scores.len());
        for score in missed {
            println!("- Missed {score}");
        }
        println!("\nWorst ratio: {worst}");
    }
}
