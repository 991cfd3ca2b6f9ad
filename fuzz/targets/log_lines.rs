//! A log line reads the same wherever it stands, and no text of a client's can forge its fields.

#![no_main]

#[path = "../../crates/dripgate-server/src/commands/replay/log_line/mod.rs"]
#[allow(dead_code)]
mod log_line;

use std::net::IpAddr;

use log_line::{Detail, Hints, Kind, Parser};
use serde_json::json;

const TIME: &str = "01/Mar/2026:12:00:00 +0000";
const ISO_TIME: &str = "2026-03-01T12:00:00.000000Z";
const MICROS: u64 = 1_772_366_400_000_000;
const ADDRESS: &str = "203.0.113.7";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let wanted = [
        (Kind::Header, "user-agent"),
        (Kind::Header, "host"),
        (Kind::Header, "x-forwarded-for"),
        (Kind::ResponseHeader, "x-cost"),
        (Kind::Identity, "user"),
    ]
    .map(|(kind, name)| Detail { kind, name: name.into() });
    let hints = Hints { captures: vec!["user-agent".into()], ..Hints::default() };
    let fresh = Parser::new(wanted.into(), hints);

    let mut parser = fresh.clone();
    parser.pass_over(bytes);
    let lines = bytes.split(|byte| *byte == b'\n');
    for entry in lines.filter_map(|line| parser.parse(line).ok()?) {
        assert!((MICROS / 20..MICROS * 5).contains(&entry.time));
        assert!(entry.method.bytes().all(|byte| byte.is_ascii_graphic()));
        assert!(!entry.method.is_empty() && !entry.target.is_empty());
    }

    let text = String::from_utf8_lossy(bytes);
    for line in lines_with(&text).into_iter().flat_map(collected) {
        let entry = fresh.clone().parse(line.as_bytes()).expect(&line).expect(&line);
        assert_eq!((entry.time, entry.status), (MICROS, 201), "{line}");
        assert_eq!(entry.address, ADDRESS.parse::<IpAddr>().unwrap(), "{line}");
        assert_eq!((&*entry.method, &*entry.target), ("POST", &*format!("/{text}/")), "{line}");
        assert!(entry.details.contains(&(0, format!("a{text}").into())), "{line}");
    }
    // IIS writes a plus for a space.
    let word = String::from_iter(text.chars().filter(|it| it.is_ascii_graphic() && *it != '+'));
    for log in logs_with(&word) {
        let mut parser = fresh.clone();
        let entry = log.lines().find_map(|line| parser.parse(line.as_bytes()).expect(&log));
        let entry = entry.expect(&log);
        assert_eq!((entry.time, entry.status), (MICROS, 201), "{log}");
        assert_eq!(entry.address, ADDRESS.parse::<IpAddr>().unwrap(), "{log}");
        assert_eq!((&*entry.method, &*entry.target), ("POST", &*format!("/{word}/")), "{log}");
        assert!(entry.details.contains(&(0, format!("a{word}").into())), "{log}");
    }

    let from_windows = ["\u{feff}".as_bytes(), bytes, b"\r"].concat();
    assert_eq!(fresh.clone().parse(&from_windows), fresh.clone().parse(bytes));
});

/// The line, and what some collectors make of it.
fn collected(line: String) -> [String; 6] {
    [
        format!("web-1  | 2026-03-01T12:00:09Z {line}"),
        format!("<190>Mar  1 12:00:09 web nginx: {line}"),
        format!("2026-03-01T12:00:09Z stdout F {line}"),
        json!({"log": format!("{line}\n"), "stream": "stdout"}).to_string(),
        json!({"MESSAGE": line, "__REALTIME_TIMESTAMP": "1"}).to_string(),
        line,
    ]
}

