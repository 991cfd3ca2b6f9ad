use super::*;

pub(super) const COMBINED: &str =
    r#"2001:db8::7 - - [01/Mar/2026:12:00:00 +0000] "POST /a?b=c HTTP/1.1" 201 5 "-" "a b""#;

/// Each tells of the same request, from the agent `a b`. The server is 10.0.0.9.
pub(super) const LOGS: [&str; 19] = [
    COMBINED,
    r#"h2 2026-03-01T12:00:03.000000Z app/shop/5f 2001:db8::7:4711 10.0.0.9:80 0.000 3.000 0.000 201 200 90 5 "POST https://app.test:443/a?b=c HTTP/2.0" "a b" TLS_AES_128_GCM_SHA256 TLSv1.3 arn:aws:x "Root=1-5" "app.test" "session-reused" 0 2026-03-01T12:00:00.000000Z "forward" "-" "-" "10.0.0.9:80" "200" "-" "-" TID_1"#,
    r#"http 2026-03-01T12:00:00.000000Z app/shop/5f [2001:db8::7]:4711 - -1 -1 -1 201 - 90 5 "POST http://app.test:80/a?b=c HTTP/1.1" "a b" - -"#,
    r#"2026-03-01T12:00:00.000000Z shop 2001:db8::7:80 10.0.0.9:80 0.00007 0.001 0.00005 201 201 0 5 "POST http://app.test:80/a?b=c HTTP/1.1" "a b" - -"#,
    r#"2001:db8::7:4711 [01/Mar/2026:12:00:00.000] web app/one 0/0/0/2/2 201 5 - - ---- 1/1/0/1/0 0/0 {app.test|a#20b} {10.0.0.9} "POST /a?b=c HTTP/1.1""#,
    r#"2001:db8::7:4711 [01/Mar/2026:12:00:00.000] web~ app/<NOSRV> 0/-1/-1/-1/+2 201 +5 s="1" - LR-- 1/1/0/1/0 0/0 {|a b} "POST https://app.test/a?b=c HTTP/2.0" 0/0/0/0/0 app.test/TLSv1.3/X"#,
    r#"2001:db8::7:4711 [01/Mar/2026:12:00:00.000] web app/one 0/0/0/2/2 201 5 - - ---- 1/1/0/1/0 0/0 {app.test|a b} "POST /a?b=c"#,
    r#"[2026-03-01T12:00:00.000Z] "POST /a?b=c HTTP/2" 201 - 0 5 2 - "192.0.2.66,2001:db8::7" "a b" "5f" "app.test" "10.0.0.9:80""#,
    r#"[2026-03-01T12:00:00.000Z] "POST /a?b=c HTTP/1.1" 201 UF,URX via_upstream - "TLS error: 1" 0 5 2 1 "-" "a b" "5f" "app.test" "10.0.0.9:80" inbound|80|| 127.0.0.6:5000 10.0.0.9:80 [2001:db8::7]:4711 outbound_.80_._.shop default"#,
    r#"[2026-03-01T12:00:00.000Z] "POST /a?b=c HTTP/1.1" 201 - "-" "-" 0 5 2 1 "192.0.2.66" "a b" "5f" "app.test" "10.0.0.9:80" outbound|80||shop - 10.0.0.9:80 [2001:db8::7]:0 - -"#,
    r#"{"authority":"app.test","downstream_local_address":"10.0.0.9:80","downstream_remote_address":"[2001:db8::7]:4711","method":"POST","path":"/a?b=c","response_code":201,"start_time":"2026-03-01T12:00:00.000Z","upstream_host":"10.0.0.9:80","user_agent":"a b","x_forwarded_for":null}"#,
    r#"{"ClientIP":"2001:db8::7","ClientRequestHost":"app.test","ClientRequestMethod":"POST","ClientRequestPath":"/a","ClientRequestURI":"/a?b=c","ClientRequestSource":"eyeball","ClientRequestUserAgent":"a b","EdgeEndTimestamp":1772366403000000000,"EdgeResponseStatus":201,"EdgeStartTimestamp":1772366400000000000,"OriginIP":"10.0.0.9"}"#,
    r#"{"ClientIP":"2001:db8::7","ClientRequestHost":"app.test","ClientRequestMethod":"POST","ClientRequestURI":"/a?b=c","EdgeResponseStatus":201,"EdgeStartTimestamp":1772366400,"RequestHeaders":{"user-agent":"a b"}}"#,
    r#"{"ClientIP":"2001:db8::7","ClientRequestHost":"app.test","ClientRequestMethod":"POST","ClientRequestURI":"/a?b=c","ClientRequestUserAgent":"a b","EdgeResponseStatus":201,"EdgeStartTimestamp":"2026-03-01T12:00:00Z"}"#,
    "#Software: IIS\n#Fields: date time s-ip cs-method cs-uri-stem cs-uri-query c-ip cs(User-Agent) cs-host sc-status\n\
     2026-03-01 12:00:00 10.0.0.9 POST /a b=c 2001:db8::7%3 a+b app.test 201",
    "#Version: 1.0\n#Fields: date time x-edge-location c-ip cs-method cs(Host) cs-uri-stem sc-status cs(User-Agent) cs-uri-query x-host-header\n\
     2026-03-01\t12:00:00\tCDG3\t2001:db8::7\tPOST\td1.cloudfront.net\t/a\t201\ta%20b\tb=c\tapp.test",
    "#Fields: c-ip date time cs-method cs-uri cs(User-Agent) cs(Host) sc-status\n\
     2001:db8::7 2026-03-01 12:00:00.000 POST /a?b=c \"a b\" app.test 201",
    r#"{"date":"2026-03-01","time":"12:00:00","c-ip":"2001:db8::7","cs-method":"POST","cs(Host)":"d1.cloudfront.net","cs-uri-stem":"/a","sc-status":"201","cs(User-Agent)":"a%20b","cs-uri-query":"b=c","x-host-header":"app.test"}"#,
    r#"{"timestamp(ms)":1772366400000,"c-ip":"2001:db8::7","cs-method":"POST","cs-uri-stem":"\/a","sc-status":201,"cs(User-Agent)":"a b","cs-uri-query":"b=c","x-host-header":"app.test","asn":null}"#,
];

