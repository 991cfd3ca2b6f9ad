use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::command::{Folder, NOON, hit, line, replay};
use crate::support::{assert_says, rule};

const ALICE: &str = "203.0.113.7";
const BOB: &str = "203.0.113.8";

fn totals(report: &Value) -> [u64; 3] {
    ["requests", "refused", "skipped"].map(|name| report[name].as_u64().unwrap())
}

fn hits(seconds: impl IntoIterator<Item = i64>) -> String {
    seconds.into_iter().map(|second| hit(second, ALICE)).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn it_tells_who_would_have_been_refused_and_when() {
    let log = hits([0, 1, 2, 3]) + &hit(3, BOB) + &hits([30, 31, 200]);
    let report = replay(&rule("2/min"), &log, "");
    assert_eq!(totals(&report), [8, 3, 0]);
    let all = &report["rules"][0];
    assert_eq!([&all["clients"], &all["refused_clients"], &report["slice_seconds"]], [2, 1, 5]);
    let alice = json!({
        "key": ALICE, "requests": 7, "refused": 3,
        "first_refused": "2026-03-01T12:00:02Z", "last_refused": "2026-03-01T12:00:31Z",
    });
    assert_eq!(all["most_refused"], json!([alice]));
    assert_eq!(
        all["timeline"][0],
        json!({"start": "2026-03-01T12:00:00Z", "requests": 5, "refused": 2})
    );
    assert_eq!(all["timeline"][6]["refused"], 1);

    let folder = Folder::new(&rule("2/min")).file("log", log);
    let text = folder.run("replay limits.toml log --max-refused 3").exits(0);
    assert_says(&text, "all: refused 3 (37.5%) of 8 requests, from 1 (50.0%) of 2 clients");
    assert_says(&text, "refused   █·····▄···");
    folder.run("replay limits.toml log --max-refused 2").exits(3);
}

#[test]
fn a_log_reads_the_same_however_it_is_stored() {
    // Enough for several blocks.
    let (early, late) = (hits(0..4000), hits(4000..8000));
    let whole = early.clone() + &late;
    let folder = Folder::new(&rule("10/min"))
        .file("plain", &whole)
        .file("packed", [gzip(&early), gzip(&late)].concat())
        .file("windows", format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n").trim_end()))
        .file("returns", whole.replace('\n', "\r"))
        .file("log", &late)
        .file("log.1.gz", gzip(&early))
        .file("empty", "")
        .file("odd", hits((0..8000).skip(1).step_by(2)))
        .file("even", hits((0..8000).step_by(2)));
    let report = |logs| folder.run(&format!("replay limits.toml --json {logs}")).json();
    let expected = report("plain");
    assert_eq!(totals(&expected), [8000, 8000 - 10 - 7999 / 6, 0]);
    for logs in
        ["packed", "windows", "returns", "<plain", "- <packed", "empty log log.1.gz", "odd even"]
    {
        assert_eq!(report(logs), expected, "{logs}");
    }
}

#[test]
fn lines_are_put_in_order_within_the_window_and_skipped_beyond_it() {
    let rules = rule("1/10s");
    assert_eq!(totals(&replay(&rules, hits([50, 0, 20, 10, 60, 40, 30]), "")), [7, 0, 0]);

    let log = hits([100, 200, 300, 90, 400]);
    let report = replay(&rules, &log, "");
    assert_eq!(totals(&report), [4, 0, 1]);
    assert_eq!(report["skipped_lines"][0]["reason"], "late");
    assert_eq!(report["skipped_lines"][0]["samples"][0]["line"], 4);
    assert_eq!(totals(&replay(&rules, &log, "--window 5m")), [5, 0, 0]);
}

#[test]
fn a_heavy_log_is_held_back_only_as_far_as_its_disorder_needs() {
    let heavy = |second| line(second, ALICE, &format!("GET /?{}", "x".repeat(900_000)), 200);
    let log = (0..50).map(heavy).collect::<String>() + &hit(1, BOB);
    assert_eq!(totals(&replay(&rule("9/s"), &log, "")), [50, 0, 1]);
    assert_eq!(totals(&replay(&rule("9/s"), hits([0, -50]) + &log, "")), [53, 0, 0]);
}

#[test]
fn lines_of_one_second_keep_their_order() {
    let rules = rule("1/day") + "key = []";
    let report = replay(
        &(rules + "\nrefund_on = [404]"),
        hit(5, BOB) + &line(1, ALICE, "GET /", 404) + &hit(1, ALICE),
        "",
    );
    assert_eq!(totals(&report), [3, 1, 0]);
}

#[test]
fn one_wild_date_does_not_cost_the_rest_of_the_log() {
    let wild = 20 * 365 * 86_400;
    for seconds in [[0, 100, wild, 200, 300, 400], [wild, 0, 100, 200, 300, 400]] {
        let folder =
            Folder::new(&rule("1/s")).file("a", hits(seconds)).file("b", hits([50, 250, 450]));
        assert_eq!(totals(&folder.run("replay limits.toml a b --json").json()), [9, 0, 0]);
    }
}

#[test]
fn junk_is_counted_apart_and_shown_as_text() {
    let hostile = "\x1b]0;owned\x07\u{9b}2J\u{202e}\x7f\u{e0001}\t";
    let user = line(2, ALICE, "GET /", 200).replace("- - [", "- \\x1b[2J<b> [");
    let log = [
        hits(0..3000),
        format!("{hostile}\n"),
        line(2999, BOB, "\\x16\\x03", 400),
        "x".repeat(2 << 20),
    ];
    let rules = rule("1/min") + "key = ['identity.user']";
    let folder = Folder::new(&rules).file("log", user.repeat(2) + &log.concat());
    let report = folder.run("replay limits.toml log --json").json();
    assert_eq!([&report["requests"], &report["skipped"]], [3002, 3]);
    let reasons = report["skipped_lines"].as_array().unwrap().iter().map(|it| &it["reason"]);
    assert_eq!(Vec::from_iter(reasons), ["unknown_format", "no_request", "too_long"]);

    let json = folder.run("replay limits.toml log --json").exits(0);
    assert_says(&json, r"\u009b2J\u202e\u007f\udb40\udc01");
    let sample = report["skipped_lines"][0]["samples"][0]["text"].as_str().unwrap();
    assert_says(sample, hostile.trim_end());

    let text = folder.run("replay limits.toml log").exits(0);
    assert_says(&text, r"log:3003: \u{1b}]0;owned\u{7}\u{9b}2J\u{202e}");
    assert_says(&text, "%1B[2J<b>");
    assert!(!text.contains(|it: char| it.is_control() && it != '\n'), "{text:?}");
}

#[test]
fn input_that_cannot_be_replayed_is_an_error_that_names_the_cause() {
    let packed = gzip(&hits(0..100));
    let folder = Folder::new(&rule("1/s"))
        .file("good", hits([0]))
        .file("errors", "\n2026/03/01 12:00:00 [error] \x1b[2J\n")
        .file("wide", hits([0]).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .file("cut.gz", &packed[..packed.len() - 12])
        .file("empty", "");
    for (logs, cause) in [
        ("good errors", "Line 2 is in no known format:\n  2026/03/01 12:00:00 [error] \\u{1b}[2J"),
        ("errors", "the JSON lines of Dripgate, nginx, Caddy and Traefik"),
        ("wide", "must be UTF-8"),
        ("cut.gz", "cannot read cut.gz"),
        ("empty", "no line to replay"),
        ("absent", "cannot read absent"),
        ("good ./good", "given twice"),
        ("/dev/zero", "not a log"),
    ] {
        assert_says(&folder.run(&format!("replay limits.toml {logs}")).exits(1), cause);
    }
}

#[test]
fn refunds_bans_queues_and_shadows_work_as_in_the_gateway() {
    let rules = "
        [[rule]]\nname = 'login'\nmatch = ['POST /login']\nlimits.a = '2/min'\nrefund_on = ['2xx']\nban = '1h'
        [[rule]]\nname = 'paced'\nmatch = ['/paced']\nlimits.a = { rate = '1/min', algorithm = 'leaky-bucket' }
        [[rule]]\nname = 'trial'\nmatch = ['/trial']\nlimits.a = '1/min'\nshadow = true";
    let log = [
        line(0, ALICE, "POST /login", 200).repeat(5),
        line(1, ALICE, "POST //LOGIN", 401).repeat(3),
        line(600, ALICE, "POST /login", 200),
        line(600, ALICE, "GET /paced", 200).repeat(3),
        line(600, ALICE, "GET /trial", 200).repeat(5),
        hit(600, ALICE),
    ];
    let report = replay(rules, log.concat(), "");
    assert_eq!(totals(&report), [18, 3, 0]);
    assert_eq!([&report["would_refuse"], &report["unmatched"]], [4, 1]);
    let [login, paced, trial] = [0, 1, 2].map(|position| &report["rules"][position]);
    assert_eq!([&login["refused"], &paced["refused"], &trial["refused"]], [2, 1, 4]);
    assert_eq!(paced["delayed"], 1);
    assert_ne!(login["banned"], 0);
}

#[test]
fn a_json_log_gives_identities_tiers_and_true_costs() {
    let rules = rule("10/day")
        + "key = ['identity.tenant']\ntiers.gold.main = '100/day'\ncost_header = 'x-used'";
    let entry = |tenant, tier| {
        let entry = json!({
            "msec": NOON, "remote_addr": ALICE, "request": "GET / HTTP/1.1", "status": 200,
            "tenant": tenant, "tier": tier, "upstream_http_x_used": "5",
        });
        format!("{entry}\n").repeat(3)
    };
    let report = replay(&rules, entry("acme", "") + &entry("globex", "gold"), "");
    assert_eq!(totals(&report), [6, 1, 0]);
    assert_eq!(report["rules"][0]["most_refused"][0]["key"], "acme");
    assert_eq!(report["rules"][0]["notes"], json!([]));
}

#[test]
fn what_a_log_lacks_is_said() {
    let rules = rule("1/day") + "hosts = ['app.test']\nkey = ['identity.user']";
    let notes = replay(&rules, hits([0, 1]), "")["rules"][0]["notes"].to_string();
    assert_says(&notes, "No line gives the user, so its callers were keyed by address.");
    assert_says(&notes, "give --host");
    assert_eq!(totals(&replay(&rules, hits([0, 1]), "--host app.test")), [2, 1, 0]);

    let by_query = rule("1/day")
        + "key = ['ip', 'query.user']\nguard = 'ip'\n[[rule]]\nname = 'ip'\nlimits.a = '9/s'";
    let notes = |log| replay(&by_query, log, "")["rules"][0]["notes"].to_string();
    assert_says(&notes(hits([0])), "No line gives a query");
    assert_eq!(notes(line(0, ALICE, "GET /?user=al", 200)), "[]");
}

#[test]
fn a_cost_that_no_line_gives_gets_no_suggestion() {
    for source in ["cost_body = 'model-usage'", "cost_header = 'x-used'"] {
        let rules = rule("9/day") + "limits.calls = { rate = '5/day', counts = 'calls' }\n";
        let report = &replay(&(rules + source), hits(0..3), "--suggest")["rules"][0];
        let suggested = report["suggestions"].as_array().unwrap().iter().map(|it| &it["limit"]);
        assert_eq!(Vec::from_iter(suggested), ["calls"]);
        assert_says(&report["notes"].to_string(), "cost");
    }
}

#[test]
fn preflights_have_buckets_of_their_own() {
    let log = (line(0, ALICE, "OPTIONS /", 204) + &hit(0, ALICE)).repeat(6);
    assert_eq!(totals(&replay(&rule("5/day"), &log, "")), [12, 2, 0]);
    assert_eq!(totals(&replay(&(rule("5/day") + "preflights = 'shared'"), &log, "")), [12, 7, 0]);
    assert_says(
        &replay(&rule("5/day"), &log, "")["notes"].to_string(),
        "6 requests had the method OPTIONS",
    );

    let by_origin = "[[rule]]\nname = 'widget'\nmatch = '/widget'\nkey = 'header.origin'\n\
        trusted_headers = ['origin']\nlimits.a = '1/s'";
    assert_eq!(totals(&replay(&(rule("5/day") + by_origin), &log, "")), [12, 2, 0]);
}

#[test]
fn preflights_size_a_limit_by_what_they_are_charged() {
    let entry = |method, user: &str| {
        let request = format!("{method} / HTTP/1.1");
        let used = (method == "GET").then_some(10);
        json!({"msec": NOON, "remote_addr": ALICE, "request": request, "user": user, "sent_http_x_used": used}).to_string() + "\n"
    };
    let log = entry("OPTIONS", "").repeat(20) + &entry("GET", "al").repeat(3);
    for (rest, needed) in [
        ("key = 'identity.user'\ntiers.pro.main = '9000/day'", 3),
        ("cost = 100\ncost_header = 'x-used'", 120),
    ] {
        let report = replay(&(rule("500/day") + rest), &log, "--suggest");
        assert_eq!(report["rules"][0]["suggestions"][0]["untouched"][2]["count"], needed, "{rest}");
    }
}

#[test]
fn the_truer_name_of_a_detail_counts_wherever_it_stands() {
    let rules = rule("1/day") + "hosts = ['app.test']\nkey = 'identity.user'";
    let entry = |names: String| {
        format!(r#"{{"msec":{NOON},"remote_addr":"{ALICE}","request":"GET / HTTP/1.1",{names}}}"#)
            + "\n"
    };
    let log = [
        r#""host":"10.0.0.1","http_host":"app.test","user_id":7,"user":"al""#,
        r#""http_host":"app.test","host":"10.0.0.1","user":"al","user_id":8"#,
        r#""host":"app.test","http_host":"-","user":"","remote_user":"al""#,
    ];
    assert_eq!(totals(&replay(&rules, log.map(|it| entry(it.into())).concat(), "")), [3, 2, 0]);
}

#[test]
fn two_names_for_one_header_are_not_two_values() {
    let entry = json!({
        "msec": NOON, "remote_addr": ALICE, "request": "GET / HTTP/1.1",
        "host": "app.test", "http_host": "app.test:8443",
    });
    let rules = rule("1/day") + "key = 'header.host'\ntrusted_headers = ['host']";
    let report = replay(&rules, format!("{entry}\n").repeat(2), "");
    assert_eq!([&report["refused"], &report["rejected"]], [1, 0]);
}

#[test]
fn a_file_of_empty_connections_is_skipped_and_no_sample_shows_a_query() {
    let folder = Folder::new(&rule("1/s"))
        .file("log", hit(0, ALICE) + &line(0, "unix:", "GET /a?key=hush?hush", 200))
        .file("log.1", line(0, BOB, "\\x16\\x03", 400));
    let report = folder.run("replay limits.toml log log.1 --json").json();
    assert_eq!(totals(&report), [1, 0, 2]);
    assert_says(&report.to_string(), "GET /a?… HTTP");
    assert_says(&folder.run("replay limits.toml log.1").exits(1), "Line 1 holds no HTTP request");

    let quoted = hit(900, ALICE)
        + &line(0, ALICE, r"GET /a?b=\x22&key=hush", 200)
        + &json!({"request": r#"GET /a?b="&key=hush HTTP/1.1"#}).to_string();
    let report = replay(&rule("1/s"), hit(600, ALICE) + &quoted, "");
    assert!(totals(&report) == [2, 0, 2] && !report.to_string().contains("hush"), "{report}");
}

#[test]
fn no_sample_shows_a_query_that_has_a_field_of_its_own() {
    let log = hit(0, ALICE)
        + "{\"method\":\"GET\",\"uri\":\"/a\",\"args\":\"key=hush&b=hush\"}\n"
        + "#Fields: date time cs-method cs-uri-stem cs-uri-query c-ip sc-status\n"
        + "2026-03-01 12:00:00 GET /a key=hush - 200\n"
        + &format!("2026-03-01 12:00:00 GET /a key={} - 200\n", "hush".repeat(100));
    let report = replay(&rule("1/s"), log, "");
    let sample = |kind: usize| report["skipped_lines"][kind]["samples"][0]["text"].clone();
    assert_eq!(sample(0), r#"{"method":"GET","uri":"/a","args":"key=…"}"#);
    assert_eq!(sample(1), "2026-03-01 12:00:00 GET /a key=… - 200");
    assert_eq!(
        report["skipped_lines"][1]["samples"][1]["text"],
        "2026-03-01 12:00:00 GET /a key=…"
    );
}

#[test]
fn a_forwarded_address_counts_only_from_a_trusted_proxy() {
    let log =
        [ALICE, BOB].map(|it| hit(0, "10.0.0.1").replace('\n', &format!(" \"{it}\"\n"))).concat();
    let untrusted = replay(&rule("1/day"), &log, "");
    assert_eq!(untrusted["refused"], 1);
    assert_says(&untrusted["notes"].to_string(), "not among `trusted_proxies`");
    let trusting = rule("1/day") + "[client_ip]\ntrusted_proxies = ['10.0.0.0/8']";
    assert_eq!(replay(&trusting, &log, "")["refused"], 0);
    assert_eq!(replay(&rule("1/day"), &log, "--trusted-proxies 10.0.0.0/8")["refused"], 0);
}

#[test]
fn an_allow_list_may_name_any_field_and_a_refund_needs_a_status() {
    let rules = rule("1/day") + "allow = ['identity.team=ops']\nrefund_on = ['2xx']";
    let entry =
        json!({"msec": NOON, "remote_addr": ALICE, "request": "GET / HTTP/1.1", "team": "ops"});
    let report = replay(&rules, format!("{entry}\n").repeat(3), "");
    assert_eq!(totals(&report), [3, 0, 0]);
    let notes = |report: &Value| report["rules"][0]["notes"].clone();
    assert_eq!(notes(&report), json!(["No line gives the status, so nothing was refunded."]));
    assert_eq!(
        notes(&replay(&rules, hits([0]), "")),
        json!(["No line gives the team, so it allowed or denied no one by that."])
    );
}

#[test]
fn max_refused_does_not_pass_a_log_that_was_not_replayed() {
    let (new, old) = (hits(1000..1200), hits(0..200));
    let folder = Folder::new(&rule("9/s"))
        .file("joined", new.clone() + &old)
        .file("straggler", new.clone() + &hits([0]))
        .file("changed", hits([0]) + "a new format\n".repeat(2).as_str())
        .file("verbs", json!({"msec": NOON, "verb": "GET", "uri": "/"}).to_string())
        .file("new", new)
        .file("old", old);
    let run = |logs| folder.run(&format!("replay limits.toml --max-refused 0 {logs}"));
    let text = run("<joined").exits(1);
    assert_says(&text, "200 of 400 requests were skipped");
    assert_says(&text, "name the files instead");
    assert_says(&run("changed").exits(1), "most lines are in no known format");
    assert_says(&run("new verbs").exits(1), "Line 1 is in no known format");
    run("new old").exits(0);
    run("straggler").exits(0);
}

#[test]
fn max_refused_counts_what_a_shadow_rule_would_refuse() {
    let folder = Folder::new(&(rule("1/day") + "shadow = true")).file("log", hits(0..3));
    folder.run("replay limits.toml log --max-refused 1").exits(3);
    folder.run("replay limits.toml log --max-refused 2").exits(0);
}

#[test]
fn a_log_in_the_place_of_the_rules_is_explained() {
    let folder = Folder::new("").file("access.log", hits([0]));
    assert_says(&folder.run("replay access.log").exits(1), "the rules file comes first");
}

#[test]
fn a_leaky_queue_holds_its_depth_when_its_spacing_is_no_whole_microseconds() {
    let rules = rule("3/s").replace("'3/s'", "{ rate = '3/s', algorithm = 'leaky-bucket' }");
    assert_eq!(totals(&replay(&rules, hits([0; 4]), "")), [4, 0, 0]);
    assert_eq!(totals(&replay(&rules, hits([0; 5]), "")), [5, 1, 0]);
}