/// `text`, with a mark and two hexadecimal digits for each byte that is special or not printable.
fn escaped(text: &str, mark: &str, special: &[u8]) -> String {
    let escape = |byte: u8| match byte {
        b' '..0x7f if !special.contains(&byte) => char::from(byte).into(),
        _ => format!("{mark}{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

/// The line of each format that has escapes, when a client puts `text` everywhere that it can.
fn lines_with(text: &str) -> [String; 10] {
    let (target, agent) = (format!("/{text}/"), format!("a{text}"));
    let plain = escaped(text, "\\x", br#""\"#);
    let combined = format!(
        r#"{ADDRESS} - {plain} [{TIME}] "POST /{plain}/ HTTP/1.1" 201 5 "{plain}" "a{plain}""#
    );
    let in_url = escaped(text, "\\x", br#""\ "#);
    let classic = format!(
        r#"{ISO_TIME} shop {ADDRESS}:4711 10.0.0.9:80 0.1 0.1 0.1 201 201 0 5 "POST /{in_url}/ HTTP/1.1" "a{plain}" - -"#
    );
    let application = format!(r#"h2 {classic} arn "{plain}" "{plain}" "-" 0 {ISO_TIME}"#);
    let hashed = escaped(text, "#", br##""#{|} "##);
    let haproxy = format!(
        r#"{ADDRESS}:4711 [01/Mar/2026:12:00:00.000] web app/one 0/0/0/2/2 201 5 - - ---- 1/1/0/1/0 0/0 {{a{hashed}}} "POST /{hashed}/ HTTP/1.1""#
    );
    let nginx = json!({
        "time_local": TIME, "remote_addr": ADDRESS, "remote_user": text, "status": "201",
        "request": format!("POST {target} HTTP/1.1"), "http_user_agent": agent,
    });
    let mut caddy = json!({
        "ts": MICROS / 1_000_000, "user_id": text, "status": 201,
        "request": { "client_ip": ADDRESS, "method": "POST", "uri": target, "host": text },
    });
    caddy["request"]["headers"][text] = json!(["192.0.2.1"]);
    caddy["request"]["headers"]["User-Agent"] = json!([agent]);
    let traefik = json!({
        "StartUTC": ISO_TIME, "ClientHost": ADDRESS, "ClientUsername": text, "RequestHost": text,
        "RequestMethod": "POST", "RequestPath": target, "DownstreamStatus": 201,
        "request_User-Agent": agent,
    });
    let istio = json!({
        "start_time": ISO_TIME, "downstream_remote_address": format!("{ADDRESS}:4711"),
        "method": "POST", "path": target, "response_code": 201, "user_agent": agent,
        "authority": text, "x_forwarded_for": text,
    });
    let mut cloudflare = json!({
        "EdgeStartTimestamp": MICROS * 1000, "ClientIP": ADDRESS, "ClientRequestMethod": "POST",
        "ClientRequestURI": target, "EdgeResponseStatus": 201, "ClientRequestHost": text,
    });
    cloudflare["RequestHeaders"][text.to_lowercase()] = json!("192.0.2.1");
    cloudflare["RequestHeaders"]["user-agent"] = json!(agent);
    let encoded = escaped(text, "%", b"% ");
    let cloudfront = json!({
        "timestamp(ms)": MICROS / 1000, "c-ip": ADDRESS, "cs-method": "POST", "sc-status": 201,
        "cs-uri-stem": format!("/{encoded}/"), "cs(User-Agent)": format!("a{encoded}"),
    });
    let [a, b, c, d, e, f] =
        [nginx, caddy, traefik, istio, cloudflare, cloudfront].map(|it| it.to_string());
    [combined, classic, application, haproxy, a, b, c, d, e, f]
}

/// The logs of Envoy, Istio, IIS and CloudFront, in which a client's text is one word.
fn logs_with(word: &str) -> [String; 4] {
    let envoy = |forwarded_for: &str, rest: &str| {
        format!(
            r#"[{ISO_TIME}] "POST /{word}/ HTTP/2" 201 - 0 5 2 1 "{forwarded_for}" "a{word}" "{word}" "{word}" "10.0.0.9:80"{rest}"#
        )
    };
    let w3c = |gap: &str, word: &str| {
        let cells = ["2026-03-01", "12:00:00", "POST", &format!("/{word}/"), ADDRESS, "201"];
        let names = "date time cs-method cs-uri-stem c-ip sc-status cs(User-Agent)";
        format!("#Fields: {names}\n{}{gap}a{word}", cells.join(gap))
    };
    [
        envoy(&format!("{word},{ADDRESS}"), ""),
        envoy(word, &format!(" inbound|80|| - 10.0.0.9:80 {ADDRESS}:4711 - default")),
        w3c(" ", word),
        w3c("\t", &escaped(word, "%", b"%")),
    ]
}
