//! Requests and refusals over time, in a bounded number of slices that widen as the log goes on.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

const MOST_SLICES: u64 = 60;
/// Each divides the next, so slices merge exactly. Beyond a day they double.
const ROUND_SECONDS: [u64; 13] =
    [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400];
const MICROS_PER_SECOND: u64 = 1_000_000;

pub(super) fn timestamp(micros: u64) -> Timestamp {
    Timestamp::from_microsecond(micros as i64).expect("the parser admits only plausible times")
}

/// The stretch of time that a replay has covered so far, in microseconds.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) first: u64,
    pub(super) last: u64,
    step: u64,
}

impl Span {
    pub(super) fn at(time: u64) -> Self {
        Self { first: time, last: time, step: MICROS_PER_SECOND }
    }

    pub(super) fn extend_to(&mut self, time: u64) {
        self.last = time;
        while self.last / self.step - self.first / self.step >= MOST_SLICES {
            let mut steps = ROUND_SECONDS.iter().map(|seconds| seconds * MICROS_PER_SECOND);
            self.step = steps.find(|step| *step > self.step).unwrap_or(2 * self.step);
        }
    }

    pub(super) fn step(&self) -> Duration {
        Duration::from_micros(self.step)
    }

    fn slice_start(&self, time: u64) -> u64 {
        time - time % self.step
    }
}

#[derive(Serialize)]
pub(super) struct Slice {
    pub(super) start: Timestamp,
    pub(super) requests: u64,
    pub(super) refused: u64,
}

/// The start, the requests and the refusals of each slice that has any. Older slices may be
/// narrower than the span's, which adds at most [`MOST_SLICES`] for each width.
#[derive(Default)]
pub(super) struct Timeline(Vec<(u64, u64, u64)>);

impl Timeline {
    /// Counts a request at the end of `span`.
    pub(super) fn count(&mut self, span: &Span, is_refused: bool) {
        match self.0.last_mut() {
            Some((start, requests, refused))
                if span.last < span.slice_start(*start) + span.step =>
            {
                *requests += 1;
                *refused += u64::from(is_refused);
            }
            _ => self.0.push((span.slice_start(span.last), 1, is_refused.into())),
        }
    }

    /// Every slice of the span, empty ones too.
    pub(super) fn slices(&self, span: &Span) -> Vec<Slice> {
        let first = span.slice_start(span.first);
        let empty = |start| Slice { start: timestamp(start), requests: 0, refused: 0 };
        let mut slices = Vec::from_iter((first..=span.last).step_by(span.step as usize).map(empty));
        for (start, requests, refused) in &self.0 {
            let slice = &mut slices[((start - first) / span.step) as usize];
            slice.requests += requests;
            slice.refused += refused;
        }
        slices
    }
}
