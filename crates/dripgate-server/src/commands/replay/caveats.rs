//! Counts the requests whose client, time or kind may not be the true one, and says so.

use std::net::IpAddr;

use super::details::Details;
use super::log_line::Entry;
use crate::text::counted;

#[derive(Default)]
pub(super) struct Caveats {
    from_untrusted_proxies: u64,
    /// The one that sent most of those, if any sent over half, and its lead over the rest.
    likeliest_proxy: Option<(IpAddr, u64)>,
    /// From a trusted proxy, on a line that does not say for whom.
    from_unnamed_clients: u64,
    with_no_peer: u64,
    with_unnamed_address: u64,
    with_local_time: u64,
    pub(super) preflights: u64,
}

impl Caveats {
    pub(super) fn count(&mut self, entry: &Entry, is_from_trusted_proxy: bool) {
        match (is_from_trusted_proxy, Details::is_forwarded(entry)) {
            (true, false) => self.from_unnamed_clients += 1,
            (false, true) => {
                self.from_untrusted_proxies += 1;
                // Boyer and Moore's majority vote.
                self.likeliest_proxy = Some(match self.likeliest_proxy {
                    Some((proxy, lead)) if proxy == entry.address => (proxy, lead + 1),
                    Some((proxy, lead @ 1..)) => (proxy, lead - 1),
                    _ => (entry.address, 1),
                });
            }
            _ => {}
        }
        self.with_no_peer += u64::from(entry.doubts.lacks_peer);
        self.with_unnamed_address += u64::from(entry.doubts.has_unnamed_address);
        self.with_local_time += u64::from(entry.doubts.has_local_time);
    }

    pub(super) fn notes(&self, zone: &str) -> Vec<String> {
        let such_as = self.likeliest_proxy.map(|(proxy, _)| format!(", such as {proxy}"));
        let untrusted = format!(
            "came through a proxy that is not among `trusted_proxies`{}, and had the proxy's \
             address. Trust it only if it is yours.",
            such_as.unwrap_or_default()
        );
        let local = format!(
            "had a time with no offset, which was read as {zone}. --time-zone names another zone."
        );
        [
            (self.from_untrusted_proxies, &*untrusted),
            (
                self.from_unnamed_clients,
                "came through a trusted proxy whose client the log does not name, and had the \
                 proxy's address.",
            ),
            (
                self.with_no_peer,
                "had the last address of X-Forwarded-For, as Envoy's format has no other. Unless \
                 Envoy has `use_remote_address`, a client or an earlier proxy wrote it.",
            ),
            (
                self.with_unnamed_address,
                "had the address of HAProxy's peer, though a captured header holds another. If \
                 the peer is a proxy, name the headers with --captures.",
            ),
            (self.with_local_time, &local),
            (
                self.preflights,
                "had the method OPTIONS and no caller, and counted as a browser's preflight does, \
                 in a bucket apart.",
            ),
        ]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{} {what}", counted(count, "request")))
        .collect()
    }
}
