//! Puts the scripts together from the files in `lua/`.
//!
//! Redis creates a script's functions anew on each call, so a short script has only the algorithms
//! that its call needs. There is one for each set of them, whatever numbers the limits have.

use std::sync::OnceLock;

use crate::algorithm::Kind;

/// A set of the parts below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Script(pub(super) u8);

const TOKENS: u8 = 1;
const WINDOWS: u8 = 2;
const COUNTERS: u8 = 4;
const LOGS: u8 = 8;
const REFUNDS: u8 = 16;
const ANY: u8 = TOKENS | WINDOWS | COUNTERS | LOGS | REFUNDS;
/// With a log alone, or with any of the other parts.
const UNIFORM: u8 = 32;
const GENERAL: u8 = 63;

/// The files that scripts share, each with the parts that need it.
const COMMON: [(u8, &str); 7] = [
    (ANY, include_str!("lua/common/0-prelude.lua")),
    (TOKENS | COUNTERS, include_str!("lua/common/1-mul_div.lua")),
    (TOKENS, include_str!("lua/common/2-token_bucket.lua")),
    (WINDOWS, include_str!("lua/common/3-fixed_window.lua")),
    (COUNTERS, include_str!("lua/common/4-sliding_counter.lua")),
    (REFUNDS, include_str!("lua/common/5-refund.lua")),
    (LOGS, include_str!("lua/common/6-ring.lua")),
];
const ONE_LOG: (u8, &str) = (LOGS, include_str!("lua/common/7-one_log.lua"));
const UNIFORM_FILES: &[(u8, &str)] = &[
    ONE_LOG,
    (LOGS, include_str!("lua/uniform/log.lua")),
    (TOKENS | WINDOWS | COUNTERS, include_str!("lua/uniform/counts.lua")),
];
const SHORT_FILES: &[(u8, &str)] = &[
    ONE_LOG,
    (ANY, include_str!("lua/short/0-read.lua")),
    (ANY, include_str!("lua/short/1-save.lua")),
    (ANY, include_str!("lua/short/2-run.lua")),
];
const GENERAL_FILES: &[(u8, &str)] = &[
    (ANY, include_str!("lua/general/0-log.lua")),
    (ANY, include_str!("lua/general/0-slots.lua")),
    (ANY, include_str!("lua/general/1-usage.lua")),
    (ANY, include_str!("lua/general/2-changed_limits.lua")),
    (ANY, include_str!("lua/general/3-codec.lua")),
    (ANY, include_str!("lua/general/4-save.lua")),
    (ANY, include_str!("lua/general/5-apply.lua")),
    (ANY, include_str!("lua/general/6-run.lua")),
];

pub(super) struct Source {
    pub(super) text: String,
    pub(super) hash: String,
}

impl Script {
    pub(super) const GENERAL: Self = Self(GENERAL);
    pub(super) const LOGS: Self = Self(LOGS);
    pub(super) const REFUNDS: Self = Self(REFUNDS);

    /// The least script for one algorithm.
    pub(super) fn of(kind: Kind) -> Self {
        Self(match kind {
            Kind::Greedy | Kind::Interval | Kind::Leaky => TOKENS,
            Kind::Fixed | Kind::Calendar => WINDOWS,
            Kind::Counter => COUNTERS,
            Kind::Log => LOGS,
            Kind::Slots => GENERAL,
        })
    }

    /// The short script that does what both do.
    pub(super) fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The same script, for a call that [the uniform one serves](super::uniform::key_order).
    pub(super) fn uniform(self) -> Self {
        Self(self.0 | UNIFORM)
    }

    pub(super) fn is_uniform(self) -> bool {
        self != Self::GENERAL && self.0 & UNIFORM > 0
    }

    pub(super) fn has_logs(self) -> bool {
        self.0 & LOGS > 0
    }

    /// Its place in a set of scripts.
    pub(super) fn bit(self) -> u64 {
        1 << self.0
    }

    pub(super) fn source(self) -> &'static Source {
        static SOURCES: [OnceLock<Source>; GENERAL as usize + 1] = [const { OnceLock::new() }; _];
        SOURCES[usize::from(self.0)].get_or_init(|| {
            let own = match self {
                Self::GENERAL => GENERAL_FILES,
                _ if self.is_uniform() => UNIFORM_FILES,
                _ => SHORT_FILES,
            };
            let files = COMMON.iter().chain(own).filter(|(parts, _)| parts & self.0 > 0);
            let text: String = files.map(|(_, text)| *text).collect();
            Source { hash: redis::Script::new(&text).get_hash().into(), text }
        })
    }

    /// Every script that a call can need. A refund on a log needs the general one.
    #[cfg(all(test, feature = "calendar"))]
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let short = (1..=ANY).filter(|&parts| parts != REFUNDS && parts != REFUNDS | LOGS);
        let uniform = short.clone().filter(|&parts| parts == LOGS || parts & LOGS == 0);
        short.chain(uniform.map(|parts| parts | UNIFORM)).chain([GENERAL]).map(Self)
    }
}
