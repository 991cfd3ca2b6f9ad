//! Whom an exception is for, and how that is written.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use smol_str::SmolStr;

use crate::error::quoted;
use crate::key::address::{IPV6_PREFIX, client_address};
use crate::rules::Rule;
use crate::rules::key_part::{ANONYMOUS, is_secret_name};
use crate::rules::network::client_range;
use crate::rules::spelling::{fold, is_invisible};
use crate::{Error, Key, Result};

const MAX_VALUES: usize = 16;
const MAX_DIGESTS: usize = 4;
const MAX_FIELD_BYTES: usize = 128;

/// Whom an exception is for. It holds a credential only as a digest.
///
/// | Text | Means |
/// |---|---|
/// | `203.0.113.7`, `203.0.113.0/24`, `2001:db8::/32` | An address or a range. A lone IPv6 address stands for its /64. |
/// | `acme`, `name=acme` | A name, such as a user or a tenant |
/// | `identity.tenant=acme` | That value of that field alone |
/// | `api-key=KEY` | An API key or another credential |
/// | `#ba7816bf8f01cfea414140de5dae2223`, `sha256:…` | One by its digest, as in a log or a key file |
#[derive(Clone, Debug)]
pub struct Caller {
    pub(super) who: Who,
    /// The digests of a credential's other spellings. They play no part in telling callers apart.
    pub(super) spellings: Box<[Box<[u8]>]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Who {
    Network(IpNet),
    /// The bytes of a [`Key`], and the only identity field that may hold them.
    Key(Box<[u8]>, Option<SmolStr>),
}

impl Caller {
    fn of(who: Who) -> Self {
        Self { who, spellings: Box::default() }
    }

    fn of_key(key: &Key) -> Self {
        Self::of(Who::Key(key.as_bytes().into(), None))
    }

    /// A name, taken as it is. Use it for text from users, which `parse` might read as a range.
    pub fn name(name: &str) -> Self {
        Self::of_key(&name.into())
    }

    /// An API key or another credential, with or without `Bearer`.
    pub fn api_key(key: &str) -> Self {
        let scheme = key.trim().split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("bearer"));
        let key = scheme.map_or(key, |(_, key)| key).trim();
        let digest = |text: &str| Box::<[u8]>::from(Key::digest(text.as_bytes()).as_bytes());
        // A key file has the digest of the exact text, and a rule's key that of the folded text.
        let (exact, bearer) = (digest(key), format!("Bearer {key}"));
        let others = [digest(&fold(key)), digest(&bearer), digest(&fold(&bearer))];
        let spellings = others.into_iter().filter(|it| *it != exact).collect();
        Self { who: Who::Key(exact, None), spellings }
    }

    /// Reads one value in any form, or several as the parts of a key. [`values`](Self::values) is
    /// its inverse.
    ///
    /// # Errors
    ///
    /// If one is empty, or looks like an address or a digest and is none.
    pub fn from_values(values: &[impl AsRef<str>]) -> Result<Self> {
        match values {
            [only] => only.as_ref().parse(),
            _ => key_of(values, |_, value| value.into()),
        }
    }

    /// As [`from_values`](Self::from_values), but spelt as `rule` spells its keys: credentials become
    /// digests, and an IPv6 address stands for the rule's prefix.
    ///
    /// # Errors
    ///
    /// As `from_values`.
    pub fn under(rule: &Rule, values: &[impl AsRef<str>]) -> Result<Self> {
        let spelt = |at: usize, value: &str| rule.0.recipe.part(at, value).unwrap_or("".into());
        let [only] = values else { return key_of(values, spelt) };
        let caller = Self::read(only.as_ref(), rule.ipv6_prefix())?;
        // From the text, since a long name has become a digest before the rule could spell it.
        let name = only.as_ref().strip_prefix("name=").unwrap_or(only.as_ref().trim());
        Ok(match ((caller == Self::name(name)).then_some(name), rule.key_parts()) {
            (Some(name), [part]) if part.is_secret() => Self::api_key(name),
            (Some(name), [part]) if part.is_chosen_by_caller() => Self::of_key(&spelt(0, name)),
            _ => caller,
        })
    }

    /// The name, if that is all it is.
    pub fn as_name(&self) -> Option<&str> {
        let Who::Key(bytes, None) = &self.who else { return None };
        str::from_utf8(bytes).ok()
    }

    /// The identity field that it is confined to.
    pub fn field(&self) -> Option<&str> {
        let Who::Key(_, field) = &self.who else { return None };
        field.as_deref()
    }

