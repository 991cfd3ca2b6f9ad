use std::fs;

use serde_json::{Value, json};
use testkit::wait_until;

use crate::support::{Dripgate, Launch, Upstream, assert_says, binary, rule};

fn replayed(server: &Dripgate) -> Value {
    let mut replay = binary();
    replay.arg("replay").args([server.path("limits.toml"), server.path("access.log")]);
    serde_json::from_slice(&replay.arg("--json").output().unwrap().stdout).unwrap()
}

#[test]
fn each_request_is_a_line_with_no_secret_that_replay_reads() {
    let made = binary().args(["api-key", "alice"]).output().unwrap();
    let key = String::from_utf8(made.stderr).unwrap().split_whitespace().last().unwrap().to_owned();
    let rules = rule("9/day")
        + "key = 'identity.user'\ncost_header = 'x-cost'\n[api_keys]\nfile = 'keys.toml'";
    let upstream = Upstream::start();
    let launch = Launch::rules(&rules).file("keys.toml", made.stdout).in_front_of(&upstream);
    let server = launch.args(&["--access-log", "access.log"]).start();
    let call = server.get("/a\"b?x-cost=5&token=hunter2").header("X-API-Key", &key);
    assert_eq!(call.header("Cookie", "hunter2").statuses(), [200, 200, 429]);
    assert_eq!(server.get("/").send().status, 200);

    let log = || fs::read_to_string(server.path("access.log")).unwrap();
    wait_until("all are logged", || log().matches('\n').count() == 4);
    assert!(!log().contains("hunter2") && !log().contains(&key), "{}", log());
    let refusal: Value = serde_json::from_str(log().lines().nth(2).unwrap()).unwrap();
    assert_eq!((&refusal["path"], &refusal["status"]), (&json!("/a\"b"), &json!(429)));
    assert_eq!(refusal["rules"], json!([{"rule": "all", "key": "alice", "outcome": "refused"}]));

    let report = replayed(&server);
    assert_eq!((&report["requests"], &report["refused"]), (&json!(4), &json!(1)), "{report}");
    assert_says(&report.to_string(), "alice");
}

#[test]
fn a_field_or_a_capture_that_is_named_like_a_credential_is_logged_as_its_digest() {
    let made = binary().args(["api-key", "alice"]).output().unwrap();
    let key = String::from_utf8(made.stderr).unwrap().split_whitespace().last().unwrap().to_owned();
    let keys = String::from_utf8(made.stdout).unwrap().replace("user", "session = 'abc', user");
    let rules = rule("9/day")
        + "except = ['/hooks/{secret}']\n[[rule]]\nname = 'reset'\nmatch = ['/reset/{token}']\n\
           key = 'path.token'\nguard = 'all'\nlimits.main = '1/day'\n[api_keys]\nfile = 'keys.toml'";
    let upstream = Upstream::start();
    let launch = Launch::rules(&rules).file("keys.toml", keys).in_front_of(&upstream);
    let server = launch.args(&["--access-log", "access.log"]).start();
    let paths = ["/reset/abc", "//x/../reset/A%62c", "/hooks/abc/", "/reset/other"];
    let statuses = paths.map(|path| server.get(path).header("X-API-Key", &key).send().status);
    assert_eq!(statuses, [200, 429, 200, 200]);

    let log = || fs::read_to_string(server.path("access.log")).unwrap();
    wait_until("all are logged", || log().matches('\n').count() == 4);
    let digest = "ba7816bf8f01cfea414140de5dae2223";
    for (line, path) in log().lines().zip(["/reset/abc", "/reset/abc", "/hooks/abc/"]) {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line["path"], path.replace("abc", digest));
        assert_eq!(line["identity"], json!({"session": format!("#{digest}"), "user": "alice"}));
    }
    assert_eq!(replayed(&server)["refused"], 1);
}

#[test]
fn a_log_that_cannot_be_opened_stops_the_start() {
    let launch = Launch::rules(&rule("9/day")).args(&["--access-log", "missing/access.log"]);
    assert_says(&launch.failure(), "cannot open missing/access.log (--access-log)");
}
