use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Launch, assert_says, binary, repository, rule};

#[test]
fn the_curl_line_that_it_prints_gets_a_decision() {
    let example = repository().join("examples/limits.toml");
    let with_token = Launch::new(&["--limit", "100 per minute"]).env("DRIPGATE_TOKEN", "sesame");
    for launch in [Launch::new(&[example.to_str().unwrap()]), with_token] {
        let server = launch.start();
        let output = server.output();
        assert_says(&output, "memory");
        assert!(!output.contains("WARN") && !output.contains("sesame"), "{output}");
        let line = output.lines().find(|line| line.contains("curl ")).unwrap();
        let mut shell = Command::new("sh");
        let reply =
            shell.args(["-c", line]).env("DRIPGATE_TOKEN", "sesame").env("no_proxy", "*").output();
        assert_eq!(
            serde_json::from_slice::<Value>(&reply.unwrap().stdout).unwrap()["remaining"],
            99
        );
    }
}

#[test]
fn the_start_says_that_a_token_bucket_can_double_its_rate() {
    let said = "100 per minute (token-bucket) allows 100 requests at once, and 200 within 1 minute; \
                for a strict cap, give --algorithm sliding-log";
    let limit = || Launch::new(&["--limit", "100/min"]);
    assert_says(&limit().start().output(), &format!("Limits:  {said}\n"));
    let logs = limit().args(&["--log-format", "json"]).start().output();
    let ready = logs.lines().find(|line| line.contains("ready")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(ready).unwrap()["limits"], said);
    assert_says(&Launch::rules(&rule("100/min")).start().output(), "its capacity at once, plus");
}

#[test]
fn the_limit_flag_takes_each_algorithm() {
    for (algorithm, burst) in [
        ("token-bucket", "2 requests at once, and 4 within 1 day"),
        ("fixed-window", "4 requests in a moment"),
        ("sliding-log", "2 requests at once, and no more in any day\n"),
        ("sliding-counter", "2 requests at once, and just under 4"),
        ("leaky-bucket", "no burst"),
    ] {
        let server = Launch::new(&["--limit", "2/day", "--algorithm", algorithm]).start();
        assert_says(&server.output(), &format!("({algorithm}) allows {burst}"));
    }
}

#[test]
fn a_sliding_log_gives_nothing_back_until_a_whole_period_has_passed() {
    // A token bucket returns its first token 12 hours before it is full. A log returns both at once.
    for (algorithm, hours) in [("token-bucket", 12), ("sliding-log", 0)] {
        let server =
            Launch::new(&["--limit", "2/day"]).env("DRIPGATE_ALGORITHM", algorithm).start();
        let spent = server.api("consume", json!({"rule": "default", "key": "a", "cost": 2})).json();
        let at = |field: &str| spent[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        assert_eq!(at("full_at").duration_since(at("refill_at")).as_hours(), hours);
    }
}

#[test]
fn a_second_server_on_the_same_port_fails() {
    let (first, _upstream) = crate::support::gateway(&rule("9/day"));
    for (flag, port) in [("--control", first.control), ("--listen", first.gateway)] {
        let section = "[[upstream]]\nurl = 'http://127.0.0.1:1'";
        let second =
            Launch::rules(&(rule("9/day") + section)).args(&[flag, &format!("localhost:{port}")]);
        let expected =
            format!("127.0.0.1:{port}: address already in use; choose another with {flag}");
        assert_says(&second.failure(), &expected);
    }
}

#[test]
fn a_mistake_stops_the_start_and_names_its_cause() {
    let limit = |more: &[&str]| Launch::new(&["--limit", "9/s"]).args(more);
    let upstream = |url| limit(&["--upstream", url]).listening();
    let section = |text: &str| Launch::rules(&(rule("9/s") + text));
    for (launch, cause) in [
        (Launch::new(&[]), "--limit"),
        (Launch::new(&["missing.toml"]), "cannot read missing.toml"),
        (Launch::new(&["--limit", "100/mnute"]), "minute"),
        (limit(&["limits.toml"]), "cannot be used with"),
        (limit(&["--algorithm", "sliding"]), "sliding-log, sliding-counter"),
        (section("").env("DRIPGATE_ALGORITHM", "sliding-log"), "cannot be used with"),
        (Launch::new(&["--limit", "200000/day", "--algorithm", "sliding-log"]), "sliding-counter"),
        (limit(&["--control", "nowhere"]), "127.0.0.1:8080"),
        (limit(&["--redis", "memcached://:hunter2@127.0.0.1"]), "redis://"),
        (limit(&["--upstream", "http://127.0.0.1:1"]), "--listen"),
        (limit(&[]).listening(), "--upstream"),
        (upstream("127.0.0.1:1"), "http://"),
        (upstream("http://127.0.0.1:99999"), "port"),
        (upstream("http://127.0.0.1:1/api"), "cannot have a path"),
        (upstream("http://me:hunter2@127.0.0.1:1"), "password"),
        (section("[[upstream]]\nurl = 'http://me:hunter2@127.0.0.1:1'"), "line 6"),
        (section("[[upstream]]\nurl = 'http://127.0.0.1:1'\nprefx = '/a'"), "prefix"),
        (section("[[upstream]]\nurl = 'http://127.0.0.1:1'\nprefix = '/a/**'"), "limits.toml:7:"),
        (section(&"[[upstream]]\nurl = 'http://127.0.0.1:1'\n".repeat(2)), "the same requests"),
        (Launch::new(&["utf16"]).file("utf16", b"\xff\xfe[\0"), "UTF-8"),
    ] {
        let failure = launch.failure();
        assert_says(&failure, cause);
        assert!(!failure.contains("hunter2"), "{failure}");
    }
}

#[test]
fn an_empty_redis_setting_stops_the_start() {
    let limit = || Launch::new(&["--limit", "9/s"]);
    for blank in ["", " \n"] {
        for (launch, setting) in [
            (limit().env("REDIS_URL", blank), "--redis or REDIS_URL"),
            (limit().args(&["--redis", blank]), "--redis or REDIS_URL"),
            (limit().args(&["--redis-file", "url"]).file("url", blank), "url (--redis-file)"),
            (limit().env("DRIPGATE_REDIS_FILE", blank), "DRIPGATE_REDIS_FILE"),
        ] {
            assert_says(&launch.failure(), &format!("{setting} is empty: supply a URL"));
        }
    }
}

#[test]
fn help_shows_no_secret_from_the_environment() {
    let help =
        binary().args(["serve", "--help"]).env("REDIS_URL", "redis://:hunter2@cache").output();
    let help = String::from_utf8(help.unwrap().stdout).unwrap();
    assert_says(&help, "REDIS_URL");
    assert!(!help.contains("hunter2"));
}
