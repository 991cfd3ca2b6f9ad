//! Callers whom a rule leaves alone.

use super::network::Networks;
use super::{KeyPart, Result, RulesError};

#[derive(Clone, Debug, Default)]
pub(crate) struct AllowList {
    pub(crate) networks: Networks,
    /// Pairs of an identity field and its value.
    pub(crate) identities: Vec<(String, String)>,
    pub(crate) tiers: Vec<String>,
}

impl AllowList {
    pub(super) fn add(&mut self, entry: &str) -> Result<()> {
        const FORMS: &str = "write \"10.0.0.0/8\", \"identity.user=admin\" or \"tier=internal\"";
        let Some((what, value)) = entry.split_once('=') else {
            return self.networks.add(entry).map(drop).map_err(|error| error.with_help(FORMS));
        };
        let (what, value) = (what.trim(), value.trim().to_owned());
        match KeyPart::parse(what) {
            _ if value.is_empty() => {
                return Err(RulesError::new(format!("{what:?} has no value")).with_help(FORMS));
            }
            Ok(KeyPart::Identity(field)) => self.identities.push((field, value)),
            _ if what.eq_ignore_ascii_case("tier") => self.tiers.push(value),
            _ => {
                let message = format!("{what:?} is not verified, so it cannot exempt a caller");
                return Err(RulesError::new(message).with_help(FORMS));
            }
        }
        Ok(())
    }
}