pub(super) fn parser(header: &str, client_field: Option<ClientField>) -> Parser {
    let captures = vec!["Host".into(), "User-Agent".into()];
    let wanted = [Detail { kind: Kind::Header, name: header.into() }];
    Parser::new(wanted.into(), Hints { client_field, captures, time_zone: None })
}

/// The one request of a log, with one of its headers.
pub(super) fn only(log: &str, header: &str) -> Result<Entry, SkipReason> {
    let mut parser = parser(header, None);
    let entries = log.lines().filter_map(|line| parser.parse(line.as_bytes()).transpose());
    let mut entries = entries.collect::<Result<Vec<_>, _>>()?;
    assert_eq!(entries.len(), 1, "{log}");
    Ok(entries.remove(0))
}

#[test]
fn the_logs_of_balancers_and_cdns_give_the_same_request() {
    for log in LOGS {
        let entry = only(log, "user-agent").expect(log);
        assert_eq!((entry.time, entry.status, &*entry.method), (NOON, 201, "POST"), "{log}");
        assert_eq!(entry.address.to_string(), "2001:db8::7", "{log}");
        assert!(entry.target.ends_with("/a?b=c"), "{log}");
        assert_eq!(entry.details, [(0, "a b".into())], "{log}");
    }
    for log in &LOGS[1..] {
        let hosts = only(log, "host").unwrap().details;
        assert!(matches!(&hosts[..], [(_, host)] if host.starts_with("app.test")), "{log}");
    }
}

#[test]
fn each_formats_escapes_are_undone() {
    for (log, old, new, target) in [
        (4, "/a?", "/#22#C3#A9#?", "/\"é#?b=c"),
        (7, "/a?b=c", "/\"a\"", "/\"a\""),
        (14, "/a b", "/a%2F b", "/a%2F?b=c"),
        (15, "/a\t", "/%2561%7E\t", "/%61~?b=c"),
    ] {
        assert_eq!(&*only(&LOGS[log].replace(old, new), "host").unwrap().target, target);
    }
    let iis = LOGS[14].replace("cs-host", "X-Forwarded-For").replace("app.test", "::1,+::2");
    assert_eq!(only(&iis, "x-forwarded-for").unwrap().details, [(0, "::1, ::2".into())]);
}