    /// Whether an exception for it holds for `other` too, as that for a range does for an address.
    pub fn covers(&self, other: &Self) -> bool {
        match (&self.who, &other.who) {
            (Who::Network(wide), Who::Network(narrow)) => wide.contains(narrow),
            (Who::Key(own, field), Who::Key(theirs, their_field)) => {
                (field.is_none() || field == their_field)
                    && (own == theirs || self.spellings.contains(theirs))
            }
            _ => false,
        }
    }

    pub(super) fn is_secret(&self) -> bool {
        matches!(self.who, Who::Key(_, None)) && self.as_name().is_none() && !self.is_whole_key()
    }

    /// Whether only a value's digest finds it, be it a credential or one field's value.
    pub(super) fn is_digested(&self) -> bool {
        self.is_secret()
            || matches!(&self.who, Who::Key(it, Some(_)) if str::from_utf8(it).is_err())
    }

    /// Whether it is a whole key that only a rule gives a meaning: several parts, or none.
    pub(super) fn is_whole_key(&self) -> bool {
        let Who::Key(bytes, _) = &self.who else { return false };
        Key::parts_in(bytes).count() > 1 || **bytes == *Key::global().as_bytes()
    }

    /// False for a whole key that no request could have under the rule.
    pub(super) fn fits(&self, rule: &Rule) -> bool {
        let (Who::Key(bytes, _), true) = (&self.who, self.is_whole_key()) else { return true };
        let parts = Vec::from_iter(Key::parts_in(bytes));
        match (&*parts, rule.key_parts().len()) {
            ([_global], count) => count == 0,
            // Where a key has several parts, a number after the mark says which were missing.
            (parts, count) => match parts.get(count..) {
                Some([]) => true,
                Some([mark, missing @ ..]) => {
                    *mark == ANONYMOUS.as_bytes() && missing.len() == usize::from(count > 1)
                }
                None => false,
            },
        }
    }

    /// How it is written, with a value for each part of a key.
    pub fn values(&self) -> Vec<String> {
        let mut values = self.short_values();
        values[0].extend(self.spellings.iter().map(|digest| format!(",{}", shown(digest))));
        values
    }

    fn short_values(&self) -> Vec<String> {
        let value = |part: &[u8]| match str::from_utf8(part) {
            Ok(name) if !is_plain_name(name) => format!("name={name}"),
            _ => shown(part),
        };
        match &self.who {
            Who::Network(IpNet::V4(one)) if one.prefix_len() == 32 => vec![one.addr().to_string()],
            Who::Network(network) => vec![network.to_string()],
            Who::Key(part, Some(field)) => vec![format!("identity.{field}={}", shown(part))],
            Who::Key(bytes, None) => Key::parts_in(bytes).map(value).collect(),
        }
    }

    fn read(text: &str, ipv6_prefix: u8) -> Result<Self> {
        if let Some(name) = text.strip_prefix("name=") {
            return Ok(Self::name(name));
        }
        let text = text.trim();
        match text.split_once('=').map(|(what, value)| (what.trim(), value.trim())) {
            Some(("api-key" | "api_key", key)) if !key.is_empty() => return Ok(Self::api_key(key)),
            Some((what, value)) if what.starts_with("identity.") => {
                return Self::read_field(&what["identity.".len()..], value);
            }
            Some(("ip", address)) => return read_network(address, ipv6_prefix),
            // The value is left out of the message, since it may be a credential.
            Some(_) => {
                return Err(Error::invalid(
                    "before an `=`, write identity.FIELD, api-key or name, and a value after it",
                ));
            }
            None => {}
        }
        match text {
            "" => Err(Error::invalid("name a caller: an address, a range, a user or an API key")),
            "*" => Ok(Self::of_key(&Key::global())),
            _ if looks_like_a_digest(text) => read_digests(text),
            _ if looks_like_an_address(text) => read_network(text, ipv6_prefix),
            _ if text.contains(is_invisible) => Err(Error::invalid(
                "the caller has an invisible character; if that is meant, put name= before it",
            )),
            _ => Ok(Self::name(text)),
        }
    }

    fn read_field(field: &str, value: &str) -> Result<Self> {
        if field.is_empty() || field.len() > MAX_FIELD_BYTES || value.is_empty() {
            return Err(Error::invalid("write a field and its value, as in identity.user=alice"));
        }
        let value = Key::from_shown_digest(value).unwrap_or_else(|| match is_secret_name(field) {
            true => Key::digest(value.as_bytes()),
            false => value.into(),
        });
        Ok(Self::of(Who::Key(value.as_bytes().into(), Some(field.into()))))
    }
}

