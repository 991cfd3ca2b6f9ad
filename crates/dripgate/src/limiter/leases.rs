//! Keeps the slots of this process's calls: renews their leases, and releases them.
//!
//! Both can be repeated without harm, so whatever fails is tried again. A renewal also puts back a
//! slot that the store never had or has lost, as after an outage.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::sync::SetOnce;

use super::RateLimiter;
use crate::algorithm::SLOT_LEASE;
use crate::engine::{Operation, Outcome, Source, Step};
use crate::error::Result;
use crate::key::Key;
use crate::policy::Policy;
use crate::runtime;
use crate::time::{HORIZON, HOUR, Micros};

const RENEW_AFTER: Micros = SLOT_LEASE / 3;
pub(super) const TICK: Duration = Duration::from_millis(500);
/// Each call on a bucket rewrites all its leases, so thousands at once would stall the store.
const AT_ONCE: usize = 32;
/// An hour's tries. A stalled store may run a take only when it resumes, and the lease begins then.
const RELEASE_TRIES: u64 = HOUR.as_secs() * 1000 / TICK.as_millis() as u64;
/// A try that may have reached the store counts as this many, so those last as long as a lease.
/// Such a store leaves every call in doubt, and an hour of them would fill the memory.
const TRIES_IF_SENT: u64 = RELEASE_TRIES * TICK.as_micros() as u64 / SLOT_LEASE;

/// The leases that a remote store has yet to hear the last of.
#[derive(Default)]
pub(super) struct Leases {
    /// By address. `None` while no task tends them.
    open: Option<HashMap<usize, Arc<Lease>>>,
    /// The latest release of each key that nobody awaits. It is set when it has been tried.
    releasing: HashMap<Key, Arc<SetOnce<()>>>,
}

struct Lease {
    limiter: RateLimiter,
    policy: Policy,
    key: Key,
    holder: u64,
    /// Locked during each call, so that a renewal cannot overtake a release.
    duty: tokio::sync::Mutex<Duty>,
}

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    /// The store has surely never heard of a slot that is not `is_stored`.
    Renew {
        at: Micros,
        is_stored: bool,
    },
    Release {
        tries_left: u64,
    },
    Done,
}

/// A slot that a call holds. Dropping it releases the slot in the background.
pub(crate) struct Slot(Arc<Lease>);

impl Slot {
    /// The slot that a call under `policy` has been given, if any.
    pub(super) fn of(
        limiter: &RateLimiter,
        policy: &Policy,
        key: &Key,
        paid: &Outcome,
    ) -> Option<Self> {
        let policy = &policy.split().filter(|_| paid.holder > 0)?.slots;
        let pause = if paid.source == Source::Store { RENEW_AFTER } else { 0 };
        let is_stored = paid.source == Source::Store || paid.may_have_landed;
        let duty = Duty::Renew { at: limiter.clock().now() + pause, is_stored };
        let lease = Lease::open(limiter, policy, key, paid.holder, duty);
        if limiter.answers_at_once() {
            // The store ends when its holders do, so nothing need lapse.
            limiter.run_locally(lease.renewal(HORIZON));
        }
        Some(Self(lease))
    }

    /// Releases a slot that a call may yet be given. A release at once could overtake that call.
    pub(super) fn disown(limiter: &RateLimiter, policy: &Policy, key: &Key, holder: u64) {
        let (limiter, policy, key) = (limiter.clone(), policy.clone(), key.clone());
        runtime::background().spawn(async move {
            tokio::time::sleep(limiter.deadline()).await;
            let duty = Duty::Release { tries_left: RELEASE_TRIES };
            Lease::open(&limiter, &policy, &key, holder, duty).release().await;
        });
    }

    /// Returns once the store has been told, or has failed and will be told later.
    pub(crate) async fn release(self) {
        self.0.release().await;
    }

    /// Leaves the slot held for `lifetime`, to be released by whoever has its holder's number.
    pub(super) async fn hand_over(self, lifetime: Micros, is_local: bool) -> Result<()> {
        let mut duty = self.0.duty.lock().await;
        let renewed = self.0.limiter.run_one(self.0.renewal(lifetime)).await;
        // A slot that a fallback gave `is_local`, and has been renewed there if the store is still away.
        if !is_local {
            renewed?;
        }
        self.0.close(&mut duty);
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.0.duty.try_lock().is_ok_and(|duty| !matches!(*duty, Duty::Renew { .. })) {
            return;
        }
        let (lease, tried) = (self.0.clone(), Arc::new(SetOnce::new()));
        self.0.limiter.0.leases.lock().releasing.insert(lease.key.clone(), tried.clone());
        self.0.limiter.detach(async move {
            lease.release().await;
            let releasing = &mut lease.limiter.0.leases.lock().releasing;
            if releasing.get(&lease.key).is_some_and(|latest| Arc::ptr_eq(latest, &tried)) {
                releasing.remove(&lease.key);
            }
            let _ = tried.set(());
        });
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Slot").field(&self.0.holder).finish()
    }
}

