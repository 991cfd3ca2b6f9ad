mod collectors;
mod formats;

use super::*;

/// 2026-03-01T12:00:00Z
const NOON: u64 = 1_772_366_400_000_000;

/// Each tells of the same request.
const LINES: [&str; 10] = [
    r#"203.0.113.7 - alice [01/Mar/2026:12:00:00 +0000] "POST /a?b=c HTTP/1.1" 201 5"#,
    r#"203.0.113.7 - alice [01/Mar/2026:13:30:00 +0130] "POST /a?b=c HTTP/2.0" 201 - "-" "x \"y\"""#,
    r#"app.test:443 203.0.113.7 - alice [01/Mar/2026:07:00:00 -0500] "POST /\x61?b=c" 201 5 "-" "x""#,
    "\u{feff}10.0.0.1:80 203.0.113.7 - alice [2026-03-01T12:00:00+00:00] \"POST /a?b=c HTTP/1.1\" 201 5\r",
    r#"{"time_local":"01/Mar/2026:12:00:00 +0000","remote_addr":"203.0.113.7","remote_user":"alice","request":"POST /a?b=c HTTP/1.1","status":"201"}"#,
    r#"{"time":"2026-03-01T09:00:00Z","msec":"1772366400.000","remote_addr":"203.0.113.7","user":"alice","request_method":"POST","uri":"/a","args":"b=c","status":201}"#,
    r#"{"timestamp":1772366400000,"remote_addr":"203.0.113.7","remote_user":"alice","method":"POST","request_uri":"\/a?b=c","uri":"/index.php","status":201,"geo":{"status":0}}"#,
    r#"{"ts":1772366400.0,"logger":"http.log.access.log0","request":{"remote_ip":"10.0.0.1","client_ip":"203.0.113.7","method":"POST","uri":"/a?b=c","tls":{"resumed":false}},"user_id":"alice","status":201}"#,
    r#"{"ts":"2026-03-01T12:00:00.000Z","request":{"remote_addr":"203.0.113.7:4711","method":"POST","uri":"/a?b=c"},"user_id":"alice","status":201}"#,
    r#"{"ClientAddr":"10.0.0.1:4711","ClientHost":"203.0.113.7","ClientUsername":"alice","DownstreamStatus":201,"RequestMethod":"POST","RequestPath":"/a?b=c","StartUTC":"2026-03-01T12:00:00.000000001Z","time":"2026-03-01T12:00:09Z"}"#,
];

fn parse(line: impl AsRef<[u8]>, kind: Kind, name: &str) -> Result<Entry, SkipReason> {
    let mut parser = Parser::new([Detail { kind, name: name.into() }].into(), Hints::default());
    parser.parse(line.as_ref())?.ok_or(SkipReason::NoRequest)
}

fn detail(line: &str, kind: Kind, name: &str) -> Vec<SmolStr> {
    parse(line, kind, name).unwrap().details.into_iter().map(|(_, value)| value).collect()
}

#[test]
fn every_format_gives_the_same_request() {
    for line in LINES {
        let expected = Entry {
            time: NOON,
            address: [203, 0, 113, 7].into(),
            method: "POST".into(),
            target: "/a?b=c".into(),
            status: 201,
            details: vec![(0, "alice".into())],
            doubts: Doubts::default(),
            copies: 1,
        };
        assert_eq!(parse(line, Kind::Identity, "user"), Ok(expected), "{line}");
    }
}

