use crate::key::Key;
use crate::policy::Policy;
use crate::time::Micros;

/// Something to do to one bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Says what `Take` would.
    Estimate { cost: u64 },
    /// Charges every limit now, or none.
    Take { cost: u64 },
    /// Takes all that there is, from 1 up to `most`.
    TakeUpTo { most: u64 },
    /// Charges every limit as of the first instant at which all have room. It starts no ban.
    Book { cost: u64, max_wait: Micros },
    /// Books a turn in the leaky limits, and takes from the others now.
    Queue { cost: u64 },
    /// A `Take` or a `Queue` in a call that another bucket has refused. It charges nothing.
    Forgo { cost: u64, queues: bool },
    /// Gives back the newest use.
    Add { tokens: u64 },
    /// Charges more for a call that has passed, whatever the room.
    Surcharge { cost: u64 },
    /// Gives back part of the cost of a call made at `at`, whose turn was `turn`.
    Refund { cost: u64, at: Micros, turn: Micros },
    /// Gives back a whole call and its turn. `previous` is the turn that was booked before it.
    Cancel { cost: u64, at: Micros, turn: Micros, previous: Micros },
    /// Refuses every call for a while.
    HoldOff { duration: Micros },
    /// Forgets the bucket.
    Reset,
}

impl Operation {
    /// `Queue`, or the quicker `Take` where the policy has no queue and they are the same.
    #[inline]
    pub(crate) fn queue_or_take(policy: &Policy, cost: u64) -> Self {
        if policy.has_queue() { Self::Queue { cost } } else { Self::Take { cost } }
    }

    /// What is left of the operation once another bucket has refused its call.
    pub(crate) fn forgone(self) -> Self {
        match self {
            Self::Take { cost } => Self::Forgo { cost, queues: false },
            Self::Queue { cost } => Self::Forgo { cost, queues: true },
            other => other,
        }
    }

    /// Whether a leaky limit gives it a place in its queue.
    #[inline]
    pub(crate) fn queues(self) -> bool {
        matches!(self, Self::Queue { .. } | Self::Forgo { queues: true, .. })
    }

    /// Whether it charges the bucket if it passes.
    #[inline]
    pub(crate) fn charges(self) -> bool {
        self.least_cost().is_some() && !matches!(self, Self::Estimate { .. } | Self::Forgo { .. })
    }

    /// The cost that must fit, if this operation asks for a decision.
    #[inline]
    pub(crate) fn least_cost(self) -> Option<u64> {
        match self {
            Self::Estimate { cost }
            | Self::Take { cost }
            | Self::Book { cost, .. }
            | Self::Queue { cost }
            | Self::Forgo { cost, .. } => Some(cost),
            Self::TakeUpTo { most } => Some(most.min(1)),
            _ => None,
        }
    }
}

/// An operation and its bucket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step<'a> {
    pub(crate) policy: &'a Policy,
    pub(crate) key: &'a Key,
    pub(crate) operation: Operation,
}
