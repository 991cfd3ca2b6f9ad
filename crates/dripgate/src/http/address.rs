//! Finds the client's address behind trusted proxies.

use std::net::IpAddr;

use super::{Client, Request};
use crate::rules::network::ClientIp;

/// The address that a request is charged to.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub(super) ip: IpAddr,
    /// False for a proxy that stands in for a client whom it named unreadably. Such a client must
    /// not inherit the proxy's place on an allow-list.
    pub(super) is_clients_own: bool,
}

/// Whether a trusted proxy handed the request over.
pub(super) fn is_from_trusted_proxy(client: Client, settings: &ClientIp) -> bool {
    match client {
        Client::Peer(peer) => settings.trusted_proxies.contains(peer),
        Client::Proxy | Client::Known(_) => true,
        Client::Unknown => false,
    }
}

#[inline]
pub(super) fn of_client(request: &Request<'_>, settings: &ClientIp) -> Option<Address> {
    match request.client {
        Client::Peer(peer) if settings.trusted_proxies.contains(peer) => {
            behind(own(peer), request, settings)
        }
        Client::Peer(ip) | Client::Known(ip) => own(ip),
        Client::Proxy => behind(None, request, settings),
        Client::Unknown => None,
    }
}

#[inline]
fn own(ip: IpAddr) -> Option<Address> {
    Some(Address { ip: ip.to_canonical(), is_clients_own: true })
}

/// Walks the configured header from the right, where proxies append, to the first untrusted hop.
/// Whatever stands to the left of that is the client's own invention.
fn behind(
    mut nearest: Option<Address>,
    request: &Request<'_>,
    settings: &ClientIp,
) -> Option<Address> {
    let is_forwarded = settings.header == "forwarded";
    let lines = request.headers.lines(&settings.header);
    for hop in lines.iter().rev().flat_map(|line| split_from_right(line, b',')) {
        let node = if is_forwarded { forwarded_for(hop) } else { Some(hop) };
        let Some(ip) = node.and_then(|node| parse_ip(str::from_utf8(node).ok()?)) else {
            return nearest.map(|proxy| Address { is_clients_own: false, ..proxy });
        };
        nearest = own(ip);
        if !settings.trusted_proxies.contains(ip) {
            break;
        }
    }
    nearest
}

/// Splits outside quotes. From the right, a quote that the client left open hides nothing.
fn split_from_right(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    list.rsplit(move |byte| {
        is_quoted ^= *byte == b'"';
        *byte == separator && !is_quoted
    })
    .map(<[u8]>::trim_ascii)
    .filter(|item| !item.is_empty())
}

/// The one `for=` of a `Forwarded` element.
fn forwarded_for(element: &[u8]) -> Option<&[u8]> {
    // Proxies echo the client's `Host` in the element, and an escaped quote there could forge more.
    if element.contains(&b'\\') {
        return None;
    }
    let mut nodes = split_from_right(element, b';').filter_map(|pair| {
        let (name, node) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(node)
    });
    nodes.next().filter(|_| nodes.next().is_none())
}

/// Reads an address as proxies and logs write it: with or without quotes, brackets, a zone and a
/// port.
pub fn parse_ip(node: &str) -> Option<IpAddr> {
    let node = node.trim_matches('"');
    let parse = |text: &str| text.split('%').next()?.parse().ok();
    match node.strip_prefix('[') {
        Some(bracketed) => parse(bracketed.split_once(']')?.0),
        None => parse(node).or_else(|| parse(node.rsplit_once(':')?.0)),
    }
}
