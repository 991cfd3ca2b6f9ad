//! The parts that a rule's key is made of.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use toml::Spanned;

use super::spelling::{INNER_SLASH, decode_segment, fold, is_invisible, may_be_trimmed};
use super::{Result, RulesError, parse_header_name};
use crate::Key;
use crate::limit::check_range;

/// A field or a capture with one of these in its name is taken to be a credential.
const SECRET_WORDS: [&str; 5] = ["key", "token", "secret", "password", "session"];

/// Follows the parts of a key in which an address stands in for one.
pub(crate) const ANONYMOUS: &str = "anonymous";

/// What a capture takes from a segment. Backends disagree on whether one goes on past some characters,
/// but agree up to them. Some decode it again, so `a%40b` is one with `a@b`.
pub(crate) fn captured(segment: &str) -> Cow<'_, str> {
    match segment.contains('%') {
        true => undisputed_start(&decode_segment(segment)).into_owned().into(),
        false => undisputed_start(segment),
    }
}

fn undisputed_start(segment: &str) -> Cow<'_, str> {
    let head = segment.split([';', '\\', '#', '\0']).next().unwrap_or(segment);
    fold(head.split(INNER_SLASH).next().unwrap_or(head).trim_matches(may_be_trimmed))
}

/// Whether a field with this name is taken to be a credential.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// Whether an entry of Envoy's is a credential's header, whose field is secret only with `_secret` added.
#[cfg(feature = "http")]
pub fn needs_secret_suffix(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    (name.contains("authorization") || name.contains("cookie")) && !is_secret_name(&name)
}

pub(super) fn check_ipv6_prefix(bits: &Spanned<u8>) -> Result<u8> {
    let prefix = *bits.get_ref();
    check_range("ipv6_prefix", prefix.into(), 16..=128)
        .map_err(|why| RulesError::at(bits.span(), why))?;
    Ok(prefix)
}

/// Checks the name of a body's field, and gives a form's `user[email]` as `user.email`.
fn parse_field_name(text: &str) -> Result<String> {
    let dotted = text.replace('[', ".").replace(']', "");
    let names_a_field = |step: &str| step.contains(char::is_alphabetic);
    match dotted.split('.').all(names_a_field) {
        true => Ok(dotted),
        false => Err(RulesError::new(format!("{text:?} is not the name of a field")).with_help(
            "write \"body.email\" or \"body.user.email\"; a list's item cannot be a key",
        )),
    }
}

/// Where one part of a rule's key comes from. It displays as a rules file writes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyPart {
    /// `ip`: the client's address.
    Ip,
    /// `identity.NAME`: a field that the application has verified.
    Identity(String),
    /// `path.NAME`: the segment that `{NAME}` stands for.
    Path(String),
    /// `header.NAME`: a request header.
    Header(String),
    /// `query.NAME`: a query parameter.
    Query(String),
    /// `body.NAME`: a field of a JSON or form body. Dots lead into nested objects.
    Body(String),
    /// What a function of the application's makes of the request. No rules file can name it.
    Function,
    /// The key of a quota that the application has looked up. No rules file can name it either.
    Quota,
}

impl KeyPart {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (source, name) = text.split_once('.').unwrap_or((text, ""));
        match (source.to_ascii_lowercase().as_str(), name) {
            ("ip", "") => Ok(Self::Ip),
            ("global", "") => Err(RulesError::new("\"global\" is not a part of a key")
                .with_help("write key = [] for one bucket that everybody shares")),
            ("identity" | "path" | "header" | "query" | "body", "") => {
                Err(RulesError::new(format!("{text:?} needs a name"))
                    .with_help(format!("write \"{source}.NAME\"")))
            }
            ("identity", _) => Ok(Self::Identity(name.to_owned())),
            ("path", _) => Ok(Self::Path(name.to_owned())),
            ("header", _) => parse_header_name(name).map(Self::Header),
            ("query", _) => Ok(Self::Query(name.to_owned())),
            ("body", _) => parse_field_name(name).map(Self::Body),
            _ => {
                let name = if name.is_empty() { "NAME" } else { name };
                let named =
                    ["identity", "path", "header", "query", "body"].map(|s| format!("{s}.{name}"));
                let known: Vec<_> = ["ip"].into_iter().chain(named.iter().map(|s| &**s)).collect();
                Err(RulesError::unknown("key", text, &known))
            }
        }
    }

    /// Whether the caller can set it to anything.
    pub(crate) fn is_chosen_by_caller(&self) -> bool {
        !matches!(self, Self::Ip | Self::Identity(_) | Self::Function | Self::Quota)
    }

    pub(crate) fn is_secret(&self) -> bool {
        match self {
            Self::Ip | Self::Quota => false,
            Self::Function | Self::Header(_) | Self::Query(_) | Self::Body(_) => true,
            Self::Identity(name) | Self::Path(name) => is_secret_name(name),
        }
    }
}

