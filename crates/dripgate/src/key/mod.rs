pub(crate) mod address;
#[cfg(feature = "http")]
pub(crate) mod shown;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;

/// Who is limited: a string, a number, an address, or a tuple of them.
///
/// A part is its text, so `42` and `"42"` are one key, and an address can be looked up as people
/// write it. Parts never run together: `("a:b", "c")` and `("a", "b:c")` are different keys. A part
/// of more than 128 bytes is replaced by its digest. On a Redis Cluster, keys with the same first
/// part share a slot.
///
/// An IPv6 address stands for its whole /64, since one subscriber owns all of it:
/// `2001:db8::7` is the key `"2001:db8::"`. [`exact_address`](Self::exact_address) keeps every bit.
///
/// `Display` escapes the key, so it is safe in a log or on a terminal.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// The bytes, then zeros, unless they have spilled. Plain fields stay in registers, which those
    /// of a `SmallVec` do not.
    inline: [u8; INLINE],
    length: usize,
    spilled: Option<Box<[u8]>>,
}

const INLINE: usize = 64;
/// A key up to this long fits two words together with its length.
const SHORT: usize = 15;

// None of these bytes occurs in UTF-8, so no text can pass for another key.
const SEPARATOR: u8 = 0xFF;
const GLOBAL: u8 = 0xFE;
const DIGEST: u8 = 0xFD;

const DIGEST_BYTES: usize = 16;
/// The start of a SHA-256.
pub(crate) type Digest = [u8; DIGEST_BYTES];
pub(crate) const LONGEST_PART: usize = 128;

/// Braces would capture a Cluster's hash tag, and a colon would run parts together.
pub(crate) const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b'{').add(b'}').add(b':').add(b'#').add(b'*');

impl Key {
    /// The key with no parts, for one bucket that every caller shares.
    #[inline]
    pub fn global() -> Self {
        Self::short(GLOBAL.into(), 1)
    }

    /// Appends the parts of another key.
    #[inline]
    pub fn push(&mut self, parts: impl Into<Key>) {
        let parts = parts.into();
        if self.is_global() {
            *self = parts;
        } else if !parts.is_global() {
            *self = self.beside(parts);
        }
    }

    /// Appends the digest of an API key or a token, so that it is never stored or logged.
    pub fn push_secret(&mut self, secret: impl AsRef<[u8]>) {
        self.push(Self::digest(secret.as_ref()));
    }

    /// A longer key with the same first part, and so in the same slot of a Cluster.
    #[inline]
    pub(crate) fn beside(&self, parts: impl Into<Key>) -> Self {
        let mut joined = SmallVec::<[u8; INLINE]>::from_slice(self.as_bytes());
        joined.push(SEPARATOR);
        joined.extend_from_slice(parts.into().as_bytes());
        Self::from_bytes(&joined)
    }

    /// Its digest, unless it is one already, as long text is.
    #[cfg(any(feature = "tower", feature = "actix"))]
    pub(crate) fn into_secret(self) -> Self {
        match self.as_bytes() {
            [DIGEST, rest @ ..] if rest.len() == 2 * DIGEST_BYTES => self,
            bytes => Self::digest(bytes),
        }
    }

    pub(crate) fn digest(bytes: &[u8]) -> Self {
        Self::of_digest(&short_digest(&Sha256::digest(bytes).into()))
    }

    pub(crate) fn of_digest(digest: &Digest) -> Self {
        let mut text = [DIGEST; 1 + 2 * DIGEST_BYTES];
        hex::encode_to_slice(digest, &mut text[1..]).expect("the sizes match");
        Self::from_bytes(&text)
    }

    /// The key that displays as `text`, if that is `#` and a digest.
    #[cfg(feature = "rules")]
    pub(crate) fn from_shown_digest(text: &str) -> Option<Self> {
        let mut digest = [0; DIGEST_BYTES];
        hex::decode_to_slice(text.strip_prefix('#')?, &mut digest).ok()?;
        Some(Self::of_digest(&digest))
    }

    #[inline]
    pub(crate) fn is_global(&self) -> bool {
        self.length == 1 && self.inline[0] == GLOBAL
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.spilled.as_deref().unwrap_or_else(|| &self.inline[..self.length])
    }

