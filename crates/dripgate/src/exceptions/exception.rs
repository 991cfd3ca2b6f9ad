//! One exception.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::Caller;
use super::caller::Who;
use crate::error::quoted;
use crate::rules::{Rule, Rules, RulesError};
use crate::time::{HORIZON, Micros, micros, since_epoch, system_time};
use crate::{Error, Result};

const MAX_REASON_BYTES: usize = 500;
const MAX_WORD_BYTES: usize = 256;
const MAX_LIMITS: usize = 32;

/// What an exception does to its caller.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effect {
    /// Its requests get 403, and are charged nothing.
    Block,
    /// It has this tier, in place of those that its credentials give.
    Tier(String),
    /// The rule's limits of these names are replaced. Each is written as in a rules file: `5000/min`,
    /// `unlimited`, or `{ rate = "10/s", capacity = 50 }`.
    Limits(Vec<(String, String)>),
    /// The rule does not limit it.
    Unlimited,
}

/// A caller has one exception of each kind under each rule, and one under all rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// [`Effect::Block`].
    Block,
    /// [`Effect::Tier`].
    Tier,
    /// [`Effect::Limits`] or [`Effect::Unlimited`].
    Override,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Expiry {
    /// Counted from when it is set, on the store's clock.
    After(Micros),
    At(Micros),
    Never,
}

/// A block, a tier or other limits for one caller. It displays as a phrase that is safe in a log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Exception {
    pub(super) caller: Caller,
    pub(super) effect: Effect,
    /// In lower case.
    pub(super) rule: Option<Box<str>>,
    pub(super) reason: Box<str>,
    pub(super) made_at: Option<Micros>,
    pub(super) expiry: Expiry,
}

impl Exception {
    /// One that holds under every rule, until it is removed.
    pub fn new(caller: Caller, effect: Effect) -> Self {
        Self { caller, effect, rule: None, reason: "".into(), made_at: None, expiry: Expiry::Never }
    }

    /// Refuses every request of the caller, even one that no rule matches.
    pub fn block(caller: Caller) -> Self {
        Self::new(caller, Effect::Block)
    }

    /// Puts the caller in a tier.
    pub fn tier(caller: Caller, tier: &str) -> Self {
        Self::new(caller, Effect::Tier(tier.trim().to_owned()))
    }

    /// Replaces some of a rule's limits for the caller, as in `[("minute", "5000/min")]`.
    ///
    /// # Errors
    ///
    /// If the rule has no limit of a name, or a text is not a limit.
    pub fn limits<'a>(
        caller: Caller,
        rule: &Rule,
        limits: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self> {
        let limits = Vec::from_iter(limits.into_iter().map(|it| (it.0.into(), it.1.into())));
        rule.check_changes(&limits).map_err(invalid)?;
        Ok(Self::new(caller, Effect::Limits(limits)).under(rule.name()))
    }

    /// One with the same [`id`](Self::id) as the one that is meant.
    pub(super) fn named(kind: Kind, caller: Caller, rule: Option<&str>) -> Self {
        let effect = match kind {
            Kind::Block => Effect::Block,
            Kind::Tier => Effect::Tier(String::new()),
            Kind::Override => Effect::Unlimited,
        };
        rule.into_iter().fold(Self::new(caller, effect), Self::under)
    }

    /// Confines it to one rule.
    pub fn under(self, rule: &str) -> Self {
        Self { rule: Some(rule.trim().to_ascii_lowercase().into()), ..self }
    }

