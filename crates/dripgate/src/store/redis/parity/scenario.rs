//! Seeded policies and calls.

use std::time::Duration;

use fastrand::Rng;

use super::Reference;
use crate::algorithm::SLOT_LEASE;
use crate::calendar::Calendar;
use crate::engine::claim::{Rank, UNRANKED, rank_at};
use crate::engine::{Operation, Outcome, Turn};
use crate::key::Key;
use crate::limit::Limit;
use crate::policy::{Policy, PolicyBuilder};
use crate::time::Micros;

const ROUNDS: usize = 40;

pub(super) type OwnedStep = (Policy, Key, Operation);

/// Calls that are made at one instant.
pub(super) struct Round {
    pub(super) now: Micros,
    pub(super) calls: Vec<Vec<OwnedStep>>,
}

pub(super) struct Generator {
    rng: Rng,
    /// The order of magnitude of sizes, and of periods.
    size: u64,
    period: Micros,
    has_calendars: bool,
    steps_back: bool,
    /// Whether it also makes the calls that only the general script serves.
    has_rare_calls: bool,
    /// Whether its policies may have bans, and limits that a uniform script does not serve.
    pub(super) has_options: bool,
    reference: Reference,
    now: Micros,
    charges: Vec<(OwnedStep, Outcome)>,
}

