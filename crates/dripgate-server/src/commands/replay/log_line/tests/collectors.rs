use serde_json::json;

use super::formats::{COMBINED, LOGS, only, parser};
use super::*;

const PREFIXES: [&str; 23] = [
    "web-1  | ",
    "web-1  | 2026-03-01T12:00:09.000000001Z ",
    "web-1  | 2026-03-01T12:00:09.000000001Z",
    "\x1b[36mweb-1  | \x1b[0m",
    "\x1b[33;1mweb_1  |\x1b[0m ",
    "2026-03-01T12:00:09.000000001Z web.1.x5@node    | ",
    "2026-03-01T12:00:09.000000001Z ",
    "[pod/web-5f/nginx] ",
    "[pod/web-5f/nginx] 2026-03-01T13:00:09.000000001+01:00 ",
    "2026-03-01T12:00:09.000000001Z stdout F ",
    "Mar  1 12:00:09 web nginx: ",
    "Mar  1 12:00:09 10.0.0.9 docker/5f[7]: ",
    "<134>Mar  1 12:00:09 haproxy[7]: ",
    "<6>",
    "<190>1 2026-03-01T12:00:09Z 10.0.0.9 nginx 7 - - \u{feff}",
    r#"<190>1 - web nginx - - [origin ip="10.0.0.9" x="\"] \]"][meta] "#,
    "2026-03-01T12:00:09.000001+00:00 web nginx[7]: ",
    "2026-03-01T12:00:09+0000 web nginx[7]: ",
    "mars 01 12:00:09.000001 web nginx[7]: ",
    "Sun 2026-03-01 12:00:09 UTC web nginx.service[7]: ",
    "[   12.000001] web nginx[7]: ",
    "1772366409.000001 web nginx[7]: ",
    "Mar 01 12:00:09 web compose[7]: web-1  | ",
];

fn docker(text: &str) -> String {
    json!({"log": text, "stream": "stdout", "time": "2026-03-01T12:00:09Z"}).to_string()
}

fn journal(message: impl serde::Serialize) -> String {
    json!({"_PID": "7", "MESSAGE": message, "__REALTIME_TIMESTAMP": "1772366409000000"}).to_string()
}

/// The log as each collector would keep it.
fn collected(log: &str) -> Vec<String> {
    let each = |wrap: &dyn Fn(&str) -> String| log.lines().map(|it| wrap(it) + "\n").collect();
    let wrapped = [
        each(&|line| docker(&format!("{line}\r\n"))),
        each(&docker),
        each(&|line| journal(line)),
        each(&|line| journal(line.as_bytes())),
        format!("-- Boot 5f --\nweb-1  |\n{log}"),
    ];
    PREFIXES.iter().map(|prefix| each(&|line| format!("{prefix}{line}"))).chain(wrapped).collect()
}

#[test]
fn every_format_reads_the_same_from_every_collector() {
    for log in LOGS.iter().chain(&LINES[4..]) {
        for collected in collected(log) {
            assert_eq!(only(&collected, "host"), only(log, "host"), "{collected}");
        }
    }
}

#[test]
fn a_client_cannot_pass_its_text_off_as_a_prefix() {
    for prefix in PREFIXES {
        let line = COMBINED.replace("- - [", &format!("- {prefix}10.0.0.1 - - ["));
        for log in collected(&line.replace("\"] ", "")) {
            assert_eq!(only(&log, "host"), only(COMBINED, "host"), "{log}");
        }
    }
}

#[test]
fn a_client_cannot_pass_its_text_off_as_a_balancers_line() {
    let json = LINES[4].replace("01/Mar/2026:12:00:00 +0000", "2026-03-01T12:00:00Z");
    for (line, user) in [(LINES[0], "a 1 1 1 200 1"), (&json, "a 10.0.0.1:1 a 1 1 1 200 1 1 1 ")] {
        let stamped = format!("2026-03-01T12:00:09Z {}", line.replace("alice", user));
        assert_eq!(only(&stamped, "host"), only(line, "host"), "{stamped}");
    }
}

#[test]
fn a_split_line_is_joined_wherever_a_block_ends() {
    let line = COMBINED.replace("a b", &"a ".repeat(20_000));
    let (first, rest) = line.split_at(16 * 1024);
    let (second, last) = rest.split_at(16 * 1024 + 1);
    let cri = |kind, text| format!("2026-03-01T12:00:09Z {kind} {text}");
    let partial = |text| journal(text).replace('{', r#"{"CONTAINER_PARTIAL_MESSAGE":"true","#);
    for parts in [
        vec![
            cri("stdout P", first),
            cri("stderr F", ""),
            cri("stdout P", second),
            cri("stdout F", last),
        ],
        vec![docker(first), docker(second), docker(&format!("{last}\n"))],
        vec![partial(first), partial(second), journal(last)],
    ] {
        let lines = [vec![docker("\n"); 40], parts].concat();
        for end in 0..lines.len() {
            let mut parser = parser("user-agent", None);
            parser.pass_over(lines[..end].join("\n").as_bytes());
            let entries =
                lines[end..].iter().filter_map(|it| parser.parse(it.as_bytes()).transpose());
            assert!(entries.eq([only(&line, "user-agent")]), "{end} of {}", &lines[40][..40]);
        }
    }
}

#[test]
fn a_line_that_a_collector_spoilt_says_so() {
    let part = format!("2026-03-01T12:00:09Z stdout P {}\n", "a".repeat(600_000));
    let endless = part.repeat(3) + "2026-03-01T12:00:09Z stdout F a";
    assert_eq!(only(&endless, "host"), Err(SkipReason::TooLong));
    assert_eq!(only(&journal(()), "host"), Err(SkipReason::NoMessage));
    assert_eq!(only(&docker("Starting\n"), "host"), Err(SkipReason::UnknownFormat));
}

#[test]
fn no_cut_or_changed_byte_causes_a_panic() {
    for log in LOGS.map(String::from).into_iter().chain(collected("::1 ::2")) {
        let (log, mut parser) = (log.as_bytes(), parser("host", None));
        for at in 0..log.len() {
            let changed = b"\" \xc3".map(|byte| [&log[..at], &[byte], &log[at + 1..]].concat());
            for log in changed.iter().map(Vec::as_slice).chain([&log[..at], &log[at..]]) {
                parser.pass_over(log);
                for line in log.split(|byte| *byte == b'\n') {
                    let time = parser.parse(line).ok().flatten().map_or(NOON, |it| it.time);
                    assert!((NOON / 20..NOON * 5).contains(&time));
                }
            }
        }
    }
}
