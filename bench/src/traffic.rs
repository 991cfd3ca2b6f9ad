//! Which keys are called, in which order, and under which limits. All of it is seeded, so every
//! contender gets the same work.

use std::iter;
use std::time::Duration;

use dripgate::{DAY, HOUR, Limit, MINUTE, Policy};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// Longer than any cache can predict, and than most rounds get through.
const ORDER_LENGTH: usize = 1 << 21;

/// How a case differs from evenly spread, admitted calls on short keys.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Shape {
    Plain,
    /// The n-th key is called 1/n as often as the first.
    Zipf,
    /// Every bucket is exhausted after ten calls.
    MostlyRefused,
    /// Keys are 8 to 100 bytes long.
    VariedLengths,
}

/// One greedy token bucket, in terms that every contender can enforce.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub(crate) capacity: u64,
    pub(crate) refill: u64,
    pub(crate) period: Duration,
}

impl Shape {
    /// What it adds to a case's name.
    pub(crate) fn suffix(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Zipf => ", Zipf",
            Self::MostlyRefused => ", mostly refused",
            Self::VariedLengths => ", varied key lengths",
        }
    }

    pub(crate) fn keys(self, count: usize) -> Vec<String> {
        let mut random = Rng::with_seed(1);
        let key = |index| match self {
            Self::VariedLengths => format!("{index:x>width$}", width = random.usize(8..=100)),
            _ => format!("user-{index}"),
        };
        (0..count).map(key).collect()
    }

    /// Indexes into `count` keys, in the order in which to call them.
    pub(crate) fn order(self, count: usize) -> Vec<u32> {
        let mut random = Rng::with_seed(2);
        let length = ORDER_LENGTH.min(count * 100);
        if self != Self::Zipf {
            return iter::repeat_with(|| random.u32(..count as u32)).take(length).collect();
        }
        let running_sum = |sum: &mut f64, rank| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        };
        let sums: Vec<f64> = (1..=count).scan(0.0, running_sum).collect();
        let draw = || {
            let point = random.f64() * sums[count - 1];
            sums.partition_point(|&sum| sum < point) as u32
        };
        iter::repeat_with(draw).take(length).collect()
    }

    /// Up to three limits. They refill slowly, so that a bucket stays stored between its calls.
    pub(crate) fn allowances(self, count: usize) -> Vec<Allowance> {
        let capacity = if self == Self::MostlyRefused { 10 } else { 1_000_000_000 };
        let refills = [(10, MINUTE), (500, HOUR), (10_000, DAY)];
        let allowance = |&(refill, period)| Allowance { capacity, refill, period };
        refills[..count].iter().map(allowance).collect()
    }

    /// Panics unless a contender did the work that the case stands for.
    pub(crate) fn verify(self, calls: usize, admitted: usize) {
        if self == Self::MostlyRefused {
            assert!(admitted * 2 < calls, "{admitted} of {calls} calls passed; few should");
        } else {
            assert_eq!(admitted, calls, "every call should pass");
        }
    }

    /// How many calls each key gets before the timing starts.
    pub(crate) fn warm_up_calls(self) -> usize {
        if self == Self::MostlyRefused { 10 } else { 1 }
    }
}

/// Dripgate's form of these limits.
pub(crate) fn policy(allowances: &[Allowance]) -> Policy {
    let limits = allowances.iter().zip(["minute", "hour", "day"]).map(|(it, name)| {
        Limit::token_bucket(name).capacity(it.capacity).refill_greedy(it.refill, it.period)
    });
    Policy::new("bench", limits).expect("the limits are valid")
}