impl Generator {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            size: [3, 10, 10, 200, 1_000_000, 1_000_000_000_000][rng.usize(..6)],
            period: [2_000, 1_000_000, 86_400_000_000, 31_622_400_000_000][rng.usize(..4)],
            has_calendars: rng.u8(..4) == 0,
            steps_back: rng.u8(..4) == 0,
            has_rare_calls: true,
            has_options: true,
            reference: Reference::default(),
            now: 1_800_000_000_000_000 + rng.u64(..1_000_000_000_000),
            charges: Vec::new(),
            rng,
        }
    }

    pub(super) fn keeping_to_usual_calls(self) -> Self {
        Self { has_rare_calls: false, steps_back: false, ..self }
    }

    /// The name and the algorithm follow from `family`, so that versions of a policy overlap.
    fn limit(&mut self, family: u8) -> Limit {
        let (rng, name) = (&mut self.rng, format!("limit-{family}"));
        let (count, capacity) = (rng.u64(1..=self.size), rng.u64(1..=self.size));
        let period = if rng.bool() { self.period } else { rng.u64(self.period / 2..=self.period) };
        let period = Duration::from_micros(period);
        let bucket = Limit::token_bucket(&name).capacity(capacity).refill_greedy(count, period);
        let limit = match (family % 5, if self.has_options { rng.u8(..4) } else { 3 }) {
            (0, 0) => bucket.refill_intervally(count, period),
            (0, 1) => bucket.initial_tokens(rng.u64(..=capacity)),
            (0, _) => bucket,
            (1, variant @ 0..3) if self.has_calendars => {
                let unit = [Calendar::Day, Calendar::Week, Calendar::Month][usize::from(variant)];
                Limit::calendar_window(name, count, unit, "America/New_York")
            }
            (1, _) => Limit::fixed_window(name, count, period),
            (2, _) => Limit::sliding_log(name, count.min(100_000), period),
            (3, _) => Limit::sliding_counter(name, count, period),
            _ => Limit::leaky_bucket(name, count, period).queue(rng.u64(..=self.size)),
        };
        if self.has_options && rng.u8(..8) == 0 { limit.counts_calls() } else { limit }
    }

    pub(super) fn policy(&mut self, name: &str, families: &[u8]) -> Policy {
        let mut limits: Vec<_> = families.iter().map(|&family| self.limit(family)).collect();
        if !self.has_rare_calls {
            self.rng.shuffle(&mut limits);
        }
        let ban = (self.has_options && self.rng.u8(..5) == 0)
            .then(|| Duration::from_micros(self.period / 2));
        ban.into_iter()
            .fold(Policy::builder(name, limits), |policy, ban| policy.ban(ban))
            .build()
            .unwrap()
    }

    pub(super) fn versions(&mut self, name: &str) -> Vec<Policy> {
        let mut families: Vec<u8> = (0..10).collect();
        self.rng.shuffle(&mut families);
        let (limits, versions) = (self.rng.usize(1..=3), self.rng.usize(1..=3));
        let version = |_| {
            let first = self.rng.usize(..8) / 7;
            self.policy(name, &families[first..][..limits])
        };
        (0..versions).map(version).collect()
    }

    fn cost(&mut self) -> u64 {
        match self.rng.u8(..20) {
            0 => 0,
            1 if self.has_rare_calls => u64::MAX,
            2..6 => self.rng.u64(..=self.size / 2),
            6..9 => self.rng.u64(..=self.size / 20) + 1,
            _ => 1,
        }
    }

    fn decision(&mut self) -> Operation {
        let cost = self.cost();
        match self.rng.u8(..12) {
            0 => Operation::Estimate { cost },
            8 => Operation::Turn { cost, turn: Turn::ON_ARRIVAL },
            9 => Operation::Forgo { cost, queues: false },
            _ if !self.has_rare_calls => Operation::Take { cost },
            1 => Operation::TakeUpTo { most: cost.min(self.size) },
            2 | 5 => Operation::Queue { cost },
            6 => Operation::Forgo { cost, queues: self.rng.bool() },
            3 | 4 | 7 => {
                let late = if self.rng.bool() { 0 } else { self.rng.u64(..self.period) };
                let turn =
                    Turn { rank: self.rank(), late, claims: self.rng.bool(), shows_places: false };
                Operation::Turn { cost, turn }
            }
            _ => Operation::Take { cost },
        }
    }

    fn rank(&mut self) -> Rank {
        if self.rng.u8(..4) == 0 { UNRANKED } else { rank_at(self.now) - self.rng.u64(..1000) }
    }

    fn steps(&mut self, policies: &[Policy; 2]) -> Vec<OwnedStep> {
        let key = Key::from(self.rng.u8(..2));
        let operation = match self.rng.u8(..60) {
            0..4 | 18 | 19 if !self.has_rare_calls => self.decision(),
            0 => Operation::Reset,
            1 => Operation::HoldOff { duration: self.rng.u64(..self.period / 4) + 1 },
            2..4 => Operation::Add { tokens: self.cost() },
            4..6 => Operation::Surcharge { cost: self.cost() },
            6..12 if !self.charges.is_empty() => {
                let recent = self.charges.len().saturating_sub(self.rng.usize(1..30));
                let ((policy, key, _), paid) = self.charges.remove(recent);
                let cost = self.rng.u64(..=paid.taken);
                let refund = Operation::Refund { cost, at: paid.at };
                return vec![(
                    policy,
                    key,
                    if self.rng.bool() { refund } else { paid.cancellation() },
                )];
            }
            18 => Operation::Claim {
                rank: self.rank().min(rank_at(self.now)),
                duration: self.rng.u64(..2) * self.period / 8,
            },
            19 => Operation::Repay { limit: self.rng.u8(..2), amount: self.cost() },
            12..18 | 20..26 => {
                let operation = match self.rng.u8(..10) {
                    0 => Operation::Surcharge { cost: self.cost() },
                    _ => self.decision(),
                };
                let keys = [key, Key::from(self.rng.u8(..2))];
                return policies
                    .iter()
                    .zip(keys)
                    .map(|(it, key)| (it.clone(), key, operation))
                    .collect();
            }
            _ => self.decision(),
        };
        vec![(policies[usize::from(self.rng.u8(..5) == 0)].clone(), key, operation)]
    }

    fn pass_time(&mut self) {
        let reach = self.period / [1, 4, 50, 50, 500, 500][self.rng.usize(..6)];
        match self.rng.u8(..10) {
            0 if self.steps_back => self.now -= self.rng.u64(..reach),
            1 => {}
            _ => self.now += self.rng.u64(..=reach),
        }
    }

    /// Makes the call, so that later ones can take its charges back.
    fn note(&mut self, steps: &[OwnedStep]) {
        let paid = steps.iter().cloned().zip(self.reference.apply(steps, self.now));
        self.charges.extend(paid.filter(|(_, outcome)| outcome.taken > 0));
    }

    /// Calls on two policies, each of which changes now and then among its versions.
    pub(super) fn rounds(&mut self, versions: &[Vec<Policy>; 2]) -> Vec<Round> {
        let mut current = [0, 1].map(|policy| versions[policy][0].clone());
        let round = |_| {
            self.pass_time();
            let (mut calls, mut steps) = (Vec::new(), self.steps(&current));
            for _ in 0..self.rng.usize(1..8) {
                self.note(&steps);
                calls.push(steps.clone());
                if self.rng.u8(..12) == 0 {
                    current = [0, 1].map(|n| self.rng.choice(&versions[n]).unwrap().clone());
                }
                if self.rng.bool() {
                    steps = self.steps(&current);
                }
            }
            Round { now: self.now, calls }
        };
        (0..ROUNDS).map(round).collect()
    }

    /// Batches of takes that overlap on a few buckets and run them out, with a refund now and then.
    pub(super) fn on_groups(mut self) -> Vec<Round> {
        (self.has_options, self.size) = (false, self.size.min(10));
        let versions = ["a", "b", "c"].map(|name| {
            let mut families = [0, 1, 3, 4];
            self.rng.shuffle(&mut families);
            let families = &families[..self.rng.usize(1..=2)];
            [(); 2].map(|()| self.policy(name, families))
        });
        let call = |this: &mut Self, policies: &[(&Policy, u64); 3]| {
            if this.rng.u8(..20) == 0
                && let Some(((policy, key, _), paid)) = this.charges.pop()
            {
                return vec![(policy, key, paid.cancellation())];
            }
            let chosen = this.rng.u8(1..8);
            let steps = (0..).zip(policies).filter(|(bit, _)| chosen >> bit & 1 == 1);
            let steps = Vec::from_iter(steps.map(|(bit, &(policy, cost))| {
                (policy.clone(), Key::from(this.rng.u8(..=2 * bit)), Operation::Take { cost })
            }));
            this.note(&steps);
            steps
        };
        let round = |_| {
            self.pass_time();
            let policies = versions.each_ref().map(|versions| {
                let policy = &versions[usize::from(self.rng.u8(..40) == 0)];
                (policy, self.rng.u64(1..=2).min(policy.prepared().largest_cost))
            });
            let calls = (0..self.rng.usize(1..12)).map(|_| call(&mut self, &policies)).collect();
            Round { now: self.now, calls }
        };
        (0..ROUNDS).map(round).collect()
    }

    /// Calls on the slots of two buckets, alone or beside a rate, by a few holders.
    pub(super) fn on_slots(mut self, rate: &Policy) -> Vec<Round> {
        self.period = SLOT_LEASE;
        let most = [2, 5, 60][self.rng.usize(..3)];
        let versions = [(); 2].map(|()| {
            let slots = Limit::in_flight("slots", self.rng.u64(1..=most));
            let ban = (self.rng.u8(..5) == 0).then_some(crate::SECOND);
            let policy = ban.into_iter().fold(Policy::builder("a", [slots]), PolicyBuilder::ban);
            policy.build().unwrap().split().unwrap().slots.clone()
        });
        let call = |this: &mut Self| {
            // Holders that differ by a byte's shift would be confused by a search that is not aligned.
            let cost = this.rng.u64(1..=most) << (8 * this.rng.u8(..3));
            let (duration, rank) = (this.rng.u64(..2 * SLOT_LEASE), this.rank());
            let turn = Turn { rank, late: duration, claims: this.rng.bool(), shows_places: false };
            let operation = match this.rng.u8(..60) {
                0 => Operation::Extend { duration },
                1 if this.rng.u8(..9) == 0 => Operation::Reset,
                2 => Operation::Estimate { cost },
                3 => Operation::Forgo { cost, queues: false },
                4..8 => Operation::Turn { cost, turn },
                8..18 => Operation::Renew { holder: cost, lease: duration },
                18..30 => Operation::Cancel { cost, at: 0 },
                _ => Operation::Take { cost },
            };
            let (policy, key) =
                (versions[this.rng.usize(..2)].clone(), Key::from(this.rng.u8(..2)));
            let beside = (operation.charges() && this.rng.bool())
                .then(|| (rate.clone(), key.clone(), Operation::Take { cost: 1 }));
            beside.into_iter().chain([(policy, key, operation)]).collect()
        };
        let round = |_| {
            self.pass_time();
            Round {
                now: self.now,
                calls: (0..self.rng.usize(1..=most as usize)).map(|_| call(&mut self)).collect(),
            }
        };
        (0..ROUNDS).map(round).collect()
    }

    /// Many calls on one bucket, with a lull now and then.
    pub(super) fn on_a_long_log(mut self, versions: &[Policy; 3], other: &Policy) -> Vec<Round> {
        (self.size, self.period) = (20, 20_000);
        let round = |number: usize| {
            self.now += self.rng.u64(..if number % 600 > 560 { 60_000 } else { 4000 });
            self.has_rare_calls = number % 200 > 150;
            let policy = if number % 500 == 499 { other } else { &versions[number / 170 % 3] };
            let mut calls = Vec::new();
            for _ in 0..=self.rng.u8(..6) / 4 {
                let (policy, _, operation) =
                    self.steps(&[policy.clone(), policy.clone()]).remove(0);
                if !matches!(operation, Operation::Reset | Operation::Add { tokens: u64::MAX }) {
                    calls.push(vec![(policy, 0.into(), operation)]);
                    self.note(&calls[calls.len() - 1]);
                }
            }
            Round { now: self.now, calls }
        };
        (0..1200).map(round).collect()
    }
}
