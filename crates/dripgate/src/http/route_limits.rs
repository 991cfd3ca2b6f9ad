//! Limits that stand beside their routes, which are the same for every framework.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::rules::{Rule, RulesError};

/// The rules that have been made so far, by name in lower case.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names(Arc<Mutex<HashMap<String, Rule>>>);

impl Names {
    /// Routes under one name share its buckets, so a name that was copied by mistake is an error.
    pub(crate) fn claim(&self, rule: &Rule) -> Result<(), RulesError> {
        let mut names = self.0.lock();
        let first = names.entry(rule.name().to_ascii_lowercase()).or_insert_with(|| rule.clone());
        if first.base_policy().limits() == rule.base_policy().limits()
            && first.key_parts() == rule.key_parts()
        {
            return Ok(());
        }
        Err(RulesError::new(format!("two different limits are named {:?}", rule.name()))
            .with_help("routes under one name share their buckets, so give this one another"))
    }
}

/// Declares `Limits` and `RouteLimit` for an [adapter](super::adapter), which adds `per_quota`.
macro_rules! route_limits {
    ($(#[$documentation:meta])* $Adapter:ident reads $Request:ty) => {
        $(#[$documentation])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct Limits {
            /// It has the settings, and no rules.
            pub(super) template: $Adapter,
            names: $crate::http::route_limits::Names,
        }

        impl Limits {
            /// Limits with their buckets in `limiter`.
            pub fn new(limiter: $crate::RateLimiter) -> Self {
                $Adapter::new(limiter, Rules::none()).into()
            }

            /// Trusts the proxies at these addresses or ranges, such as `10.0.0.0/8`, to name the
            /// client in `X-Forwarded-For`.
            ///
            /// # Errors
            ///
            /// If one is not an address or a range, or covers every address.
            pub fn behind(
                self,
                trusted_proxies: impl IntoIterator<Item: ToString>,
            ) -> Result<Self, RulesError> {
                let settings = self.template.gate().rules().with_trusted_proxies(trusted_proxies)?;
                Ok(Self { template: self.template.with_rules(settings), ..self })
            }

            /// Takes a connection that has no address, as on a Unix socket, to be a trusted proxy's.
            pub fn behind_local_proxy(self) -> Self {
                Self { template: self.template.behind_local_proxy(), ..self }
            }

            /// Takes the client's address, the headers and the form of errors from `settings`. The
            /// proxies of an earlier [`behind`](Self::behind) stay trusted.
            ///
            /// # Errors
            ///
            /// If a setting is wrong, or `settings` has a rule.
            pub fn with_settings(
                self,
                settings: $crate::rules::RulesBuilder,
            ) -> Result<Self, RulesError> {
                let settings = settings.into_settings(&self.template.gate().rules())?;
                Ok(Self { template: self.template.with_rules(settings), ..self })
            }

            /// Says who a request's caller is. `identify` must verify whatever it takes from it.
            ///
            /// Without this, the identity is the [`Identity`] that outer middleware has put in the
            /// request's extensions.
            pub fn identify(
                self,
                identify: impl Fn(&$Request) -> Option<Identity> + Send + Sync + 'static,
            ) -> Self {
                Self { template: self.template.identify(identify), ..self }
            }

            /// The limiter that keeps the buckets.
            pub fn limiter(&self) -> &$crate::RateLimiter {
                self.template.gate().limiter()
            }

            /// Starts a limit such as `"5/min"`. Routes that use one `name` share its buckets.
            pub fn limit(&self, name: &str, limits: impl Into<$crate::rules::LimitSet>) -> RouteLimit {
                RouteLimit { limits: self.clone(), rule: RuleBuilder::of(name, limits.into()) }
            }

            /// Starts a limit that has more of a rule's settings, such as tiers, a ban or refunds.
            /// The route stands for its `matching`, and the last step sets its key.
            pub fn rule(&self, rule: RuleBuilder) -> RouteLimit {
                RouteLimit { limits: self.clone(), rule: Ok(rule) }
            }
        }

        /// Limits with the same limiter, proxies, identity and form of responses. They apply none
        /// of its rules.
        impl From<$Adapter> for Limits {
            fn from(adapter: $Adapter) -> Self {
                let (rules, names) = (adapter.gate().rules(), $crate::http::route_limits::Names::default());
                // A set of rules has no name twice.
                rules.iter().for_each(|rule| drop(names.claim(rule)));
                Self { template: adapter.with_rules(rules.settings()), names }
            }
        }

        /// A limit that has yet to be told whom it counts.
        ///
        /// Each `per_` method fails if a limit or the name is wrong, or other limits have that name.
        #[derive(Debug)]
        #[must_use]
        pub struct RouteLimit {
            limits: Limits,
            rule: Result<RuleBuilder, RulesError>,
        }

        impl RouteLimit {
            /// Charges `tokens` for a request, until its handler reports a
            /// [`TrueCost`](crate::http::TrueCost).
            pub fn estimate(self, tokens: u64) -> Self {
                Self { rule: self.rule.map(|rule| rule.estimated_at(tokens)), ..self }
            }

            /// Gives each client's address a bucket.
            pub fn per_address(self) -> Result<$Adapter, RulesError> {
                self.build(|rule| rule.key(["ip"]), |_| None)
            }

            /// Gives a bucket to each `user` of an [`Identity`]. Other callers count by address.
            pub fn per_user(self) -> Result<$Adapter, RulesError> {
                self.build(|rule| rule.key(["identity.user"]), |_| None)
            }

            /// Gives a bucket to each key that `key` finds. Requests with none count by address.
            ///
            /// A caller who can choose the key gets a fresh allowance with each, so put a limit by
            /// address outside it. The key may be a credential, so it is stored and logged as a
            /// digest, and an exception names it as it would an API key.
            pub fn per_key<K: Into<$crate::Key>>(
                self,
                key: impl Fn(&$Request) -> Option<K> + Send + Sync + 'static,
            ) -> Result<$Adapter, RulesError> {
                let key = move |request: &$Request| Some(key(request)?.into().into_secret());
                let key = std::sync::Arc::new(key);
                self.build(|rule| rule.keyed_by(KeyPart::Function), |_| Some(Supplier::Key(key)))
            }

            /// `look_up` starts a request's look-up, and gives its result to the rule's policies.
            fn build_with_quotas(
                self,
                look_up: impl Fn(&$Request, Arc<QuotaPolicies>) -> Lookup + Send + Sync + 'static,
            ) -> Result<$Adapter, RulesError> {
                let supplier = |rule: &$crate::rules::Rule| {
                    let policies = Arc::new(QuotaPolicies::new(rule));
                    let start = move |request: &$Request| look_up(request, Arc::clone(&policies));
                    Some(Supplier::Quota(Arc::new(start)))
                };
                self.build(|rule| rule.keyed_by(KeyPart::Quota), supplier)
            }

            fn build(
                self,
                keyed: impl FnOnce(RuleBuilder) -> RuleBuilder,
                supplier: impl FnOnce(&$crate::rules::Rule) -> Option<Supplier<$Request, Lookup>>,
            ) -> Result<$Adapter, RulesError> {
                let Limits { template, names } = self.limits;
                let rules = template.gate().rules().of_route(keyed(self.rule?))?;
                names.claim(rules.at(0))?;
                let mut adapter = template.with_rules(rules.clone());
                adapter.supplier = supplier(rules.at(0));
                Ok(adapter)
            }
        }
    };
}

pub(crate) use route_limits;
