//! Finds the exceptions for an address or a name, in a time that does not grow with their number.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::Exception;
use super::caller::Who;
use super::exception::Expiry;
use super::sharded_map::{ShardedMap, Values};
use crate::Key;
use crate::key::address::client_address;
use crate::rules::spelling::fold;
use crate::time::Micros;

/// The /16s of IPv4.
const BLOCKS: usize = 1 << 16;

#[derive(Clone, Default)]
pub(crate) struct Index {
    /// By the bytes of a key, under each spelling.
    names: ShardedMap<Box<[u8]>>,
    /// How many of those are for a credential.
    secrets: usize,
    /// How many exceptions never expire, and the latest end that any other has had.
    permanent: usize,
    last_expiry: Micros,
    ipv4: ShardedMap<u64>,
    ipv6: ShardedMap<(u128, u8)>,
    /// For each /16, bit `n - 1` says that a range of prefix length `n` has touched it. Only those
    /// lengths are looked up. A bit stays set when its range goes.
    ipv4_lengths: Arc<[u32]>,
    /// The same for all of IPv6.
    ipv6_lengths: u128,
}

fn ipv4_range(address: u32, length: u32) -> u64 {
    u64::from(address >> (32 - length)) << 8 | u64::from(length)
}

fn ipv6_range(address: u128, length: u32) -> (u128, u8) {
    (address >> (128 - length), length as u8)
}

impl Index {
    /// No exception lasts beyond this. It is 0 if there are none.
    pub(super) fn last_end(&self) -> Micros {
        if self.permanent > 0 { Micros::MAX } else { self.last_expiry }
    }

    #[inline]
    pub(super) fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    pub(super) fn has_secrets(&self) -> bool {
        self.secrets > 0
    }

    pub(super) fn insert(&mut self, exception: &Arc<Exception>) {
        if let Who::Network(network) = exception.caller.who {
            self.note_length(network);
        }
        match exception.expiry {
            Expiry::At(end) => self.last_expiry = self.last_expiry.max(end),
            _ => self.permanent += 1,
        }
        self.secrets += usize::from(exception.caller.is_digested());
        self.edit(exception, |list| list.push(Arc::clone(exception)));
    }

    pub(super) fn remove(&mut self, exception: &Arc<Exception>) {
        let mut was_here = false;
        self.edit(exception, |list| {
            was_here |= list.iter().any(|it| Arc::ptr_eq(it, exception));
            list.retain(|it| !Arc::ptr_eq(it, exception));
        });
        if was_here {
            self.secrets -= usize::from(exception.caller.is_digested());
            self.permanent -= usize::from(!matches!(exception.expiry, Expiry::At(_)));
        }
        if self.names.is_empty() && self.ipv4.is_empty() && self.ipv6.is_empty() {
            self.last_expiry = 0;
        }
    }

    fn edit(&mut self, exception: &Exception, mut edit: impl FnMut(&mut Values)) {
        let caller = &exception.caller;
        match &caller.who {
            Who::Network(IpNet::V4(range)) => {
                self.ipv4.edit(ipv4_range(range.addr().to_bits(), range.prefix_len().into()), edit);
            }
            Who::Network(IpNet::V6(range)) => {
                self.ipv6.edit(ipv6_range(range.addr().to_bits(), range.prefix_len().into()), edit);
            }
            Who::Key(bytes, _) => {
                // A rule that is keyed by a header knows a name only by this digest.
                let in_header = caller.as_name().map(|name| Key::digest(fold(name).as_bytes()));
                let others = caller.spellings.iter().map(|it| &**it);
                for spelling in others.chain(in_header.as_ref().map(Key::as_bytes)) {
                    self.names.edit(spelling.into(), &mut edit);
                }
                self.names.edit(bytes.clone(), edit);
            }
        }
    }

    fn note_length(&mut self, network: IpNet) {
        let bit = network.prefix_len() - 1;
        let IpNet::V4(range) = network else {
            self.ipv6_lengths |= 1 << bit;
            return;
        };
        if self.ipv4_lengths.is_empty() {
            self.ipv4_lengths = vec![0; BLOCKS].into();
        }
        let [first, last] = [range.network(), range.broadcast()].map(|it| it.to_bits() >> 16);
        let blocks = &mut Arc::make_mut(&mut self.ipv4_lengths)[first as usize..=last as usize];
        blocks.iter_mut().for_each(|lengths| *lengths |= 1 << bit);
    }

    #[inline]
    pub(super) fn named(&self, bytes: &[u8]) -> &[Arc<Exception>] {
        self.names.get(bytes)
    }

    /// Visits the exceptions of every range that holds the address.
    #[inline]
    pub(super) fn at<'a>(&'a self, address: IpAddr, mut visit: impl FnMut(&'a Arc<Exception>)) {
        match client_address(address) {
            IpAddr::V4(address) => {
                let address = address.to_bits();
                let mut lengths = *self.ipv4_lengths.get(address as usize >> 16).unwrap_or(&0);
                while lengths != 0 {
                    let range = ipv4_range(address, lengths.trailing_zeros() + 1);
                    self.ipv4.get(&range).iter().for_each(&mut visit);
                    lengths &= lengths - 1;
                }
            }
            IpAddr::V6(address) => {
                let mut lengths = self.ipv6_lengths;
                while lengths != 0 {
                    let range = ipv6_range(address.to_bits(), lengths.trailing_zeros() + 1);
                    self.ipv6.get(&range).iter().for_each(&mut visit);
                    lengths &= lengths - 1;
                }
            }
        }
    }

    /// Each exception once, expired or not.
    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Exception>> {
        let names = self.names.iter().filter_map(|(spelling, exception)| {
            matches!(&exception.caller.who, Who::Key(own, _) if own == spelling)
                .then_some(exception)
        });
        names.chain(self.ipv4.iter().map(|it| it.1)).chain(self.ipv6.iter().map(|it| it.1))
    }
}
