//! Puts requests in order of time: each log within a window, and then all logs together.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::Duration;

use anyhow::Result;

use super::log_line::{Entry, SkipReason};
use super::skipped::Skipped;
use super::source::Source;
use super::timeline::timestamp;

/// Past this many bytes, a log holds back only what its disorder so far calls for. A whole window
/// of a very busy log would take much memory, most often for nothing.
const HELD_FREELY: usize = 32 << 20;
const MOST_HELD: usize = 192 << 20;

/// About how many bytes a held line takes.
fn weight(entry: &Entry) -> usize {
    let details = entry.details.iter().map(|detail| size_of_val(detail) + detail.1.len());
    size_of::<Entry>() + entry.method.len() + entry.target.len() + details.sum::<usize>()
}

/// The lines that one log holds back, to give them out in order.
#[derive(Default)]
struct Held {
    /// Most lines come in order, and a queue is all that they need.
    in_order: VecDeque<Entry>,
    /// By time and line. Each came after every line of `in_order` that has the same time.
    stragglers: BTreeMap<(u64, u64), Entry>,
    held_bytes: usize,
    window: u64,
    /// The furthest step back in time from one line to the next, of those within the window.
    disorder: u64,
    /// The time of the line read last, rather than the latest of all: one wild date must not make
    /// the rest of a log late.
    reading_at: u64,
}

impl Held {
    /// The time of the next request, after reading as far ahead as the window asks.
    fn next_time(&mut self, source: &mut Source, now: u64) -> Result<Option<u64>> {
        loop {
            let queued = self.in_order.front().map(|entry| entry.time);
            let straggler = self.stragglers.first_key_value().map(|((time, _), _)| *time);
            let earliest = queued.into_iter().chain(straggler).min();
            let is_older =
                |age| earliest.is_some_and(|it| self.reading_at.saturating_sub(it) > age);
            let is_due = match self.held_bytes {
                ..HELD_FREELY => is_older(self.window),
                HELD_FREELY..MOST_HELD if self.disorder > 0 => {
                    is_older(self.window.min(2 * self.disorder))
                }
                _ => true,
            };
            if is_due {
                return Ok(earliest);
            }
            let Some((line, entry)) = source.next()? else {
                self.reading_at = u64::MAX;
                return Ok(earliest);
            };
            self.hold(line, entry, now, &mut source.skipped);
        }
    }

    fn hold(&mut self, line: u64, entry: Entry, now: u64, skipped: &mut Skipped) {
        let step_back = self.reading_at.saturating_sub(entry.time);
        if step_back <= self.window {
            self.disorder = self.disorder.max(step_back);
        }
        if entry.time < now {
            let Entry { time, address, method, target, .. } = entry;
            // The target is unescaped, so its query may hold the quote at which a line's would end.
            let path = target.split('?').next().unwrap_or_default();
            let text = || format!("{} {address} {method} {path}", timestamp(time)).into();
            return skipped.add(SkipReason::Late, line, text);
        }
        self.reading_at = entry.time;
        self.held_bytes += weight(&entry);
        // A straggler is earlier than the back of the queue, so the queue never empties before it.
        if self.in_order.back().is_none_or(|last| last.time <= entry.time) {
            self.in_order.push_back(entry);
        } else {
            self.stragglers.insert((entry.time, line), entry);
        }
    }

    fn release(&mut self, time: u64) -> Option<Entry> {
        (self.in_order.pop_front_if(|entry| entry.time == time))
            .or_else(|| self.stragglers.pop_first().map(|(_, entry)| entry))
            .inspect(|entry| self.held_bytes -= weight(entry))
    }
}

/// All the logs as one, whether they follow each other or cover the same hours.
pub(super) struct Merged {
    logs: Vec<Option<(Source, Held)>>,
    /// A time that each log's next request is not before, with the log's position.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    /// The time of the last request given out. A line from before it comes too late.
    now: u64,
    pub(super) skipped: Skipped,
}

impl Merged {
    pub(super) fn new(sources: Vec<Source>, window: Duration) -> Self {
        let window = window.as_micros().try_into().unwrap_or(u64::MAX);
        // A log is read no further until the replay comes near its start.
        let starts = sources.iter().map(|source| source.earliest_ahead().saturating_sub(window));
        let due = starts.zip(0..).map(Reverse).collect();
        let log = |source| Some((source, Held { window, ..Held::default() }));
        let logs = sources.into_iter().map(log).collect();
        Self { logs, due, now: 0, skipped: Skipped::default() }
    }

    pub(super) fn next(&mut self) -> Result<Option<Entry>> {
        while let Some(mut soonest) = self.due.peek_mut() {
            let Reverse((due, position)) = *soonest;
            let (log, held) =
                self.logs[position].as_mut().expect("a log that is due has not ended");
            match held.next_time(log, self.now)? {
                Some(time) if time > due => soonest.0.0 = time,
                Some(time) => {
                    self.now = time;
                    return Ok(held.release(time));
                }
                None => {
                    let Source { name, skipped, .. } = log;
                    self.skipped
                        .absorb(std::mem::take(skipped), |sample| sample.file.clone_from(name));
                    self.logs[position] = None;
                    PeekMut::pop(soonest);
                }
            }
        }
        Ok(None)
    }
}