    /// A short key as a number, whose highest byte is its length plus one.
    #[inline(always)]
    pub(crate) fn as_number(&self) -> Option<u128> {
        let word = |index: usize| u64::from_le_bytes(self.inline.as_chunks().0[index]);
        let high = word(1) | (self.length as u64 + 1) << 56;
        (self.length <= SHORT).then_some(u128::from(word(0)) | u128::from(high) << 64)
    }

    /// The inverse of [`as_bytes`](Self::as_bytes).
    #[inline(always)]
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        // Two reads that overlap cover any length, and spare a call to `memcpy`.
        fn ends<const N: usize>(bytes: &[u8], read: fn([u8; N]) -> u128) -> Option<u128> {
            let (first, last) = (bytes.first_chunk()?, bytes.last_chunk()?);
            Some(read(*first) | read(*last) << (8 * (bytes.len() - N)))
        }
        if bytes.len() > SHORT {
            let Self { inline, length, spilled } = Self::long(bytes);
            return Self { inline, length, spilled };
        }
        let text = ends(bytes, |chunk| u64::from_le_bytes(chunk).into())
            .or_else(|| ends(bytes, |chunk| u32::from_le_bytes(chunk).into()))
            .unwrap_or_else(|| bytes.iter().rfold(0, |text, &byte| text << 8 | u128::from(byte)));
        Self::short(text, bytes.len())
    }

    #[inline(always)]
    fn short(text: u128, length: usize) -> Self {
        let mut inline = [0; INLINE];
        inline[..8].copy_from_slice(&(text as u64).to_le_bytes());
        inline[8..16].copy_from_slice(&((text >> 64) as u64).to_le_bytes());
        Self { inline, length, spilled: None }
    }

    #[inline(never)]
    fn long(bytes: &[u8]) -> Self {
        let mut key = Self::short(0, bytes.len());
        match key.inline.get_mut(..bytes.len()) {
            Some(start) => start.copy_from_slice(bytes),
            None => key.spilled = Some(bytes.into()),
        }
        key
    }

    /// Whether it is one part, and that is no digest.
    #[cfg(feature = "http")]
    #[inline]
    pub(crate) fn is_plain_text(&self) -> bool {
        self.as_bytes().iter().all(|&byte| byte < DIGEST)
    }

    /// The parts in a key's bytes.
    #[inline]
    pub(crate) fn parts_in(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        bytes.split(|&byte| byte == SEPARATOR)
    }

    /// Each part as printable ASCII without braces or colons, and never empty.
    pub(crate) fn escaped_parts(&self) -> impl Iterator<Item = impl Iterator<Item = &str>> {
        Self::parts_in(self.as_bytes()).map(|part| {
            let (mark, text) = match part {
                [] => ("%", part),
                [GLOBAL, rest @ ..] => ("*", rest),
                [DIGEST, rest @ ..] => ("#", rest),
                _ => ("", part),
            };
            std::iter::once(mark).chain(percent_encode(text, ESCAPED))
        })
    }
}

