use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

/// Who is limited: a string, a number, an address, or a tuple of them.
///
/// A part is its text, so `42` and `"42"` are one key, and an address can be looked up as people
/// write it. Parts never run together: `("a:b", "c")` and `("a", "b:c")` are different keys. A part
/// of more than 128 bytes is replaced by its digest. On a Redis Cluster, keys with the same first
/// part share a slot.
///
/// `Display` escapes the key, so it is safe in a log or on a terminal.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(SmallVec<[u8; 64]>);

// None of these bytes occurs in UTF-8, so no text can pass for another key.
const SEPARATOR: u8 = 0xFF;
const GLOBAL: u8 = 0xFE;
const DIGEST: u8 = 0xFD;

const LONGEST_PART: usize = 128;

/// Braces would capture a Cluster's hash tag, and a colon would run parts together.
pub(crate) const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b'{').add(b'}').add(b':').add(b'#').add(b'*');

impl Key {
    /// The key with no parts, for one bucket that every caller shares.
    #[inline]
    pub fn global() -> Self {
        Self(SmallVec::from_slice(&[GLOBAL]))
    }

    /// Appends the parts of another key.
    #[inline]
    pub fn push(&mut self, parts: impl Into<Key>) {
        let parts = parts.into();
        if self.is_global() {
            *self = parts;
        } else if !parts.is_global() {
            self.0.push(SEPARATOR);
            self.0.extend_from_slice(&parts.0);
        }
    }

    /// Appends the digest of an API key or a token, so that it is never stored or logged.
    pub fn push_secret(&mut self, secret: impl AsRef<[u8]>) {
        self.push(Self::digest(secret.as_ref()));
    }

    #[cold]
    fn digest(bytes: &[u8]) -> Self {
        let mut key = Self(SmallVec::from_slice(&[DIGEST]));
        key.0.extend_from_slice(hex::encode(&Sha256::digest(bytes)[..16]).as_bytes());
        key
    }

    #[inline]
    pub(crate) fn is_global(&self) -> bool {
        *self.0 == [GLOBAL]
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The inverse of [`as_bytes`](Self::as_bytes).
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    /// Each part as printable ASCII without braces or colons, and never empty.
    pub(crate) fn escaped_parts(&self) -> impl Iterator<Item = impl Iterator<Item = &str>> {
        self.0.split(|&byte| byte == SEPARATOR).map(|part| {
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
    #[inline]
    fn from(text: &str) -> Self {
        if text.len() > LONGEST_PART {
            return Self::digest(text.as_bytes());
        }
        Self(SmallVec::from_slice(text.as_bytes()))
    }
}

impl From<&String> for Key {
    #[inline]
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Key {
    #[inline]
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&Key> for Key {
    #[inline]
    fn from(key: &Key) -> Self {
        Self(SmallVec::from_slice(&key.0))
    }
}

impl From<()> for Key {
    fn from((): ()) -> Self {
        Self::global()
    }
}

/// The digits of each octet with a dot after them, and how many bytes that is.
const OCTETS: [([u8; 4], usize); 256] = {
    let mut octets = [([0; 4], 0); 256];
    let mut octet = 0;
    while octet < 256 {
        let n = octet as u8;
        let [hundreds, tens, ones] = [b'0' + n / 100, b'0' + n / 10 % 10, b'0' + n % 10];
        octets[octet] = match n {
            0..10 => ([ones, b'.', 0, 0], 2),
            10..100 => ([tens, ones, b'.', 0], 3),
            100.. => ([hundreds, tens, ones, b'.'], 4),
        };
        octet += 1;
    }
    octets
};

impl From<Ipv4Addr> for Key {
    // `Display` alone takes longer than a whole decision in memory.
    #[inline]
    fn from(address: Ipv4Addr) -> Self {
        let (mut text, mut length) = (0u128, 0);
        for octet in address.octets() {
            let (digits, count) = OCTETS[usize::from(octet)];
            text |= u128::from(u32::from_le_bytes(digits)) << (8 * length);
            length += count;
        }
        let mut inline = [0; 64];
        inline[..16].copy_from_slice(&text.to_le_bytes());
        Self(SmallVec::from_buf_and_len(inline, length - 1))
    }
}

impl From<Ipv6Addr> for Key {
    fn from(address: Ipv6Addr) -> Self {
        if let Some(address) = address.to_ipv4_mapped() {
            return address.into();
        }
        let mut text = std::io::Cursor::new([0; 64]);
        std::io::Write::write_fmt(&mut text, format_args!("{address}"))
            .expect("an address has at most 45 characters");
        let length = text.position() as usize;
        Self(SmallVec::from_buf_and_len(text.into_inner(), length))
    }
}

impl From<IpAddr> for Key {
    #[inline]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }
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
    use super::*;

    #[test]
    fn an_address_or_a_number_is_its_text() {
        for octet in 0..=255 {
            let address = Ipv4Addr::new(octet, 255 - octet, octet / 3, octet);
            assert_eq!(Key::from(address), Key::from(address.to_string()));
            assert_eq!(Key::from(address), Key::from(address.to_ipv6_mapped()));
        }
        for text in ["::", "::1", "2001:db8::", "2001:db8:0:1:0:ab:cdef:0", "1::2:0:0:3"] {
            assert_eq!(Key::from(text.parse::<IpAddr>().unwrap()), Key::from(text));
        }
        assert_eq!(Key::from(-42), Key::from("-42"));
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