    /// Ends it this long after it is set.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { expiry: Expiry::After(micros(duration)), ..self }
    }

    /// Ends it at this time, on the store's clock.
    pub fn until(self, time: SystemTime) -> Self {
        Self { expiry: Expiry::At(since_epoch(time)), ..self }
    }

    /// Notes why, in up to 500 bytes. The caller is never told.
    pub fn because(self, reason: &str) -> Self {
        Self { reason: reason.trim().into(), ..self }
    }

    /// Says when it was first made, for one that is imported.
    pub fn dated(self, time: SystemTime) -> Self {
        Self { made_at: Some(since_epoch(time)), ..self }
    }

    /// Whom it is for.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// What it does.
    pub fn effect(&self) -> &Effect {
        &self.effect
    }

    /// The kind of its effect.
    pub fn kind(&self) -> Kind {
        match self.effect {
            Effect::Block => Kind::Block,
            Effect::Tier(_) => Kind::Tier,
            Effect::Limits(_) | Effect::Unlimited => Kind::Override,
        }
    }

    /// The only rule that it holds under, in lower case.
    pub fn rule(&self) -> Option<&str> {
        self.rule.as_deref()
    }

    /// Why it was made.
    pub fn reason(&self) -> Option<&str> {
        Some(&*self.reason).filter(|reason| !reason.is_empty())
    }

    /// When it was made. `None` until it is set.
    pub fn made_at(&self) -> Option<SystemTime> {
        self.made_at.map(system_time)
    }

    /// When it ends, if it does and that is known.
    pub fn expires_at(&self) -> Option<SystemTime> {
        let Expiry::At(instant) = self.expiry else { return None };
        Some(system_time(instant))
    }

    /// Checks that it has its full effect under these rules. Other instances may have other rules, so
    /// [`set`](super::Exceptions::set) does not ask.
    ///
    /// # Errors
    ///
    /// If it names a rule, a tier or a limit that they lack, a key that its rule cannot have, or a
    /// limit that cannot be read.
    pub fn check(&self, rules: &Rules) -> Result<()> {
        self.check_sizes()?;
        let unknown = |what, word, mut known: Vec<&str>| {
            known.sort_unstable();
            known.dedup();
            invalid(RulesError::unknown(what, word, &known))
        };
        let names = || rules.iter().map(Rule::name).collect();
        let find = |name| rules.get(name).ok_or_else(|| unknown("rule", name, names()));
        let rule = self.rule().map(find).transpose()?;
        if let Some(rule) = rule.filter(|it| rules.judges_requests(it) && !self.caller.fits(it)) {
            let parts = Vec::from_iter(rule.key_parts().iter().map(ToString::to_string));
            return Err(Error::invalid(format!(
                "no caller has this key under rule {}, whose key is [{}]; name one caller at a time",
                quoted(rule.name()),
                parts.join(", ")
            )));
        }
        match (&self.effect, rule) {
            (Effect::Limits(limits), Some(rule)) => rule.check_changes(limits).map_err(invalid),
            (Effect::Tier(tier), _) => {
                let own = rules.iter().filter(|rule| self.is_under(rule));
                match Vec::from_iter(own.flat_map(Rule::tier_names)) {
                    known if known.iter().any(|it| it.eq_ignore_ascii_case(tier)) => Ok(()),
                    known if known.is_empty() => Err(Error::invalid(format!(
                        "there are no tiers, so {} would change nothing",
                        quoted(tier)
                    ))),
                    known => Err(unknown("tier", tier, known)),
                }
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_sizes(&self) -> Result<()> {
        let is_word = |text: &str| (1..=MAX_WORD_BYTES).contains(&text.len());
        let flaw = match &self.effect {
            _ if self.reason.len() > MAX_REASON_BYTES => {
                format!("a reason has at most {MAX_REASON_BYTES} bytes")
            }
            _ if self.caller.as_name() == Some("") => "the caller's name is empty".to_owned(),
            _ if self.rule.is_none() && self.kind() == Kind::Override => {
                "an override needs a rule".to_owned()
            }
            _ if self.rule.is_none() && self.caller.is_whole_key() => {
                "a key of several values, or of none, needs a rule".to_owned()
            }
            Effect::Limits(limits) if !(1..=MAX_LIMITS).contains(&limits.len()) => {
                format!("an override has 1 to {MAX_LIMITS} limits")
            }
            _ if !self.words().chain(self.rule()).all(is_word) => {
                format!("a rule, a tier or a limit is written in 1 to {MAX_WORD_BYTES} bytes")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(flaw))
    }

    /// The texts of its effect: a tier, or each limit's name and value.
    pub(super) fn words(&self) -> impl Iterator<Item = &str> {
        let (tier, limits) = match &self.effect {
            Effect::Tier(tier) => (Some(tier), &[][..]),
            Effect::Limits(limits) => (None, &limits[..]),
            _ => (None, &[][..]),
        };
        tier.into_iter().chain(limits.iter().flat_map(|it| [&it.0, &it.1])).map(String::as_str)
    }

    /// What a later exception must share to replace it.
    pub(super) fn id(&self) -> (Kind, &Who, Option<&str>) {
        (self.kind(), &self.caller.who, self.rule())
    }

    /// As it is stored when it is set at `now`.
    pub(super) fn set_at(&self, now: Micros) -> Self {
        let expiry = match self.expiry {
            Expiry::After(length) => Expiry::At((now + length).min(HORIZON)),
            other => other,
        };
        Self { expiry, made_at: self.made_at.or(Some(now)), ..self.clone() }
    }

    pub(super) fn is_live_at(&self, now: Micros) -> bool {
        self.expiry > Expiry::At(now)
    }

    pub(super) fn is_under(&self, rule: &Rule) -> bool {
        self.rule().is_none_or(|name| name.eq_ignore_ascii_case(rule.name()))
    }

    /// Of two that fit a request, the greater applies: the more specific, and then the newer.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let precision = match &self.caller.who {
            Who::Network(network) => (0, network.prefix_len()),
            Who::Key(_, Some(_)) => (2, 0),
            _ if self.caller.as_name().is_some() => (1, 0),
            _ => (3, self.caller.is_whole_key().into()),
        };
        // A block under all rules must not yield to one that a shadow rule only counts.
        let has_better_scope = self.rule.is_some() != (self.kind() == Kind::Block);
        (has_better_scope, precision, self.made_at)
    }
}

fn invalid(error: RulesError) -> Error {
    Error::invalid(error.line_of_text())
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let safe = |text: &str| text.escape_debug().to_string().replace("\\\"", "\"");
        write!(f, "{}", self.caller)?;
        match &self.effect {
            Effect::Block => f.write_str(" is blocked"),
            Effect::Tier(tier) => write!(f, " has the tier {}", safe(tier)),
            Effect::Unlimited => f.write_str(" is unlimited"),
            Effect::Limits(limits) => {
                let limits = limits.iter().map(|(name, value)| safe(&format!("{name}={value}")));
                write!(f, " has {}", Vec::from_iter(limits).join(", "))
            }
        }?;
        self.rule().map_or(Ok(()), |rule| write!(f, " under rule {}", safe(rule)))
    }
}