#[test]
fn a_line_with_no_client_or_no_request_says_which() {
    use SkipReason::{NoAddress, NoRequest, UnknownFormat};
    for (log, old, new, error) in [
        (0, "2001:db8::7", "one two three 2001:db8::7", UnknownFormat),
        (0, "2001:db8::7 - - ", "", UnknownFormat),
        (0, "2001:db8::7", "10.0.0.9 nginx: 2001:db8::7", UnknownFormat),
        (0, "2001:db8::7 - -", "10.0.0.9:80 client.test -", NoAddress),
        (3, "POST http://app.test:80/a?b=c HTTP/1.1", "- - - ", NoRequest),
        (4, "POST /a?b=c HTTP/1.1", "<BADREQ>", NoRequest),
        (4, "2001:db8::7:4711", "unix:1", NoAddress),
        (4, &LOGS[4][44..], "web/1: SSL handshake failure", NoRequest),
        (7, "192.0.2.66,2001:db8::7", "-", NoAddress),
        (7, "192.0.2.66", "192.0.2.66\" \"", UnknownFormat),
        (7, " \"5f\"", "", UnknownFormat),
        (8, "POST /a?b=c HTTP/1.1", "- - -", NoRequest),
        (8, " inbound|80||", " more inbound|80||", UnknownFormat),
        (11, "eyeball", "edgeWorkerFetch", NoRequest),
        (11, "ClientRequest", "Other", UnknownFormat),
        (14, "c-ip", "other", NoAddress),
        (14, " 201", "", UnknownFormat),
        (14, "#Fields", "#Remark", UnknownFormat),
    ] {
        assert_eq!(only(&LOGS[log].replace(old, new), "host"), Err(error), "{old} to {new}");
    }
}

#[test]
fn the_client_is_never_guessed_among_a_lines_first_fields() {
    use SkipReason::{AmbiguousClient, NoAddress};
    // With no hint, with `first` and with `second`.
    for (start, expected) in [
        ("10.0.0.1 10.0.0.2 - -", [Err(AmbiguousClient), Ok("10.0.0.1"), Ok("10.0.0.2")]),
        ("::1 ::2 - -", [Err(AmbiguousClient), Ok("::1"), Ok("::2")]),
        ("10.0.0.1:50000 ::2 - -", [Err(AmbiguousClient), Ok("10.0.0.1"), Ok("::2")]),
        ("::1 name.test - -", [Err(AmbiguousClient), Ok("::1"), Err(NoAddress)]),
        ("[::1]:80 name.test - -", [Err(NoAddress), Ok("::1"), Err(NoAddress)]),
        ("[::1]:80 ::2 - -", [Ok("::2"), Ok("::1"), Ok("::2")]),
        ("::1, ::2 ::3 - -", [Ok("::3"), Ok("::2"), Ok("::3")]),
        ("app.test ::1 ::2 - -", [Err(AmbiguousClient), Ok("::1"), Ok("::1")]),
        ("::1 ::2 ::3 - -", [Err(AmbiguousClient), Ok("::1"), Ok("::2")]),
        ("::1 \"::2, ::3\" - -", [Ok("::1"), Ok("::1"), Ok("::3")]),
        ("\"::1\" \"::2\" - -", [Err(AmbiguousClient), Ok("::1"), Ok("::2")]),
        ("::1 10.0.0.2:4711 - -", [Err(AmbiguousClient), Ok("::1"), Ok("10.0.0.2")]),
        ("::1 (-) - -", [Ok("::1"), Ok("::1"), Err(NoAddress)]),
        ("::1 50000 - -", [Ok("::1"), Ok("::1"), Err(NoAddress)]),
        ("::1 app.test:443 - -", [Ok("::1"), Ok("::1"), Err(NoAddress)]),
        ("app.test:443 ::2 - -", [Ok("::2"); 3]),
        ("::1 ::1 - -", [Ok("::1"); 3]),
        ("::1 app.test alice", [Ok("::1"); 3]),
        ("::1 - ::2 - -", [Ok("::1"); 3]),
        ("- ::2 - -", [Ok("::2"); 3]),
        ("unknown,::1 , ::2 - -", [Ok("::2"); 3]),
        ("app.test ::1, ::2 - -", [Ok("::2"); 3]),
    ] {
        let line = COMBINED.replace("2001:db8::7 - -", start);
        let found = [None, Some(ClientField::First), Some(ClientField::Second)].map(|hint| {
            parser("host", hint).parse(line.as_bytes()).map(|it| it.unwrap().address.to_string())
        });
        assert_eq!(found, expected.map(|it| it.map(String::from)), "{start}");
    }
}
