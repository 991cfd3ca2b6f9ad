//! Address ranges, and whose word is taken for a client's address.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::{Result, RulesError};
use crate::key::address::{IPV6_PREFIX, client_address};

/// The `[client_ip]` section.
#[derive(Clone, Debug)]
pub(crate) struct ClientIp {
    pub(crate) trusted_proxies: Networks,
    /// In lower case.
    pub(crate) header: String,
    /// That of the rules that set none.
    pub(super) ipv6_prefix: u8,
}

impl Default for ClientIp {
    fn default() -> Self {
        let header = "x-forwarded-for".to_owned();
        Self { trusted_proxies: Networks::default(), header, ipv6_prefix: IPV6_PREFIX }
    }
}

/// A set of address ranges.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks(Vec<IpNet>);

impl Networks {
    /// Adds a range in CIDR form, or one address.
    pub(super) fn add(&mut self, text: &str) -> Result<IpNet> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let network = network.map(canonical).map_err(|_| {
            RulesError::new(format!("{text:?} is not an address or a range"))
                .with_help("write \"10.0.0.0/8\", \"192.0.2.7\" or \"2001:db8::/32\"")
        })?;
        self.0.push(network);
        Ok(network)
    }

    /// As [`add`](Self::add), for a range whose word is to be taken.
    pub(crate) fn add_proxies(&mut self, text: &str) -> Result<()> {
        match self.add(text)?.prefix_len() {
            0 => Err(RulesError::new("trusting every address lets any caller choose its own")
                .with_help("list only the ranges of your proxies")),
            _ => Ok(()),
        }
    }

    #[cfg(any(feature = "tower", feature = "actix"))]
    pub(super) fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&address.to_canonical()))
    }

    /// As [`contains`](Self::contains), and also for a client behind a NAT64 translator.
    pub(crate) fn contains_client(&self, address: IpAddr) -> bool {
        self.contains(address) || self.contains(client_address(address))
    }
}

/// Turns a range of IPv4-mapped addresses into the IPv4 range that it means.
fn canonical(network: IpNet) -> IpNet {
    as_ipv4(network, network.addr().to_canonical())
}

/// As [`canonical`], and also for clients behind a NAT64 translator.
pub(crate) fn client_range(network: IpNet) -> IpNet {
    as_ipv4(network, client_address(network.addr()))
}

fn as_ipv4(network: IpNet, address: IpAddr) -> IpNet {
    match (network, address, network.prefix_len().checked_sub(96)) {
        (IpNet::V6(_), IpAddr::V4(address), Some(bits)) => {
            Ipv4Net::new_assert(address, bits).into()
        }
        _ => network,
    }
}