/// A part of a key: its text, or `#` and a digest.
fn shown(part: &[u8]) -> String {
    str::from_utf8(part).map_or_else(|_| Key::from_bytes(part).to_string(), str::to_owned)
}

fn is_plain_name(text: &str) -> bool {
    text.parse::<Caller>().is_ok_and(|caller| caller.as_name() == Some(text))
}

fn key_of(values: &[impl AsRef<str>], spell: impl Fn(usize, &str) -> Key) -> Result<Caller> {
    if !(1..=MAX_VALUES).contains(&values.len()) {
        return Err(Error::invalid(format!("name the caller by 1 to {MAX_VALUES} values")));
    }
    let part = |(position, value): (usize, &str)| {
        if let Some(("api-key" | "api_key", key)) = value.trim().split_once('=') {
            // Even where the rule would keep this part as text, a credential is not.
            let spelt = spell(position, key.trim());
            let is_text = str::from_utf8(spelt.as_bytes()).is_ok();
            return if is_text { Key::digest(fold(key.trim()).as_bytes()) } else { spelt };
        }
        let name = value.strip_prefix("name=").unwrap_or(value.trim());
        Key::from_shown_digest(value).unwrap_or_else(|| spell(position, name))
    };
    Ok(Caller::of_key(&values.iter().map(AsRef::as_ref).enumerate().map(part).collect()))
}

fn looks_like_a_digest(text: &str) -> bool {
    text.starts_with('#') || text.starts_with("sha256:")
}

fn read_digests(text: &str) -> Result<Caller> {
    let read = |text: &str| {
        let whole = text.strip_prefix("sha256:").filter(|hex| hex.len() == 64 && hex.is_ascii());
        let short = whole.map_or(text.to_owned(), |hex| format!("#{}", &hex[..32]));
        Key::from_shown_digest(&short).map(|key| Box::<[u8]>::from(key.as_bytes()))
    };
    match text.splitn(MAX_DIGESTS, ',').map(read).collect::<Option<Vec<_>>>().as_deref() {
        Some([first, others @ ..]) => {
            Ok(Caller { who: Who::Key(first.clone(), None), spellings: others.into() })
        }
        _ => Err(Error::invalid("a digest is # and 32 hexadecimal digits, or sha256: and 64")),
    }
}

/// A mistyped address must not become a name, which would block nobody.
fn looks_like_an_address(text: &str) -> bool {
    let head = text.split(['/', '%']).next().unwrap_or_default();
    let is_made_of = |allowed: &str| head.chars().all(|it| allowed.contains(it));
    let fewest_dots = if text.contains('/') { 1 } else { 2 };
    (head.matches('.').count() >= fewest_dots && is_made_of("0123456789.:*-, x"))
        || (head.matches(':').count() >= 2 && is_made_of("0123456789abcdefABCDEF:.[]*"))
}

fn read_network(text: &str, ipv6_prefix: u8) -> Result<Caller> {
    let lone = |address| client_network(address, ipv6_prefix);
    match text.parse().map(client_range).or_else(|_| text.parse().map(lone)) {
        Ok(network) if network.prefix_len() == 0 => {
            Err(Error::invalid(format!("{network} is every address, and not one caller")))
        }
        Ok(network) => Ok(Caller::of(Who::Network(network.trunc()))),
        Err(_) => Err(Error::invalid(format!(
            "{} is not an address or a range; write 203.0.113.7, 203.0.113.0/24 or 2001:db8::/32, \
             or put name= before a name",
            quoted(text)
        ))),
    }
}

fn client_network(address: IpAddr, ipv6_prefix: u8) -> IpNet {
    match client_address(address) {
        address @ IpAddr::V6(_) => IpNet::new_assert(address, ipv6_prefix).trunc(),
        address => address.into(),
    }
}

impl FromStr for Caller {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text, IPV6_PREFIX)
    }
}

/// The client at this address, which for IPv6 is its /64.
impl From<IpAddr> for Caller {
    fn from(address: IpAddr) -> Self {
        Self::of(Who::Network(client_network(address, IPV6_PREFIX)))
    }
}

impl From<Ipv4Addr> for Caller {
    fn from(address: Ipv4Addr) -> Self {
        IpAddr::V4(address).into()
    }
}

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        self.who == other.who
    }
}

impl Eq for Caller {}

/// It is safe in a log or on a terminal.
impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let safe = |value: &String| match format!("{value:?}") {
            quoted if quoted.len() > value.len() + 2 || value.contains(' ') => quoted,
            _ => value.clone(),
        };
        f.write_str(&Vec::from_iter(self.short_values().iter().map(safe)).join(" "))
    }
}
