//! Addresses as keys. A key is the usual text of the address that stands for the client.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Key;

/// Each octet's digits with a dot before them, and how many bits that is.
static OCTETS: [(u32, u32); 256] = {
    let mut octets = [(0, 0); 256];
    let mut octet = 0;
    while octet < 256 {
        let n = octet as u8;
        let [hundreds, tens, ones] = [b'0' + n / 100, b'0' + n / 10 % 10, b'0' + n % 10];
        let (text, length) = match n {
            0..10 => ([b'.', ones, 0, 0], 2),
            10..100 => ([b'.', tens, ones, 0], 3),
            100.. => ([b'.', hundreds, tens, ones], 4),
        };
        octets[octet] = (u32::from_le_bytes(text), 8 * length);
        octet += 1;
    }
    octets
};

impl From<Ipv4Addr> for Key {
    // `Display` alone takes longer than a whole decision in memory.
    #[inline(always)]
    fn from(address: Ipv4Addr) -> Self {
        let [a, b, c, d] = address.octets().map(|octet| OCTETS[usize::from(octet)]);
        let join = |(first, bits): (u32, u32), (second, more): (u32, u32)| {
            (u64::from(first) | u64::from(second) << bits, bits + more)
        };
        let ((front, front_bits), (back, back_bits)) = (join(a, b), join(c, d));
        // The first octet's dot is dropped.
        let text = u128::from(front >> 8) | u128::from(back) << ((front_bits - 8) % 64);
        Self::short(text, (front_bits + back_bits) as usize / 8 - 1)
    }
}

/// An IPv6 subscriber owns at least a whole prefix of this length.
pub(crate) const IPV6_PREFIX: u8 = 64;

impl Key {
    /// The key of this one address. `Key::from` gives that of an IPv6 address's whole /64.
    #[inline]
    pub fn exact_address(address: impl Into<IpAddr>) -> Self {
        let address = match address.into().to_canonical() {
            IpAddr::V4(address) => return address.into(),
            IpAddr::V6(address) => address,
        };
        Self::of_ipv6(address.segments())
    }

    /// The text of RFC 5952, as `Display` gives it in several times as long.
    fn of_ipv6(groups: [u16; 8]) -> Self {
        // The first of the longest runs of zeros is left out, unless it is a single one.
        let (mut gap, mut run) = (0..0, 0);
        for (index, &group) in groups.iter().enumerate() {
            run = if group == 0 { run + 1 } else { 0 };
            if run > gap.len().max(1) {
                gap = index + 1 - run..index + 1;
            }
        }
        let mut key = Self::short(0, 0);
        let mut write = |text: u64, length: usize| {
            key.inline[key.length..][..8].copy_from_slice(&text.to_le_bytes());
            key.length += length;
        };
        for (index, &group) in groups.iter().enumerate() {
            if !gap.contains(&index) {
                let digit = |shift: u16| b"0123456789abcdef"[usize::from(group >> shift & 15)];
                let colon = if index < 7 { b':' } else { 0 };
                let text = [digit(12), digit(8), digit(4), digit(0), colon, 0, 0, 0];
                let zeros = (group | 1).leading_zeros() as usize / 4;
                write(u64::from_le_bytes(text) >> (8 * zeros), 4 - zeros + usize::from(index < 7));
            } else if index == gap.start {
                (0..if index == 0 { 2 } else { 1 }).for_each(|_| write(b':'.into(), 1));
            }
        }
        key
    }

    /// The key of the client at this address, who owns every IPv6 address with the same prefix.
    #[inline]
    pub(crate) fn client(address: IpAddr, ipv6_prefix: u8) -> Self {
        match client_address(address) {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => {
                let host_bits = u128::MAX.checked_shr(ipv6_prefix.into()).unwrap_or(0);
                Self::exact_address(Ipv6Addr::from(address.to_bits() & !host_bits))
            }
        }
    }
}

/// The IPv4 address that an IPv6 one stands for, if it does.
#[inline]
pub(crate) fn client_address(address: IpAddr) -> IpAddr {
    match address {
        // A NAT64 translator puts the whole IPv4 internet inside one prefix.
        IpAddr::V6(address) if address.segments().starts_with(&[0x64, 0xff9b, 0, 0, 0, 0]) => {
            Ipv4Addr::from(address.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

impl From<Ipv6Addr> for Key {
    fn from(address: Ipv6Addr) -> Self {
        Self::client(address.into(), IPV6_PREFIX)
    }
}

impl From<IpAddr> for Key {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }
    }
}