impl fmt::Display for KeyPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Identity(name) => write!(f, "identity.{name}"),
            Self::Path(name) => write!(f, "path.{name}"),
            Self::Header(name) => write!(f, "header.{name}"),
            Self::Query(name) => write!(f, "query.{name}"),
            Self::Body(name) => write!(f, "body.{name}"),
            Self::Function => f.write_str("a function of the request"),
            Self::Quota => f.write_str("a quota's key"),
        }
    }
}

/// How a rule turns values into a key.
#[derive(Clone, Debug)]
pub(crate) struct KeyRecipe {
    pub(crate) parts: Vec<KeyPart>,
    is_secret: Vec<bool>,
    pub(super) ipv6_prefix: u8,
}

impl KeyRecipe {
    pub(super) fn new(parts: Vec<KeyPart>, ipv6_prefix: u8) -> Self {
        Self { is_secret: parts.iter().map(KeyPart::is_secret).collect(), parts, ipv6_prefix }
    }

    /// The part of a key that `value` makes at `position`. `None` if nothing is left of it.
    pub(crate) fn part(&self, position: usize, value: &str) -> Option<Key> {
        let value = match self.parts.get(position) {
            None => return Some(value.into()),
            Some(KeyPart::Ip) => {
                return Some(value.parse().map_or_else(|_| value.into(), |ip| self.address(ip)));
            }
            Some(KeyPart::Identity(_) | KeyPart::Function | KeyPart::Quota) => value.into(),
            Some(KeyPart::Path(_)) => captured(value),
            // Backends take any spacing after the scheme, so it must not make a new key.
            Some(KeyPart::Header(name)) if name.ends_with("authorization") => {
                let words = value.split(may_be_trimmed).filter(|word| !word.is_empty());
                fold(&words.collect::<Vec<_>>().join(" ")).into_owned().into()
            }
            Some(KeyPart::Header(_) | KeyPart::Query(_)) => {
                fold(value.trim_matches(may_be_trimmed))
            }
            // PHP and Java also trim control characters, and JavaScript a byte-order mark.
            Some(KeyPart::Body(_)) => {
                fold(value.trim_matches(|c| may_be_trimmed(c) || is_invisible(c) || c.is_control()))
            }
        };
        match self.is_secret[position] {
            _ if value.is_empty() => None,
            true => Some(Key::digest(value.as_bytes())),
            false => Some(Key::from(&*value)),
        }
    }

    #[inline]
    pub(crate) fn address(&self, ip: IpAddr) -> Key {
        Key::client(ip, self.ipv6_prefix)
    }

    /// Joins the parts that `find` gives. The client's address stands in for any that is missing.
    #[inline]
    pub(crate) fn assemble<E>(
        &self,
        address: impl Fn() -> std::result::Result<IpAddr, E>,
        find: impl Fn(usize, &KeyPart) -> std::result::Result<Option<Key>, E>,
    ) -> std::result::Result<Key, E> {
        if let [KeyPart::Ip] = *self.parts {
            return address().map(|ip| self.address(ip));
        }
        let mut key = Key::global();
        let mut missing = 0u32;
        for (position, part) in self.parts.iter().enumerate() {
            let found = if *part == KeyPart::Ip { None } else { find(position, part)? };
            missing |= u32::from(found.is_none() && *part != KeyPart::Ip) << position;
            key.push(found.map_or_else(|| address().map(|ip| self.address(ip)), Ok)?);
        }
        // Extra parts keep an address apart from a user who has taken it as a name.
        if missing != 0 {
            key.push(ANONYMOUS);
            if self.parts.len() > 1 {
                key.push(missing);
            }
        }
        Ok(key)
    }

    /// As [`of_values`](Self::of_values), but a secret may be given as the digest that logs show.
    /// No caller's value is read this way, or a log would be as good as the secret.
    pub(super) fn of_override(&self, values: &[String]) -> Key {
        let part = |(position, value): (usize, &String)| {
            let digest = Key::from_shown_digest(value).filter(|_| self.is_secret[position]);
            digest.or_else(|| self.part(position, value)).unwrap_or_else(|| "".into())
        };
        values.iter().enumerate().map(part).collect()
    }

    pub(super) fn of_values(&self, values: &[impl AsRef<str>]) -> Key {
        if self.parts.is_empty() {
            return Key::global();
        }
        let part = |(position, value)| self.part(position, value).unwrap_or_else(|| "".into());
        values.iter().map(AsRef::as_ref).enumerate().map(part).collect()
    }
}
