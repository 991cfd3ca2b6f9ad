//! HTTP servers, and what a request from `wrk` costs them.

use std::convert::Infallible;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use hyper::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tempfile::NamedTempFile;
use testkit::{Process, Redis, free_port, wait_for_port};

use crate::options::{Options, Rounds};
use crate::report::{Scorecard, Table, Target};

pub(crate) const CONNECTIONS: &str = "64";
/// More than any server can be asked for.
pub(crate) const AMPLE_PER_SECOND: u32 = 100_000_000;

/// A server with one thread for its requests.
pub(crate) struct Server {
    /// None for a thread of this process, which does nothing else while the load runs.
    process: Option<Process>,
    pub(crate) port: u16,
    redis: Option<Redis>,
}

impl Server {
    pub(crate) fn start(command: &mut Command, port: u16) -> Self {
        let process = Process::spawn(command.stdout(Stdio::null()));
        wait_for_port(port);
        Self { process: Some(process), port, redis: None }
    }

    /// `dripgate serve`, from beside this program. `flag` names the address to send load to.
    pub(crate) fn dripgate(limit: &str, flag: &str, arguments: &[&str]) -> Self {
        Self::dripgate_with(flag, &[&["--limit", limit], arguments].concat())
    }

    /// As [`dripgate`](Self::dripgate), with its rules among the arguments.
    pub(crate) fn dripgate_with(flag: &str, arguments: &[&str]) -> Self {
        let binary =
            env::current_exe().expect("this program has a path").with_file_name("dripgate");
        let port = free_port();
        let mut command = Command::new(binary);
        command.env_clear().env("DRIPGATE_CONTROL", "0");
        command.args(["serve", "--threads", "1", "--log-level", "error"]);
        Self::start(command.args([flag, &port.to_string()]).args(arguments), port)
    }

    pub(crate) fn bare_hyper() -> Self {
        let port = free_port();
        thread::spawn(move || answer_a_constant(port));
        wait_for_port(port);
        Self { process: None, port, redis: None }
    }

    /// Makes the CPU time of this Redis count as the server's.
    pub(crate) fn with_redis(self, redis: Redis) -> Self {
        Self { redis: Some(redis), ..self }
    }

    pub(crate) fn redis(&self) -> &Redis {
        self.redis.as_ref().expect("the server has a Redis")
    }

    /// The time that all its threads have spent on a core, the kernel's share included.
    pub(crate) fn cpu_seconds(&self) -> Option<f64> {
        let id = self.process.as_ref().map_or_else(std::process::id, Process::id);
        let threads = fs::read_dir(format!("/proc/{id}/task")).ok()?;
        let nanos = |thread: &Path| {
            fs::read_to_string(thread.join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<f64>()
                .ok()
        };
        let of_redis = |field| self.redis.as_ref()?.info(field)?.parse::<f64>().ok();
        let in_redis: f64 =
            ["used_cpu_user", "used_cpu_sys"].into_iter().filter_map(of_redis).sum();
        Some(threads.filter_map(|thread| nanos(&thread.ok()?.path())).sum::<f64>() / 1e9 + in_redis)
    }
}

/// The bare server. It reads no body, and keeps no timer or count.
fn answer_a_constant(port: u16) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    runtime.expect("a runtime starts").block_on(async {
        let listener =
            tokio::net::TcpListener::bind(("127.0.0.1", port)).await.expect("it is free");
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).expect("the socket is open");
            let service = service_fn(|_| async {
                let body = http_body_util::Full::new(&br#"{"allowed":true}"#[..]);
                Ok::<_, Infallible>(Response::new(body))
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
}

/// What `wrk` sends, and how many of the answers must be refusals.
pub(crate) struct Load<'a> {
    pub(crate) path: &'a str,
    /// Lua that shapes the requests.
    pub(crate) script: &'a str,
    pub(crate) is_refused: bool,
}

/// A script that sends `count` requests in turn. `request` is Lua that makes the one numbered `n`.
pub(crate) fn in_turn(count: usize, request: &str) -> String {
    format!(
        "local requests, last = {{}}, 0
         function init()
           for n = 1, {count} do requests[n] = {request} end
         end
         function request()
           last = last % #requests + 1
           return requests[last]
         end"
    )
}

pub(crate) struct Figures {
    pub(crate) per_second: f64,
    pub(crate) per_cpu_second: f64,
}

const REPORT: &str = r#"
function done(run)
  local lost = run.errors.connect + run.errors.read + run.errors.write
  print(string.format("[%d, %d, %d, %d]", run.requests, run.duration, run.errors.status, lost))
end"#;

impl Load<'_> {
    pub(crate) fn send(&self, server: &Server, options: &Options) -> Figures {
        let script = NamedTempFile::new().expect("there is a temporary directory");
        fs::write(&script, format!("{}\n{REPORT}", self.script)).expect("it is writable");
        // wrk counts in whole seconds.
        let seconds = options.duration().as_secs().max(1).to_string();
        let mut wrk = Command::new("wrk");
        wrk.args(["-t", "1", "-c", CONNECTIONS, "-d", &seconds, "-s"]).arg(script.path());
        wrk.arg(format!("http://127.0.0.1:{}{}", server.port, self.path));

        let before = server.cpu_seconds();
        let output = wrk.output().expect("wrk is installed").stdout;
        let cpu = server.cpu_seconds().zip(before).map(|(after, before)| after - before);
        let report = String::from_utf8_lossy(&output);
        let [requests, micros, refused, lost]: [f64; 4] =
            serde_json::from_str(report.lines().last().unwrap_or_default()).expect("wrk reports");
        // A limit of one lets the very first request through.
        let unexpected = if self.is_refused { requests - refused - 1.0 } else { refused };
        assert!(unexpected <= 0.0 && lost == 0.0, "the server did other work:\n{report}");
        let seconds = micros / 1e6;
        Figures {
            per_second: requests / seconds,
            per_cpu_second: requests / cpu.unwrap_or(seconds),
        }
    }
}

pub(crate) const COLUMNS: [&str; 3] =
    ["Thousand requests/s", "Thousand per CPU second", "Ratio (target)"];

pub(crate) fn table(title: &str, peer: &str) -> Table {
    let caption = format!(
        "Each cell reads Dripgate / {peer}, with one thread, under wrk with {CONNECTIONS} \
         connections. The server shares the machine with its load, so the ratio is of requests for \
         each second of its own CPU time. Outside Linux that is taken to be all of the time."
    );
    Table::new(title, &caption, &COLUMNS)
}

/// The cells of a row of [`table`].
pub(crate) fn compare(
    case: &str,
    rounds: &[Rounds<Figures>; 2],
    at_least: f64,
    scorecard: &mut Scorecard,
) -> [String; 3] {
    let medians = |figure: fn(&Figures) -> f64| rounds.each_ref().map(|it| it.median(figure));
    let cell = |medians: [f64; 2]| medians.map(|it| format!("{:.1}", it / 1e3)).join(" / ");
    let [ours, theirs] = medians(|it| it.per_cpu_second);
    let ratio = scorecard.hold(case, "requests per core", ours / theirs, Target::AtLeast(at_least));
    [cell(medians(|it| it.per_second)), cell([ours, theirs]), ratio]
}
