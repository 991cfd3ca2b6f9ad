use std::io::Read;
use std::process::Command;

use testkit::Certificates;

use crate::support::balancer::{BALANCER, Balancer};
use crate::support::{Call, Dripgate, Launch, Upstream, Wire, assert_says, rule};

const TRUSTED: [u8; 4] = [127, 0, 0, 9];
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn start(rules: &str, flags: &[&str]) -> (Dripgate, Upstream) {
    let upstream = Upstream::start();
    let launch = Launch::rules(rules).in_front_of(&upstream).args(flags);
    (launch.args(&["--proxy-protocol", "--trusted-proxies", BALANCER]).start(), upstream)
}

fn v1(client: &str) -> String {
    format!("PROXY TCP4 {client} 192.0.2.200 4711 80\r\n")
}

/// A connection from the balancer's address.
fn after(header: impl AsRef<[u8]>, server: &Dripgate) -> Wire {
    let mut wire = Wire::from(TRUSTED, server.gateway);
    wire.write(header);
    wire
}

fn forwarded_for(wire: &mut Wire, call: &Call) -> String {
    wire.exchange(call).json()["headers"]["x-forwarded-for"].as_str().unwrap().to_owned()
}

#[test]
fn behind_haproxy_each_client_has_its_own_bucket_and_cannot_choose_another() {
    for option in ["send-proxy", "send-proxy-v2 proxy-v2-options crc32c"] {
        let (server, _upstream) = start(&rule("1/day"), &[]);
        let haproxy = Balancer::tcp(server.gateway, option);
        let call = Call::get(haproxy.port, "/").header("X-Forwarded-For", "198.51.100.9");
        for client in [2, 3] {
            let mut wire = Wire::from([127, 0, 0, client], haproxy.port);
            assert_eq!(forwarded_for(&mut wire, &call), format!("127.0.0.{client}"));
            assert_eq!(call.clone().from([127, 0, 0, client]).send().status, 429);
        }
        let mut wire = Wire::from([127, 0, 0, 2], haproxy.port);
        wire.write(v1("198.51.100.9") + &call.to_text());
        assert_eq!(wire.reply().status, 400, "{option}");
    }
}

#[test]
fn tls_and_http2_follow_the_header() {
    let certificates = Certificates::generate();
    let files = [certificates.certificate_file(), certificates.key_file()];
    let [chain, key] = files.each_ref().map(|file| file.to_str().unwrap());
    let tls = ["--tls-cert", chain, "--tls-key", key];
    for (flags, scheme) in [(&tls[..], "https"), (&[], "http")] {
        let (server, _upstream) = start(&rule("1/day"), flags);
        let haproxy = Balancer::tcp(server.gateway, "send-proxy-v2");
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--http2-prior-knowledge", "--interface", "127.0.0.2"]);
        curl.arg("--cacert").arg(certificates.ca_file());
        let output = curl.arg(format!("{scheme}://127.0.0.1:{}/", haproxy.port)).output().unwrap();
        let echo = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_says(&echo, r#""x-forwarded-for": "127.0.0.2""#);
        assert_says(&echo, "2 dripgate");
    }
}

#[test]
fn a_trusted_peer_must_send_a_header_and_no_other_may() {
    let (server, _upstream) = start(&rule("9/day"), &[]);
    let call = server.get("/").header("X-Forwarded-For", "198.51.100.9");
    let oversized = [V2, b"\x21\x11\xff\xff", &[0; 5000]].concat();
    for start in [&b""[..], b"PROXY TCP4 nobody\r\n", &oversized] {
        let problem = after(start, &server).exchange(&call).problem(400);
        assert_says(&problem.to_string(), "PROXY protocol header");
    }
    server.wait_for_log("a trusted proxy must begin with", 1);

    let mut untrusted = Wire::to(server.gateway);
    untrusted.write(v1("198.51.100.9") + &call.to_text());
    assert_eq!(untrusted.reply().status, 400);
    server.wait_for_log("refusing a PROXY protocol header", 1);
    assert_eq!(forwarded_for(&mut Wire::to(server.gateway), &call), "127.0.0.1");
}

#[test]
fn forwarding_headers_count_only_if_the_named_client_is_a_trusted_proxy() {
    let (server, _upstream) = start(&rule("9/day"), &["--trusted-proxies", "10.0.0.0/8"]);
    let call = server.get("/").header("X-Forwarded-For", "198.51.100.9");
    let ipv6 = "2001:db8::7".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let extension = [&b"\xea\x03\xe8"[..], &[1; 1000]].concat();
    for (header, expected) in [
        (v1("10.0.0.1").into_bytes(), "198.51.100.9, 10.0.0.1"),
        (b"PROXY TCP6 ::ffff:192.0.2.7 ::1 4711 80\r\n".to_vec(), "192.0.2.7"),
        ([V2, b"\x21\x21\x04\x0f", &ipv6, &[0; 20], &extension].concat(), "2001:db8::7"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "0.0.0.0"),
        ([V2, b"\x20\0\0\0"].concat(), "0.0.0.0"),
    ] {
        let mut whole = after([&header, call.to_text().as_bytes()].concat(), &server);
        assert_eq!(whole.reply().json()["headers"]["x-forwarded-for"], expected);
        let mut piecemeal = after("", &server);
        header.iter().for_each(|byte| piecemeal.write([*byte]));
        assert_eq!(forwarded_for(&mut piecemeal, &call), expected);
    }
}

#[test]
fn a_header_in_text_has_at_most_107_bytes() {
    let (server, _upstream) = start(&rule("9/day"), &[]);
    for (length, status) in [(107, 200), (108, 400)] {
        let header = format!("{:1$}\r\n", "PROXY UNKNOWN", length - 2);
        assert_eq!(after(header, &server).exchange(&server.get("/")).status, status);
    }
}

#[test]
fn a_header_that_stalls_is_cut_off() {
    let (server, _upstream) = start(&rule("9/day"), &["--client-timeout", "500ms"]);
    let stalled = ["", "PROXY TCP4 192.0.", &v1("192.0.2.7")].map(|sent| after(sent, &server));
    assert_eq!(stalled.map(|mut wire| wire.bytes_until_closed()), [0; 3]);
}

#[test]
fn at_the_cap_the_client_that_holds_the_most_gives_way_and_so_do_missing_headers() {
    let flags = ["--max-connections", "8", "--client-timeout", "1h"];
    let (server, _upstream) = start(&rule("99/day"), &flags);
    let served = |client| {
        let mut wire = after(v1(client), &server);
        assert_eq!(wire.exchange(&server.get("/")).status, 200);
        wire
    };
    // As the oldest connection of the balancer's, it would be the first to go.
    let mut modest = served("192.0.2.1");
    let mut greedy = Vec::from_iter((0..20).map(|_| served("192.0.2.2")));
    assert_eq!(greedy[0].bytes_until_closed(), 0);
    let mut silent = Vec::from_iter((0..20).map(|_| after("", &server)));
    assert_eq!(silent[0].0.read(&mut [0]).unwrap(), 0);
    served("192.0.2.3");
    assert_eq!(modest.exchange(&server.get("/")).status, 200);
}

#[test]
fn it_needs_a_gateway_and_somebody_to_trust() {
    let launch = || Launch::new(&["--limit", "1/day", "--proxy-protocol"]);
    let gateway = launch().listening().args(&["--upstream", "http://127.0.0.1:1"]);
    assert_says(&gateway.failure(), "--trusted-proxies");
    assert_says(&launch().args(&["--trusted-proxies", BALANCER]).failure(), "--listen");
}
