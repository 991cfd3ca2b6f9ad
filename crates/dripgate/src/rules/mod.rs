//! Which requests get which policy under which key, from a TOML file or from code.
//!
//! ```
//! use dripgate::rules::Rules;
//!
//! let rules: Rules = r#"
//!     [[rule]]
//!     name = "api"
//!     match = ["/api/**"]
//!     key = ["identity.user"]
//!     limits.minute = "100/min"
//!     tiers.premium.minute = "1000/min"
//! "#
//! .parse()?;
//! assert_eq!(rules.get("api").map(|rule| rule.cost()), Some(1));
//! # Ok::<(), dripgate::rules::RulesError>(())
//! ```

// Only the gate matches requests, and exports the helpers for that.
#![cfg_attr(not(feature = "http"), allow(dead_code, unreachable_pub))]

mod allow;
mod builder;
mod changed_limits;
pub(crate) mod cost_body;
pub(crate) mod error;
mod field;
mod file;
pub(crate) mod key_part;
pub(crate) mod network;
pub(crate) mod origin;
mod override_batches;
pub(crate) mod pattern;
mod read;
mod read_limit;
mod read_policy;
#[cfg(any(feature = "tower", feature = "actix"))]
pub(crate) mod route;
mod rule;
mod rule_builder;
mod secrets;
pub(crate) mod segment;
#[cfg(feature = "serde")]
mod serde;
pub(crate) mod set;
pub(crate) mod spelling;
mod tier_order;
mod variants;
pub(crate) mod warnings;

pub use self::builder::RulesBuilder;
pub use self::error::RulesError;
pub use self::file::RulesFile;
pub use self::key_part::KeyPart;
pub use self::pattern::Pattern;
#[cfg(any(feature = "tower", feature = "actix"))]
pub use self::route::LimitSet;
pub use self::rule::{Preflights, Rule};
pub use self::rule_builder::RuleBuilder;
pub use self::set::{ErrorStyle, HeaderStyle, Rules};

type Result<T, E = RulesError> = std::result::Result<T, E>;

/// Whether the text can name a rule, a capture or a part of a host.
fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Checks the name of a header, and gives it in lower case.
fn parse_header_name(text: &str) -> Result<String> {
    match text.split('.').all(is_name) {
        true => Ok(text.to_ascii_lowercase()),
        false => Err(RulesError::new(format!("{text:?} is not the name of a header"))),
    }
}
