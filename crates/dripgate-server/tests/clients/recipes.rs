//! The Java filter and the Python middleware under `examples/`, each in a real web server.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::LazyLock;
use std::thread;

use serde_json::json;
use tempfile::TempDir;
use testkit::{Process, free_port, wait_for_port};

use crate::support::{Call, Reply, assert_says, repository};
use crate::{TOKEN, launch, run, source, tool, url, without_its_redis};

type Recipe = fn() -> Command;

const RECIPES: [Recipe; 2] = [java, python];

fn java() -> Command {
    static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
        let tomcat =
            std::env::var("TOMCAT_CLASSPATH").expect("scripts/check-clients sets TOMCAT_CLASSPATH");
        let classes = concat!(env!("CARGO_TARGET_TMPDIR"), "/java-recipe");
        let filter = repository().join("examples/java/DripgateFilter.java");
        let options = ["-Xlint:all,-classfile,-path", "-Werror", "--release", "17"];
        let mut javac = Command::new("javac");
        run(javac
            .args(options)
            .args(["-cp", &tomcat, "-d", classes])
            .args([filter, source("App.java")]));
        format!("{tomcat}:{classes}")
    });
    let mut java = Command::new("java");
    java.args(["-cp", &CLASS_PATH, "App"]);
    java
}

fn python() -> Command {
    let mut python = Command::new(tool("python-clients/bin/python"));
    python.arg("-B").arg(source("app.py")).env("PYTHONPATH", repository().join("examples/python"));
    python
}

#[derive(Clone, Copy)]
struct Settings {
    token: &'static str,
    rule: &'static str,
    timeout_ms: u32,
    fail_open: bool,
}

/// A busy test machine must not look like a stall.
const USUAL: Settings = Settings { token: TOKEN, rule: "api", timeout_ms: 20_000, fail_open: true };

struct App {
    port: u16,
    _process: Process,
    folder: TempDir,
}

impl App {
    fn start(recipe: Recipe, dripgate: u16, settings: Settings) -> Self {
        let (port, folder, mut command) = (free_port(), TempDir::new().unwrap(), recipe());
        let log = File::create(folder.path().join("log")).unwrap();
        command.current_dir(&folder).stderr(log).args([port.to_string(), url(dripgate)]);
        command.args([settings.token, settings.rule]);
        command.args([settings.timeout_ms.to_string(), settings.fail_open.to_string()]);
        let process = Process::spawn(&mut command);
        wait_for_port(port);
        Self { port, _process: process, folder }
    }

    /// Also checks that the application ran only if the status is 200.
    #[track_caller]
    fn expect(&self, target: &str, status: u16) -> Reply {
        let reply = Call::get(self.port, target).send();
        assert_eq!(
            (reply.status, reply.text == "served"),
            (status, status == 200),
            "{}",
            self.log()
        );
        reply
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

#[test]
fn each_caller_is_served_up_to_the_limit_and_then_told_how_long_to_wait() {
    for recipe in RECIPES {
        let server = launch().start();
        let app = App::start(recipe, server.control, USUAL);
        for (target, bucket) in [
            ("/", json!({"rule": "api", "address": "127.0.0.1"})),
            ("/?user=alice", json!({"rule": "api", "key": "alice"})),
            ("/?user=%22%5C%0A%C3%A9%F0%9F%98%80", json!({"rule": "api", "key": "\"\\\né😀"})),
        ] {
            for _ in 0..10 {
                assert_eq!(app.expect(target, 200).header("retry-after"), None);
            }
            let wait = || {
                let answer = server.call("estimate", &bucket).bearer(TOKEN).send().json();
                answer["retry_after_ms"].as_u64().unwrap().div_ceil(1000)
            };
            let (before, refusal, after) = (wait(), app.expect(target, 429), wait());
            assert!(
                (after..=before).contains(&refusal.header("retry-after").unwrap().parse().unwrap())
            );
            assert_eq!(refusal.header("cache-control"), Some("no-store"));
        }
    }
}

#[test]
fn a_blocked_caller_gets_403() {
    let server = launch().env("DRIPGATE_ADMIN_TOKEN", "the-admin-token").start();
    let block = server.call("block", &json!({"caller": "name=eve"})).bearer("the-admin-token");
    assert_eq!(block.send().status, 200);
    for recipe in RECIPES {
        let app = App::start(recipe, server.control, USUAL);
        app.expect("/?user=eve", 403);
        app.expect("/?user=alice", 200);
    }
}

/// The port of a proxy that has nothing behind it.
fn proxy_that_says_503() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            stream.read_until(b'}', &mut Vec::new()).unwrap();
            let reply = "HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
            stream.get_mut().write_all(reply.as_bytes()).unwrap();
        }
    });
    port
}

#[test]
fn the_setting_decides_while_dripgate_is_down_or_stalled() {
    let stalled = launch().start();
    stalled.process.freeze();
    let cases = [(free_port(), 20_000), (proxy_that_says_503(), 20_000), (stalled.control, 250)];
    for recipe in RECIPES {
        for (port, timeout_ms) in cases {
            for (fail_open, status) in [(true, 200), (false, 503)] {
                let app = App::start(recipe, port, Settings { timeout_ms, fail_open, ..USUAL });
                app.expect("/", status);
                assert_says(&app.log(), "Dripgate gave no decision");
            }
        }
    }
}

#[test]
fn limiting_resumes_after_a_stall() {
    for recipe in RECIPES {
        let server = launch().start();
        server
            .call("consume", &json!({"rule": "api", "key": "a", "cost": 10}))
            .bearer(TOKEN)
            .send();
        let app = App::start(recipe, server.control, Settings { timeout_ms: 3000, ..USUAL });
        app.expect("/?user=a", 429);
        server.process.freeze();
        app.expect("/?user=b", 200);
        server.process.thaw();
        // The late answer for `b` must not be taken for this one.
        app.expect("/?user=a", 429);
    }
}

#[test]
fn a_rule_that_denies_in_an_outage_does_not_fail_open() {
    let server = without_its_redis(launch());
    for recipe in RECIPES {
        App::start(recipe, server.control, USUAL).expect("/", 503);
    }
}

#[test]
fn a_wrong_token_or_rule_does_not_fail_open() {
    let server = launch().start();
    for recipe in RECIPES {
        for (settings, words) in [
            (Settings { token: "a-wrong-token", ..USUAL }, "Dripgate answered 401"),
            (Settings { rule: "apo", ..USUAL }, "apo"),
        ] {
            let app = App::start(recipe, server.control, settings);
            app.expect("/", 500);
            assert_says(&app.log(), words);
            assert!(!app.log().contains(settings.token));
        }
    }
}
