//! Who the client is.

use std::net::IpAddr;

use dripgate::http::{Client, Request};

use crate::gate::gate;
use crate::servers::on_both;

const RULE: &str = r#"
    [[rule]]
    name = "site"
    match = ["/**"]
    limits.minute = "2/min"
"#;

fn behind_proxy(more: &str) -> String {
    format!("[client_ip]\ntrusted_proxies = [\"127.0.0.1\", \"10.0.0.0/8\"]\n{more}\n{RULE}")
}

#[test]
fn an_untrusted_peer_cannot_name_another_address() {
    on_both(RULE, |server| {
        let statuses = ["1", "2", "3"].map(|host| {
            let forged = ["X-Forwarded-For: ", "X-Real-IP: ", "Forwarded: for="]
                .map(|header| format!("{header}198.51.100.{host}"));
            server.send("GET /", &forged.each_ref().map(String::as_str)).status
        });
        assert_eq!(statuses, [200, 200, 429]);
    });
}

#[test]
fn a_trusted_peer_is_believed_only_about_the_last_hop() {
    on_both(&behind_proxy(""), |server| {
        for (headers, status) in [
            (&["X-Forwarded-For: 198.51.100.9, 203.0.113.7"][..], 200),
            (&["X-Forwarded-For: 198.51.100.10", "X-Forwarded-For: 203.0.113.7, 10.1.1.1"], 200),
            (&["X-Forwarded-For: 203.0.113.7", "Forwarded: for=198.51.100.11"], 429),
            (&["X-Forwarded-For: 198.51.100.9"], 200),
        ] {
            assert_eq!(server.send("GET /", headers).status, status, "{headers:?}");
        }
    });
}

#[test]
fn a_mapped_address_and_a_whole_ipv6_prefix_each_share_one_bucket() {
    on_both(&behind_proxy(""), |server| {
        for (address, left) in [
            ("192.0.2.1", "1 left"),
            ("::ffff:192.0.2.1", "0 left"),
            ("2001:db8:0:1::1", "1 left"),
            ("2001:db8:0:1:ffff::2", "0 left"),
            ("2001:db8:0:2::1", "1 left"),
            ("64:ff9b::192.0.2.2", "1 left"),
            ("64:ff9b::192.0.2.3", "1 left"),
        ] {
            assert_eq!(server.send("GET /", &[&format!("X-Forwarded-For: {address}")]).body, left);
        }
    });
}

#[test]
fn the_ipv6_prefix_can_be_set() {
    let gate = gate(&behind_proxy("ipv6_prefix = 48"));
    let rules = gate.rules();
    assert_eq!(rules.get("site").unwrap().key(&["2001:db8:1:2::3"]).to_string(), "2001:db8:1::");
}

#[test]
fn addresses_read_in_every_form_that_proxies_send() {
    const PROXY: &str = "10.0.0.1";
    for (header, value, client) in [
        ("x-forwarded-for", &b"203.0.113.7:4711"[..], "203.0.113.7"),
        ("x-forwarded-for", b"[2001:db8::1]:4711", "2001:db8::1"),
        ("x-forwarded-for", b"[2001:db8::1]", "2001:db8::1"),
        ("x-forwarded-for", b"fe80::1%eth0", "fe80::1"),
        ("x-forwarded-for", b"1.1.1.1,203.0.113.7 ,\t, ::ffff:10.2.2.2,", "203.0.113.7"),
        ("x-forwarded-for", b"\xff\"junk, 203.0.113.7", "203.0.113.7"),
        ("x-forwarded-for", b"10.3.3.3, 10.2.2.2", "10.3.3.3"),
        ("x-forwarded-for", b"1.1.1.1, unknown, 10.2.2.2", "10.2.2.2"),
        ("x-forwarded-for", b"", PROXY),
        ("x-real-ip", b"203.0.113.7", "203.0.113.7"),
        ("cloudfront-viewer-address", b"2001:db8:1:2:3:4:5:6:46532", "2001:db8:1:2:3:4:5:6"),
        ("forwarded", b"for=1.1.1.1;proto=https, For=\"[2001:db8::1]:4711\"", "2001:db8::1"),
        ("forwarded", b"proto=https;for=203.0.113.7;by=10.0.0.1, for=10.2.2.2", "203.0.113.7"),
        ("forwarded", b"for=\"1.1.1.1, for=203.0.113.7", "203.0.113.7"),
        ("forwarded", b"for=203.0.113.7;host=\"x,for=1.1.1.1;y\"", "203.0.113.7"),
        ("forwarded", b"for=203.0.113.7;host=\"x\\\",for=1.1.1.1;y=\\\"\"", PROXY),
        ("forwarded", b"for=1.1.1.1, for=_hidden", PROXY),
        ("forwarded", b"for=1.1.1.1, proto=https", PROXY),
    ] {
        let gate = gate(&behind_proxy(&format!("header = {header:?}")));
        let headers = [(header, value)];
        let request = Request::new("GET", "/", Client::Peer(PROXY.parse().unwrap()));
        let found = gate.client_address(&request.with_headers(&headers));
        assert_eq!(found, client.parse::<IpAddr>().ok(), "{}", value.escape_ascii());
    }
}

#[test]
fn an_allow_list_takes_neither_a_forged_address_nor_the_proxy_of_an_unreadable_one() {
    on_both(&(behind_proxy("") + r#"allow = ["192.0.2.0/24", "127.0.0.0/8"]"#), |server| {
        assert_eq!(server.repeat(3, "GET /", &["X-Forwarded-For: ::ffff:192.0.2.9"]), [200; 3]);
        for forged in ["X-Forwarded-For: 192.0.2.9, 203.0.113.7", "X-Forwarded-For: unknown"] {
            assert_eq!(server.repeat(3, "GET /", &[forged]), [200, 200, 429], "{forged}");
        }
    });
}
