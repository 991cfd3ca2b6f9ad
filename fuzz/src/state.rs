//! A stored value that was written by real calls and then damaged, and the calls that meet it.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use arbitrary::Arbitrary;
use dripgate::store::{Call, Reply, Store, Write};
use dripgate::{
    Bucket, Calendar, DAY, Decision, HOUR, Limit, MINUTE, ManualClock, Policy, RateLimiter, Result,
    SECOND,
};

/// The key of the bucket that is damaged. Every policy has the same name, so all share its value.
pub const KEY: &str = "damaged";

const MOST_STEPS: usize = 8;

static POLICIES: LazyLock<Vec<Policy>> = LazyLock::new(|| {
    let limits = [
        Limit::token_bucket("greedy").refill_greedy(10, DAY),
        Limit::token_bucket("greedy").refill_greedy(1_000_000_000_000, SECOND),
        Limit::token_bucket("interval").refill_intervally(20, MINUTE).initial_tokens(15),
        Limit::leaky_bucket("leaky", 30, SECOND),
        Limit::fixed_window("fixed", 40, DAY),
        Limit::calendar_window("calendar", 50, Calendar::Month, "Europe/Paris"),
        Limit::sliding_counter("counter", 60, MINUTE),
        Limit::sliding_log("log", 7, MINUTE),
        Limit::sliding_log("log", 700, HOUR),
    ];
    let all = [0, 2, 3, 4, 5, 6, 8].map(|index| limits[index].clone());
    let alone = limits.into_iter().map(|limit| Policy::new("api", [limit]));
    alone.chain([Policy::builder("api", all).ban(MINUTE).build()]).map(Result::unwrap).collect()
});

#[derive(Arbitrary, Debug)]
pub struct Case {
    policy: u8,
    /// Takes, a second apart. Enough of them make a log that Redis reads in parts.
    takes: u8,
    damage: Vec<Damage>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Damage {
    Byte {
        at: u16,
        to: u8,
    },
    /// Most fields have seven bytes.
    Field {
        at: u16,
        to: [u8; 7],
    },
    Cut {
        at: u16,
    },
    Append(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
pub struct Step {
    verb: Verb,
    cost: u8,
    millis_later: u16,
    other_policy: Option<u8>,
}

#[derive(Arbitrary, Debug)]
enum Verb {
    Take,
    TakeUpTo,
    Estimate,
    Settle(u8),
    QueueAndCancel,
    Add,
    HoldOff,
    Inspect,
    Reset,
}

impl Case {
    pub fn policy(&self) -> &'static Policy {
        policy(self.policy)
    }

    /// The damaged value, and a clock that stands just after its last write.
    pub fn stored(&self) -> (Vec<u8>, ManualClock) {
        let (store, clock) = (OneValue::default(), ManualClock::at(SystemTime::UNIX_EPOCH));
        clock.advance(DAY * 20_000);
        let limiter = RateLimiter::new(store.clone()).with_clock(clock.clone());
        for _ in 0..=self.takes % 64 {
            clock.advance(SECOND);
            let _ = limiter.bucket(self.policy(), KEY).blocking().try_consume(1).unwrap();
        }
        let mut value = store.value().expect("a take is stored");
        self.damage.iter().for_each(|damage| damage.apply(&mut value));
        (value, clock)
    }

    /// Each call with its policy. The clock moves as they are drawn.
    pub fn steps(&self, clock: &ManualClock) -> impl Iterator<Item = (&Step, &'static Policy)> {
        self.steps.iter().take(MOST_STEPS).map(|step| {
            clock.advance(Duration::from_millis(step.millis_later.into()));
            (step, policy(step.other_policy.unwrap_or(self.policy)))
        })
    }
}

fn policy(choice: u8) -> &'static Policy {
    &POLICIES[usize::from(choice) % POLICIES.len()]
}

impl Damage {
    fn apply(&self, value: &mut Vec<u8>) {
        let length = value.len().max(1);
        let mut overwrite = |at: u16, bytes: &[u8]| {
            let place = value.iter_mut().skip(usize::from(at) % length);
            place.zip(bytes).for_each(|(old, new)| *old = *new);
        };
        match self {
            Self::Byte { at, to } => overwrite(*at, &[*to]),
            Self::Field { at, to } => overwrite(*at, to),
            Self::Cut { at } => value.truncate(usize::from(*at) % length),
            Self::Append(bytes) => value.extend(bytes),
        }
    }
}

impl Step {
    /// Makes the call, and gives its decision if it has one.
    pub async fn run(&self, bucket: Bucket<'_>) -> Result<Option<Decision>> {
        let cost = self.cost.into();
        match self.verb {
            Verb::Take => return bucket.try_consume(cost).await.map(Some),
            Verb::TakeUpTo => return bucket.consume_up_to(cost).await.map(Some),
            Verb::Estimate => return bucket.estimate(cost).await.map(Some),
            Verb::Settle(actual) => bucket.reserve(cost).await?.settle(actual.into()).await?,
            Verb::QueueAndCancel => {
                bucket.and(policy(0), "companion").costing(0).queue(cost).await?.cancel().await?;
            }
            Verb::Add => bucket.add_tokens(cost).await?,
            Verb::HoldOff => bucket.hold_off(SECOND * u32::from(self.cost.max(1))).await?,
            Verb::Inspect => drop(bucket.inspect().await?),
            Verb::Reset => bucket.reset().await?,
        }
        Ok(None)
    }
}

/// A custom store that keeps the value of [`KEY`] and forgets all others.
#[derive(Clone, Default)]
pub struct OneValue(Arc<Mutex<Option<Vec<u8>>>>);

impl OneValue {
    pub fn holding(value: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(Some(value))))
    }

    pub fn value(&self) -> Option<Vec<u8>> {
        self.0.lock().unwrap().clone()
    }
}

impl Store for OneValue {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        let mut kept = self.0.lock().unwrap();
        let stored = call.keys().map(|key| kept.as_ref().filter(|_| key.contains(KEY)));
        let (reply, writes) = call.evaluate(SystemTime::now(), stored)?;
        for write in writes {
            match write {
                Write::Put { key, value, .. } if key.contains(KEY) => *kept = Some(value),
                Write::Delete { key } if key.contains(KEY) => *kept = None,
                _ => {}
            }
        }
        Ok(reply)
    }
}