#[test]
fn headers_are_found_under_each_servers_names() {
    let with = |fields: &str| LINES[4].replace("\"status\"", &format!("{fields},\"status\""));
    for (kind, fields) in [
        (Kind::Header, r#""http_x_a":"7""#),
        (Kind::Header, r#""request_X-A":"7""#),
        (Kind::Header, r#""request":{"headers":{"X-A":["7","REDACTED"],"X-B":["8"]}}"#),
        (Kind::ResponseHeader, r#""sent_http_x_a":7,"http_x_a":"8""#),
        (Kind::ResponseHeader, r#""downstream_X-A":"7""#),
        (Kind::ResponseHeader, r#""resp_headers":{"X-A":["7"]}"#),
    ] {
        assert_eq!(detail(&with(fields), kind, "x-a"), ["7"], "{fields}");
    }
    let proxied = format!("{} \"198.51.100.9, 10.0.0.2\"", LINES[1]);
    assert_eq!(detail(&proxied, Kind::Header, "x-forwarded-for"), ["198.51.100.9, 10.0.0.2"]);
    assert_eq!(detail(LINES[1], Kind::Header, "user-agent"), ["x \"y\""]);
    assert_eq!(detail(LINES[2], Kind::Header, "host"), ["app.test:443"]);
}

#[test]
fn a_user_name_cannot_forge_a_time_or_stand_after_a_wrong_password() {
    let forged = r"a [01/Jan/2030:00:00:00 +0000] \x22GET /";
    let entry = parse(LINES[0].replace("alice", forged), Kind::Identity, "user").unwrap();
    assert_eq!((entry.time, &*entry.target), (NOON, "/a?b=c"));
    assert!(detail(&LINES[0].replace("201", "401"), Kind::Identity, "user").is_empty());
    assert!(detail(&LINES[0].replace("alice", "\"\""), Kind::Identity, "user").is_empty());
}

#[test]
fn a_forwarded_address_before_the_ident_is_no_part_of_the_user() {
    let hints = || Hints { client_field: Some(ClientField::First), ..Hints::default() };
    for start in
        ["::1", "::1 -", "app.test ::1 -", "app.test ::1 ::2", "app.test ::1 ::2, ::3", "::1 - ::2"]
    {
        for (user, expected) in [("-", None), ("alice", Some("alice")), ("a - b", Some("a - b"))] {
            let line = formats::COMBINED.replace("2001:db8::7 - -", &format!("{start} - {user}"));
            let wanted = [Detail { kind: Kind::Identity, name: "user".into() }];
            let entry =
                Parser::new(wanted.into(), hints()).parse(line.as_bytes()).unwrap().unwrap();
            assert_eq!(entry.details.first().map(|it| &*it.1), expected, "{line}");
        }
    }
}

#[test]
fn a_line_that_is_no_request_says_why() {
    for (line, old, new, error) in [
        (0, LINES[0], "2026/03/01 12:00:00 [error] 7#7: failed", SkipReason::UnknownFormat),
        (0, "HTTP/1.1\" 201 5", "", SkipReason::UnknownFormat),
        (0, "POST /a?b=c HTTP/1.1", "-", SkipReason::NoRequest),
        (0, "POST /a?b=c HTTP/1.1", r"\x16\x03 /\x01", SkipReason::NoRequest),
        (0, "01/Mar", "31/Feb", SkipReason::NoTime),
        (0, "2026", "9999", SkipReason::NoTime),
        (0, " +0000", "", SkipReason::NoTime),
        (0, "203.0.113.7", "client.example.com", SkipReason::NoAddress),
        (0, "203.0.113.7", "198.51.100.9, unknown", SkipReason::NoAddress),
        (4, "}", "", SkipReason::UnknownFormat),
        (7, "log.access", "log.error", SkipReason::NoRequest),
    ] {
        assert_eq!(parse(LINES[line].replace(old, new), Kind::Header, "host"), Err(error), "{new}");
    }
}

#[test]
fn no_cut_or_changed_byte_causes_a_panic_or_an_implausible_time() {
    for line in LINES.map(str::as_bytes) {
        for at in 0..line.len() {
            let changed =
                b"\"\\[] \xff\xc3".map(|byte| [&line[..at], &[byte], &line[at + 1..]].concat());
            for line in changed.iter().map(Vec::as_slice).chain([&line[..at], &line[at..]]) {
                let time = parse(line, Kind::Identity, "user").map_or(NOON, |entry| entry.time);
                assert!((NOON / 20..NOON * 5).contains(&time));
            }
        }
    }
}

#[test]
fn a_third_quoted_field_is_a_forwarded_address_only_if_it_ends_in_one() {
    for (field, count) in [("0.003", 0), ("app.test", 0), ("unknown, [::1]", 1)] {
        let line = format!("{} \"{field}\"", LINES[1]);
        assert_eq!(detail(&line, Kind::Header, "x-forwarded-for").len(), count, "{field}");
    }
}

#[test]
fn an_address_reads_as_it_does_at_the_gate() {
    for line in [LINES[0], LINES[4]] {
        let address = |text| parse(line.replace("203.0.113.7", text), Kind::Header, "host");
        for text in ["::1", "[::1]", "[::1]:80", "::1%lo", "[::1%lo]:80"] {
            assert_eq!(address(text).unwrap().address.to_string(), "::1", "{text}");
        }
        assert_eq!(address("2001:db8::1:2, 10.0.0.2").unwrap().address.to_string(), "10.0.0.2");
    }
}

#[test]
fn an_odd_json_value_costs_no_line() {
    let deep = format!("{}7{}", "[".repeat(50), "]".repeat(50));
    for (value, expected) in [
        (r#""a\udc80\\ud800\u00e9""#, Some("a\u{fffd}\\ud800é")),
        (r#""\ud83d\ude00""#, Some("😀")),
        (r#""\ud83d\ud83d\ude00\ude00""#, Some("\u{fffd}😀\u{fffd}")),
        ("123456789012345678901234567890", Some("123456789012345678901234567890")),
        ("-1.50e1", Some("-15")),
        (r#"[[null,true,{"a":"b"}],7]"#, Some("7")),
        (&deep, None),
    ] {
        let line = LINES[4].replacen('{', &format!(r#"{{"other":{value},"http_x_a":{value},"#), 1);
        assert_eq!(detail(&line, Kind::Header, "x-a"), Vec::from_iter(expected), "{value}");
    }
}
