//! Nothing that a client writes in a forwarding header changes the address that it is charged to.

#![no_main]

use std::net::IpAddr;
use std::sync::LazyLock;

use dripgate::RateLimiter;
use dripgate::http::{Client, Gate, Request};

const PROXY: &str = "10.0.0.1";

/// A client's address, and ways in which a proxy writes it.
const CLIENTS: [(&str, &str); 4] = [
    ("203.0.113.7", "203.0.113.7"),
    ("203.0.113.7", "203.0.113.7:4711"),
    ("203.0.113.7", "[::ffff:203.0.113.7]"),
    ("2001:db8::7", "[2001:db8::7]:4711"),
];

static LIST: LazyLock<Header> = LazyLock::new(|| Header::named("x-forwarded-for"));
static FORWARDED: LazyLock<Header> = LazyLock::new(|| Header::named("forwarded"));

libfuzzer_sys::fuzz_target!(|forged: &[u8]| {
    for (client, written) in CLIENTS {
        for (header, appended) in [
            (&LIST, written.to_owned()),
            (&LIST, format!("{written}, 10.0.0.2")),
            (&FORWARDED, format!("for=\"{written}\";proto=https, for=10.0.0.2")),
        ] {
            let joined = [forged, b", ", appended.as_bytes()].concat();
            assert_eq!(header.address(PROXY, &[&joined]), ip(client));
            assert_eq!(header.address(PROXY, &[forged, appended.as_bytes()]), ip(client));
            assert_eq!(header.address(client, &[forged]), ip(client));
            // A proxy that passes the header on as it came is at fault, but must cause no panic.
            header.address(PROXY, &[forged]);
        }

        // The proxy's own element echoes the client's `Host`.
        let host = String::from_utf8_lossy(forged).replace('\\', "\\\\").replace('"', "\\\"");
        for element in [
            format!("for=\"{written}\";host=\"{host}\""),
            format!("host=\"{host}\";for=\"{written}\""),
        ] {
            let found = FORWARDED.address(PROXY, &[forged, element.as_bytes()]);
            assert!(found == ip(client) || found == ip(PROXY), "{found} in {element}");
        }
    }
});

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A gate that trusts one header from 10.0.0.0/8.
struct Header {
    name: &'static str,
    gate: Gate,
}

impl Header {
    fn named(name: &'static str) -> Self {
        let rules = format!(
            "client_ip = {{ trusted_proxies = '10.0.0.0/8', header = '{name}' }}
            rule = {{ name = 'all', match = '/**', limits.main = '1/s' }}"
        );
        Self { name, gate: Gate::new(RateLimiter::in_memory(), rules.parse().unwrap()) }
    }

    fn address(&self, peer: &str, lines: &[&[u8]]) -> IpAddr {
        let headers: Vec<_> = lines.iter().map(|line| (self.name, line)).collect();
        let request = Request::new("GET", "/", Client::Peer(ip(peer))).with_headers(&headers);
        self.gate.client_address(&request).expect("a peer always gives an address")
    }
}