impl RateLimiter {
    /// Lets a caller who has just dropped a permit find its slot free.
    pub(super) async fn await_release(&self, key: &Key) {
        let tried = self.0.leases.lock().releasing.get(key).cloned();
        if let Some(tried) = tried.filter(|_| !self.answers_at_once()) {
            tried.wait().await;
        }
    }
}

/// Releases the slots of all the calls that still run, for a process that is about to end them.
#[cfg(feature = "http")]
pub async fn release_all_slots(limiter: &RateLimiter) {
    let open = limiter.0.leases.lock().open.clone().unwrap_or_default();
    for_each(&Vec::from_iter(open.into_values()), Lease::release).await;
}

impl Lease {
    fn open(
        limiter: &RateLimiter,
        policy: &Policy,
        key: &Key,
        holder: u64,
        duty: Duty,
    ) -> Arc<Self> {
        let (policy, key, duty) = (policy.clone(), key.clone(), duty.into());
        let lease = Arc::new(Self { limiter: limiter.clone(), policy, key, holder, duty });
        if !limiter.answers_at_once() {
            let mut leases = limiter.0.leases.lock();
            let open = leases.open.get_or_insert_with(|| {
                runtime::background().spawn(tend_all(limiter.clone()));
                HashMap::default()
            });
            open.insert(lease.address(), lease.clone());
        }
        lease
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn close(&self, duty: &mut Duty) {
        *duty = Duty::Done;
        if let Some(open) = &mut self.limiter.0.leases.lock().open {
            open.remove(&self.address());
        }
    }

    fn step(&self, operation: Operation) -> Step<'_> {
        Step { policy: &self.policy, key: &self.key, operation }
    }

    fn renewal(&self, lease: Micros) -> Step<'_> {
        self.step(Operation::Renew { holder: self.holder, lease })
    }

    async fn release(&self) {
        let mut duty = self.duty.lock().await;
        let tries_left = match *duty {
            // Or an outage would leave a release to be tried again for every call that it let pass.
            Duty::Renew { is_stored: false, .. } => 0,
            Duty::Renew { .. } => RELEASE_TRIES,
            Duty::Release { tries_left } => tries_left,
            Duty::Done => return,
        };
        *duty = Duty::Release { tries_left: tries_left.saturating_sub(TRIES_IF_SENT) };
        let release = self.step(Operation::Cancel { cost: self.holder, at: 0 });
        match self.limiter.run_one(release).await {
            Err(error) if tries_left > 0 => {
                if error.is_unapplied() {
                    *duty = Duty::Release { tries_left: tries_left - 1 };
                }
            }
            _ => self.close(&mut duty),
        }
    }

    fn is_due(&self, now: Micros) -> bool {
        self.duty.try_lock().is_ok_and(|duty| !matches!(*duty, Duty::Renew { at, .. } if at > now))
    }

    async fn tend(&self, now: Micros) {
        let mut duty = self.duty.lock().await;
        let Duty::Renew { is_stored, .. } = *duty else {
            drop(duty);
            return self.release().await;
        };
        *duty = match self.limiter.run_one(self.renewal(SLOT_LEASE)).await {
            Ok(_) => Duty::Renew { at: now + RENEW_AFTER, is_stored: true },
            Err(error) => Duty::Renew { at: 0, is_stored: is_stored || !error.is_unapplied() },
        };
    }
}

async fn tend_all(limiter: RateLimiter) {
    let mut outages = limiter.health().outages;
    loop {
        tokio::time::sleep(TICK).await;
        let (now, before) = (limiter.clock().now(), outages);
        outages = limiter.health().outages;
        // A store that has been away may have lost the leases.
        let due_by = if outages == before { now } else { Micros::MAX };
        let due: Vec<_> = {
            let mut leases = limiter.0.leases.lock();
            leases.open.take_if(|open| open.is_empty());
            let Some(open) = &leases.open else { return };
            open.values().filter(|lease| lease.is_due(due_by)).cloned().collect()
        };
        for_each(&due, |lease| lease.tend(now)).await;
    }
}

/// Makes a call for each lease: for all keys at once, but for a few of one key at a time.
async fn for_each<'a, F: Future<Output = ()>>(
    leases: &'a [Arc<Lease>],
    call: impl Fn(&'a Lease) -> F,
) {
    let mut by_key = HashMap::<&Key, Vec<&Lease>>::default();
    leases.iter().for_each(|lease| by_key.entry(&lease.key).or_default().push(lease));
    let (mut keys, call) = (Vec::new(), &call);
    for leases in by_key.into_values() {
        keys.push(async move {
            for few in leases.chunks(AT_ONCE) {
                join_all(Vec::from_iter(few.iter().copied().map(call))).await;
            }
        });
    }
    join_all(keys).await;
}