pub(crate) fn short_digest(sha256: &[u8; 32]) -> Digest {
    std::array::from_fn(|position| sha256[position])
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_bytes().hash(state);
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_bytes().cmp(other.as_bytes())
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A space parts them here, which leaves the colons of an IPv6 address readable.
        for (index, part) in self.escaped_parts().enumerate() {
            f.write_str(if index == 0 { "" } else { " " })?;
            for piece in part {
                f.write_str(if piece == "%3A" { ":" } else { piece })?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

impl From<&str> for Key {
    #[inline(always)]
    fn from(text: &str) -> Self {
        if text.len() > LONGEST_PART {
            return Self::digest(text.as_bytes());
        }
        Self::from_bytes(text.as_bytes())
    }
}

macro_rules! from_texts {
    ($($text:ty),+) => {$(
        impl From<$text> for Key {
            #[inline]
            fn from(text: $text) -> Self {
                Self::from(&text)
            }
        }

        impl From<&$text> for Key {
            #[inline]
            fn from(text: &$text) -> Self {
                Self::from(&**text)
            }
        }
    )+};
}

from_texts!(String, Box<str>, Rc<str>, Arc<str>, Cow<'_, str>);

impl From<&Key> for Key {
    #[inline]
    fn from(key: &Key) -> Self {
        Self::from_bytes(key.as_bytes())
    }
}

impl From<()> for Key {
    fn from((): ()) -> Self {
        Self::global()
    }
}

macro_rules! from_integers {
    ($($integer:ty),+) => {$(
        impl From<$integer> for Key {
            #[inline]
            fn from(number: $integer) -> Self {
                itoa::Buffer::new().format(number).into()
            }
        }

        impl From<&$integer> for Key {
            #[inline]
            fn from(number: &$integer) -> Self {
                Self::from(*number)
            }
        }
    )+};
}

from_integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! from_tuple {
    ($($part:ident: $Part:ident),+) => {
        impl<$($Part: Into<Key>),+> From<($($Part,)+)> for Key {
            fn from(($($part,)+): ($($Part,)+)) -> Self {
                let mut key = Self::global();
                $(key.push($part);)+
                key
            }
        }
    };
}

from_tuple!(a: A, b: B);
from_tuple!(a: A, b: B, c: C);
from_tuple!(a: A, b: B, c: C, d: D);

impl<Part: Into<Key>> FromIterator<Part> for Key {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let mut key = Self::global();
        parts.into_iter().for_each(|part| key.push(part));
        key
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn an_address_or_a_number_is_its_text() {
        for octet in 0..=255 {
            let address = Ipv4Addr::new(octet, 255 - octet, octet / 3, octet);
            assert_eq!(Key::from(address), Key::from(address.to_string()));
            assert_eq!(Key::from(address), Key::from(address.to_ipv6_mapped()));
        }
        for text in ["::", "::1", "2001:db8::", "2001:db8:0:1:0:ab:cdef:0", "1::2:0:0:3"] {
            assert_eq!(Key::exact_address(text.parse::<IpAddr>().unwrap()), Key::from(text));
        }
        for zeros in 0..=255 {
            for group in [0x1, 0x20, 0xa0b, 0xfedc] {
                let groups = std::array::from_fn(|index| group * (zeros >> index & 1));
                let address = Ipv6Addr::from(groups.map(|group| group as u16));
                assert_eq!(Key::exact_address(address), Key::from(address.to_string()));
            }
        }
        for length in 0..=20 {
            let text = &"abcdefghij\0lmnopqrstu"[..length];
            assert_eq!(Key::from(text).as_bytes(), text.as_bytes());
        }
        assert_eq!(Key::from(-42), Key::from("-42"));
    }

    #[test]
    fn text_is_one_key_however_it_is_held() {
        let (shared, borrowed) = (Arc::<str>::from("42"), Cow::Borrowed("42"));
        let keys: [Key; 6] = [
            (&shared).into(),
            shared.into(),
            (&borrowed).into(),
            borrowed.into(),
            Box::<str>::from("42").into(),
            (&42_u64).into(),
        ];
        assert_eq!(keys.to_vec(), vec![Key::from("42"); 6]);
    }

    #[test]
    fn an_ipv6_address_stands_for_its_subscriber() {
        for (address, key) in [
            ("2001:db8:1:2:3:4:5:6", "2001:db8:1:2::"),
            ("2001:db8:1:3::1", "2001:db8:1:3::"),
            ("64:ff9b::192.0.2.7", "192.0.2.7"),
        ] {
            assert_eq!(Key::from(address.parse::<IpAddr>().unwrap()), Key::from(key));
        }
    }

    #[test]
    fn different_parts_make_different_keys_and_different_text() {
        let long = "x".repeat(129);
        let keys: [Key; 11] = [
            ("a:b", "c").into(),
            ("a", "b:c").into(),
            "a b:c".into(),
            ().into(),
            "*".into(),
            "".into(),
            "%".into(),
            ("", "").into(),
            (&long).into(),
            Key::from(&long).to_string().into(),
            format!("{long}y").into(),
        ];
        let texts: std::collections::BTreeSet<_> = keys.iter().map(Key::to_string).collect();
        assert_eq!(texts.len(), keys.len(), "{texts:?}");
    }

    #[test]
    fn hostile_and_secret_text_is_safe_to_show() {
        assert_eq!(Key::from(("\x1b[2J\n", "é", "::1")).to_string(), "%1B[2J%0A %C3%A9 ::1");
        let mut key = Key::global();
        key.push_secret("abc");
        assert_eq!(key.to_string(), "#ba7816bf8f01cfea414140de5dae2223");
        assert_eq!(Key::from("x".repeat(1 << 20)).as_bytes().len(), 33);
    }
}
