//! Lists a rule's callers by what they have used, for the API, the command and the status page.

mod ranking;

use std::time::{Duration, Instant};

use dripgate::internal::{Survey, Used};
use http::StatusCode;
use indicatif::HumanCount;
pub(crate) use ranking::{CallerUsage, Ranking};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::buckets::find_rule;
use crate::exceptions::Context;
use crate::identity::Identities;
use crate::key_text::{LONG_KEY, masked, name_of};
use crate::problem::Problem;

pub(crate) const PATH: &str = "/v1/usage";
pub(crate) const DEFAULT_TOP: usize = 10;
pub(crate) const MAX_TOP: usize = 10_000;

/// How long a call with a cursor reads before it answers.
const PART: Duration = Duration::from_millis(250);
/// Reading stops for a rest after this long, which leaves the thread and the store to decisions.
const WORK: Duration = Duration::from_millis(1);
/// A rest is this many times as long as the work before it, so a busy server reads more slowly.
const REST_PER_WORK: u32 = 5;
const LONGEST_REST: Duration = Duration::from_millis(100);

/// Held from one rest's end to the next, so that many readers are together no heavier than one.
static TURN: Mutex<()> = Mutex::const_new(());

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Query {
    pub(crate) rule: Option<String>,
    pub(crate) top: Option<usize>,
    /// Asks for one part of the store: the first if it is empty.
    pub(crate) cursor: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Report {
    pub(crate) store: String,
    pub(crate) rule: String,
    pub(crate) limits: Vec<Ranking>,
    /// Keys that were named like the rule's buckets, and could not be read.
    pub(crate) skipped: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next: Option<Next>,
}

/// What follows a part that is not the last.
#[derive(Deserialize, Serialize)]
pub(crate) struct Next {
    pub(crate) cursor: String,
    pub(crate) percent: u64,
}

impl Query {
    pub(crate) async fn run(&self, context: Context<'_>) -> Result<Report, Problem> {
        let Context { rules, identities, store } = context;
        let rule = find_rule(self.rule.as_deref(), rules).map_err(|it| it.at("rule"))?;
        let top = self.top.unwrap_or(DEFAULT_TOP);
        if !(1..=MAX_TOP).contains(&top) {
            let detail = format!("top must be from 1 to {}", HumanCount(MAX_TOP as u64));
            return Err(Problem::bad_request(detail).at("top"));
        }
        let (policy, cursor) = (rule.base_policy(), self.cursor.as_deref().unwrap_or_default());
        let survey = Survey::new(&store.limiter, policy, cursor);
        let mut survey = survey.map_err(|error| Problem::from(error).at("cursor"))?;
        let mut report = Report {
            store: store.description.clone(),
            rule: rule.name().to_owned(),
            limits: policy.limits().iter().map(|limit| Ranking::new(limit.name())).collect(),
            skipped: 0,
            next: None,
        };
        let started = Instant::now();
        loop {
            let (_turn, began) = (TURN.lock().await, Instant::now());
            let Some(percent) = report.read_a_while(&mut survey, top, identities).await? else {
                break;
            };
            tokio::time::sleep(LONGEST_REST.min(REST_PER_WORK * began.elapsed())).await;
            if self.cursor.is_some() && started.elapsed() > PART {
                report.next = Some(Next { cursor: survey.cursor(), percent });
                break;
            }
        }
        report.limits.iter_mut().for_each(|limit| limit.trim(top));
        Ok(report)
    }
}

impl Report {
    /// The percentage of the store that has been read, or `None` if all of it has.
    async fn read_a_while(
        &mut self,
        survey: &mut Survey<'_>,
        top: usize,
        identities: &Identities,
    ) -> Result<Option<u64>, Problem> {
        let started = Instant::now();
        loop {
            let mut found = Vec::new();
            let step = survey.step(|used| {
                if self.limits[used.limit].count(used.tokens) {
                    let Used { key, limit, tokens, capacity, is_banned } = used;
                    found.push((key.cloned(), limit, tokens, capacity, is_banned));
                }
            });
            let progress = step.await.map_err(|error| match error.is_invalid() {
                true => Problem::new(StatusCode::NOT_IMPLEMENTED, error.to_string()),
                false => error.into(),
            })?;
            for (key, limit, used, capacity, banned) in found {
                let key = key.map(|key| masked(&key.to_string(), identities));
                let name = key.as_deref().map_or(LONG_KEY.to_owned(), name_of);
                self.limits[limit].add(CallerUsage { key, name, used, capacity, banned }, top);
            }
            self.skipped += progress.skipped;
            if progress.is_done || started.elapsed() > WORK {
                return Ok((!progress.is_done).then_some((progress.share * 100.0) as u64));
            }
        }
    }

    /// Takes in the report of the parts before this one.
    pub(crate) fn merge(&mut self, earlier: Self, top: usize) {
        self.skipped += earlier.skipped;
        for earlier in earlier.limits {
            // A reload may have changed the limits in between.
            if let Some(limit) = self.limits.iter_mut().find(|it| it.name == earlier.name) {
                limit.merge(earlier, top);
            }
        }
    }
}
