//! Works out whom an operator means, without storing a credential as a name.
//!
//! In the API and in exports each value says what it is: `name=acme`, `api-key=KEY`, an address.
//! Only a person may leave that out, and [`Context::typed_caller`] then adds it or asks.

use std::collections::BTreeSet;
use std::net::IpAddr;

use dripgate::Key;
use dripgate::exceptions::Caller;
use dripgate::rules::{KeyPart, Rule};
use percent_encoding::percent_decode_str;

use super::Context;
use crate::envoy_config::holds_secret;
use crate::problem::Problem;
use crate::text::{KEY_PREFIX, listed};

/// The longest word that passes for a name where a rule is keyed by a credential, and where none is.
const LONGEST_NAMES: [usize; 2] = [15, 64];

impl Context<'_> {
    pub(super) fn caller(&self, values: &[String], rule: Option<&Rule>) -> Result<Caller, Problem> {
        check_labels(values)?;
        let caller = match rule {
            Some(rule) => Caller::under(rule, values)?,
            None => Caller::from_values(values)?,
        };
        // Behind any label. A credential that is marked as one is a digest by now.
        let is_key = |text: &str| self.identities.is_api_key(text);
        let holds_key = |value: &String| {
            let mut rests = value.match_indices(['=', ' ']).map(|(at, _)| &value[at + 1..]);
            rests.any(is_key)
        };
        match written(&caller).iter().any(holds_key) {
            true => Err(Problem::bad_request("this is an API key: put api-key= before it")),
            false => Ok(caller),
        }
    }

    /// As [`caller`](Self::caller), for the words of a command or of the status page's field.
    pub(super) fn typed_caller(
        &self,
        words: &[String],
        rule: Option<&Rule>,
    ) -> Result<Caller, Problem> {
        let has_address = words.iter().any(|word| word.parse::<IpAddr>().is_ok());
        if has_address && words.iter().any(|word| word == "anonymous") {
            return Err(Problem::bad_request("for an anonymous caller, give the address alone"));
        }
        let is_alone = words.len() == 1;
        let values = words.iter().map(|word| self.labelled(word, is_alone).ok_or_else(unlabelled));
        self.caller(&values.collect::<Result<Vec<_>, _>>()?, rule)
    }

    /// `None` if it could be a name or a credential.
    fn labelled(&self, typed: &str, is_alone: bool) -> Option<String> {
        let word = typed.trim();
        if word.starts_with(KEY_PREFIX) || self.identities.owner_of(word).is_some() {
            return Some(format!("api-key={word}"));
        }
        if !is_bare(typed) {
            return Some(typed.to_owned());
        }
        let has_credentials = self.rules.iter().flat_map(Rule::key_parts).any(is_credential);
        let is_short = word.len() <= LONGEST_NAMES[usize::from(!has_credentials)];
        // A log shows `josé` as `jos%C3%A9`.
        let decoded = percent_decode_str(word).decode_utf8_lossy();
        let name = if Key::from(&*decoded).to_string() == word { &*decoded } else { word };
        match word.contains(char::is_whitespace) {
            true => None,
            _ if is_alone && has_credentials && !self.knows_names() => {
                Some(format!("api-key={word}"))
            }
            _ => {
                (is_short || name.contains('@') || !name.is_ascii()).then(|| format!("name={name}"))
            }
        }
    }

    /// Whether any caller could be known by a name.
    fn knows_names(&self) -> bool {
        let is_name = |part: &KeyPart| *part != KeyPart::Ip && !is_credential(part);
        let takes_names =
            |rule: &Rule| !self.rules.judges_requests(rule) || rule.key_parts().iter().any(is_name);
        !self.identities.are_unset() || self.rules.iter().any(takes_names)
    }

    /// Says where a bare name may reach more or less than was meant.
    pub(super) fn note_on_name(&self, caller: &Caller) -> Option<String> {
        caller.as_name()?;
        let parts = || self.rules.iter().flat_map(Rule::key_parts);
        let of_identity = |part: &&KeyPart| matches!(part, KeyPart::Identity(_));
        let fields = BTreeSet::from_iter(parts().filter(of_identity).map(ToString::to_string));
        let is_asked_for = |part: &&KeyPart| {
            matches!(part, KeyPart::Path(_) | KeyPart::Query(_) | KeyPart::Body(_))
        };
        if let (Some(first), 2..) = (fields.first(), fields.len()) {
            let all = listed(&fields, " and ");
            return Some(format!("the name fits {all}; write {first}={caller} to mean only one"));
        }
        let asked_for = BTreeSet::from_iter(parts().filter(is_asked_for).map(ToString::to_string));
        let all = asked_for.first().map(|_| listed(&asked_for, " or "))?;
        Some(format!("the name does not fit {all}, unless its rule is named too"))
    }
}

/// Its values, with `name=` before each name.
pub(super) fn written(caller: &Caller) -> Vec<String> {
    let label = |value: String| if is_bare(&value) { format!("name={value}") } else { value };
    caller.values().into_iter().map(label).collect()
}

/// Fails unless each value says what it is.
pub(super) fn check_labels(values: &[String]) -> Result<(), Problem> {
    values.iter().try_for_each(|value| match is_bare(value) {
        true => Err(unlabelled()),
        false => Ok(value.parse::<Caller>().map(drop)?),
    })
}

/// Whether it is mere text: no address or digest, and with no label.
fn is_bare(value: &str) -> bool {
    value.parse::<Caller>().is_ok_and(|caller| caller == Caller::name(value.trim()))
}

fn unlabelled() -> Problem {
    Problem::bad_request(
        "this could be a name or a credential, which must not be stored: \
         put name= or api-key= before it, without any header's name",
    )
}

fn is_credential(part: &KeyPart) -> bool {
    holds_secret(&part.to_string())
}
