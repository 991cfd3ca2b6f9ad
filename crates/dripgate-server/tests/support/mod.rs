//! Runs the real binary, a Python upstream and real proxies, and talks to them.

// Each test target uses its own part of this.
#![allow(dead_code, unreachable_pub, unused_imports)]

pub mod balancer;
pub mod burst;
mod call;
pub mod envoy;
pub mod floods;
pub mod in_flight;
pub mod manifests;
pub mod proxies;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use call::{Call, Reply, Wire};
use serde_json::Value;
use tempfile::TempDir;
use testkit::{Certificates, Process, free_port, wait_for_port, wait_until};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The binary, with none of the settings of whoever runs the tests.
pub fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dripgate"));
    command.env_clear().stdin(Stdio::null());
    command
}

/// One rule named `all`, on every path, keyed by address.
pub fn rule(rate: &str) -> String {
    format!("[[rule]]\nname = 'all'\nmatch = ['/**']\nlimits.main = '{rate}'\n")
}

/// A `dripgate serve` that is yet to start, in a directory of its own.
pub struct Launch {
    command: Command,
    directory: TempDir,
    control: u16,
    gateway: u16,
}

impl Launch {
    pub fn new(arguments: &[&str]) -> Self {
        let (directory, control) = (TempDir::new().unwrap(), free_port());
        let mut command = binary();
        command.current_dir(&directory).arg("serve").args(arguments);
        command.env("DRIPGATE_CONTROL", format!("127.0.0.1:{control}"));
        command.env("DRIPGATE_THREADS", "2");
        Self { command, directory, control, gateway: free_port() }
    }

    pub fn rules(text: &str) -> Self {
        Self::new(&["limits.toml"]).file("limits.toml", text)
    }

    pub fn file(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), text).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs it under a limit of the shell's, such as `-n 1024`.
    pub fn ulimit(self, limit: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]);
        shell.arg(self.command.get_program());
        self.through(shell)
    }

    /// Runs another build of the binary.
    pub fn program(self, path: &str) -> Self {
        self.through(Command::new(path))
    }

    fn through(self, mut command: Command) -> Self {
        command.args(self.command.get_args()).env_clear();
        command.envs(self.command.get_envs().filter_map(|(name, it)| Some((name, it?))));
        command.current_dir(&self.directory).stdin(Stdio::null());
        Self { command, ..self }
    }

    /// A busy test machine must not look like an outage.
    pub fn redis(self, url: &str) -> Self {
        self.args(&["--redis", url, "--redis-timeout", "20s"])
    }

    pub fn listening(self) -> Self {
        let address = format!("127.0.0.1:{}", self.gateway);
        self.args(&["--listen", &address])
    }

    pub fn in_front_of(self, upstream: &Upstream) -> Self {
        self.listening().args(&["--upstream", &upstream.url()])
    }

    fn spawn(mut self) -> Dripgate {
        let output = File::create(self.path("output")).unwrap();
        let process =
            Process::spawn(self.command.stdout(output.try_clone().unwrap()).stderr(output));
        Dripgate {
            process,
            directory: self.directory,
            control: self.control,
            gateway: self.gateway,
        }
    }

    #[track_caller]
    pub fn start(self) -> Dripgate {
        let mut server = self.spawn();
        wait_until("the server is ready", || {
            let output = server.output();
            assert!(server.process.is_running(), "the server exited: {}", server.output());
            output.contains("/v1/consume") || output.contains(r#""message":"ready""#)
        });
        server
    }

    /// What the server says when it refuses to start.
    #[track_caller]
    pub fn failure(self) -> String {
        let mut server = self.spawn();
        assert!(!server.process.wait().success());
        server.output()
    }
}

pub struct Dripgate {
    pub process: Process,
    pub control: u16,
    pub gateway: u16,
    directory: TempDir,
}

impl Dripgate {
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        fs::read_to_string(self.path("output")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str, times: usize) {
        wait_until(&format!("the log says {text:?}"), || {
            self.output().matches(text).count() >= times
        });
    }

    /// The most memory that has been resident at once.
    pub fn peak_megabytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<u64>().unwrap() * 1024 / 1_000_000
    }

    /// A request to the gateway.
    pub fn get(&self, target: &str) -> Call {
        Call::get(self.gateway, target)
    }

    /// A request to the control address.
    pub fn control(&self, target: &str) -> Call {
        Call::get(self.control, target)
    }

    pub fn call(&self, verb: &str, body: &Value) -> Call {
        let call = self.control(&format!("/v1/{verb}")).method("POST");
        call.header("Content-Type", "application/json").body(body.to_string())
    }

    pub fn api(&self, verb: &str, body: Value) -> Reply {
        self.call(verb, &body).send()
    }

    pub fn metrics(&self) -> String {
        self.control("/metrics").send().text
    }
}

/// See `upstream.py` for what it serves.
pub struct Upstream {
    pub port: u16,
    _process: Process,
}

impl Upstream {
    pub fn start() -> Self {
        Self::run("upstream.py", &[])
    }

    /// See `model_api.py`.
    pub fn model_api() -> Self {
        Self::run("model_api.py", &[])
    }

    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::run("upstream.py", &[certificates.certificate_file(), certificates.key_file()])
    }

    fn run(script: &str, arguments: &[PathBuf]) -> Self {
        let port = free_port();
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/support").join(script);
        let process = Process::spawn(
            Command::new("python3").arg(script).arg(port.to_string()).args(arguments),
        );
        wait_for_port(port);
        Self { port, _process: process }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// A request that goes round the gateway.
    pub fn ask(&self, target: &str) -> Value {
        Call::get(self.port, target).send().json()
    }
}

/// A gateway with these rules, and its upstream.
pub fn gateway(rules: &str) -> (Dripgate, Upstream) {
    let upstream = Upstream::start();
    (Launch::rules(rules).in_front_of(&upstream).start(), upstream)
}

#[track_caller]
pub fn assert_says(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "expected {phrase:?} in:\n{text}");
}
