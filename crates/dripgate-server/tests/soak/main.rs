//! The gateway on a Cluster, under a long and even stream of new clients. `scripts/soak` runs it.

#[path = "../support/mod.rs"]
mod support;

use std::net::Ipv4Addr;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{env, fs};

use serde_json::json;
use support::{Dripgate, Launch, Wire};
use tempfile::TempDir;
use testkit::{Cluster, Process, free_port, wait_for_port, wait_until};

/// Each round of requests brings this many new clients. Those below aside, each calls the API once.
const CLIENTS_PER_ROUND: u32 = 250;
/// These call a model twice. Each call takes a slot, and is charged by its answer.
const MODEL_CALLERS: usize = 24;
const MODEL_BUDGET: u64 = 1000;
const MODEL_COST: u64 = 7;
/// One comes from this range, which is blocked.
const BLOCKED: Ipv4Addr = Ipv4Addr::new(172, 16, 0, 0);
/// Each reload also replaces this many exceptions, so that their journal grows and is compacted.
const CHANGED_EXCEPTIONS: u32 = 50;
/// One tries to log in this often at once, so that refusals and bans have new keys too.
const LOGINS: usize = 6;
const LOGINS_ALLOWED: usize = 3;
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// What still counts as flat, from the second quarter of the run to the last.
const GROWTH_ALLOWED: f64 = 1.1;

#[test]
fn memory_stays_flat_nothing_fails_and_no_bucket_is_left() {
    let length = Duration::from_secs(setting("SOAK_SECONDS").parse().unwrap());
    let rounds = setting("SOAK_KEYS").parse::<u32>().unwrap().div_ceil(CLIENTS_PER_ROUND);
    let (cluster, upstream) = (Cluster::start(), Nginx::start());
    let server = Launch::rules(&rules(0))
        .args(&["--redis", &cluster.url(), "--redis-timeout", &setting("SOAK_REDIS_TIMEOUT")])
        .args(&["--upstream", &format!("http://127.0.0.1:{}", upstream.port)])
        .listening()
        .start();

    assert_eq!(server.api("block", json!({"caller": format!("{BLOCKED}/12")})).status, 200);

    let start = Instant::now();
    let mut memory = Vec::new();
    thread::scope(|scope| {
        let load = scope.spawn(|| send_rounds(server.gateway, rounds, length));
        while !load.is_finished() {
            sleep(RELOAD_INTERVAL);
            memory.push(resident_mib(&server.process));
            reload(&server, memory.len());
            change_exceptions(&server, memory.len());
            if memory.len() % 20 == 0 {
                let (seconds, mib) = (start.elapsed().as_secs(), memory[memory.len() - 1]);
                println!("{seconds:>5} s: {mib:.1} MiB, {} keys in Redis", keys_in(&cluster));
            }
        }
    });
    let (clients, seconds) = (rounds * CLIENTS_PER_ROUND, start.elapsed().as_secs());
    println!("{clients} clients and {} reloads in {seconds} s", memory.len());

    let quarters = [0, 1, 2, 3].map(|quarter| median_of_quarter(&memory, quarter));
    println!("median memory in each quarter: {quarters:.1?} MiB");
    for fault in [
        "dripgate_cost_estimates_total",
        "dripgate_degraded_total",
        "dripgate_rejected_total",
        "dripgate_store_failed_calls_total",
        "dripgate_store_outages_total",
        "dripgate_upstream_failures_total",
        "dripgate_reloads_total{outcome=\"failed\"}",
    ] {
        assert_eq!(total(&server, fault), 0, "{fault}, with {:#?}", complaints(&server));
    }
    assert_eq!(complaints(&server), [""; 0]);
    assert_eq!(total(&server, "dripgate_blocked_total"), u64::from(rounds));

    let (left, quiet_since) = (keys_in(&cluster), Instant::now());
    assert!(left > 0, "the buckets never reached Redis");
    wait_until("no bucket is left", || keys_in(&cluster) == 0);
    println!("the last {left} keys expired in {} s", quiet_since.elapsed().as_secs());
    assert!(quarters[3] <= quarters[1] * GROWTH_ALLOWED, "memory grew");
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/soak"))
}

/// Each version changes the numbers of the API's limits, and every other has one more rule.
fn rules(version: usize) -> String {
    let count = 2 + version % 7;
    let extra = "[[rule]]\nname = 'extra'\nmatch = ['/extra']\nlimits.main = '1/s'";
    let extra = if version.is_multiple_of(2) { "" } else { extra };
    format!(
        "[client_ip]
        trusted_proxies = ['127.0.0.1']

        [[rule]]
        name = 'api'
        match = ['/api/**']
        limits.burst = '{count}/10s'
        limits.window = {{ rate = '{count}/5s', algorithm = 'sliding-counter' }}

        [[rule]]
        name = 'login'
        match = ['/login']
        limits.tries = {{ rate = '{LOGINS_ALLOWED}/20s', algorithm = 'sliding-log' }}
        ban = '10s'

        [[rule]]
        name = 'model'
        match = ['/model/**']
        limits.tokens = {{ rate = '{MODEL_BUDGET}/20s', algorithm = 'sliding-log' }}
        limits.streams = {{ in_flight = 1 }}
        cost = {}
        cost_body = 'model-usage'

        {extra}",
        MODEL_BUDGET - MODEL_COST
    )
}

/// Sends each round at its time, or as soon as the one before is answered, and checks every status.
fn send_rounds(port: u16, rounds: u32, length: Duration) {
    let connect = |count| (0..count).map(|_| Wire::to(port)).collect::<Vec<_>>();
    let mut callers = connect(CLIENTS_PER_ROUND as usize - MODEL_CALLERS - 2);
    let (mut logins, mut models, mut blocked) =
        (connect(LOGINS), connect(MODEL_CALLERS), Wire::to(port));
    let mut clients = Ipv4Addr::new(10, 0, 0, 0).to_bits()..;
    let mut from_a_new_client = |path: &str| request(path, clients.next().unwrap());
    let start = Instant::now();
    for round in 0..rounds {
        sleep((length * round / rounds).saturating_sub(start.elapsed()));
        let login = from_a_new_client("/login");
        logins.iter_mut().for_each(|wire| wire.write(&login));
        callers.iter_mut().for_each(|wire| wire.write(from_a_new_client("/api/items")));
        blocked.write(request("/api/items", BLOCKED.to_bits() + round % (1 << 20)));
        let paths = ["/model/json", "/model/events"].iter().cycle().take(MODEL_CALLERS);
        let calls = Vec::from_iter(paths.map(|path| from_a_new_client(path)));
        models.iter_mut().zip(&calls).for_each(|(wire, call)| wire.write(call));

        for reply in callers.iter_mut().map(Wire::reply) {
            assert_eq!(reply.status, 200, "in round {round}: {reply:?}");
        }
        let statuses: Vec<_> = logins.iter_mut().map(|wire| wire.reply().status).collect();
        let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
        let expected = [LOGINS_ALLOWED, LOGINS - LOGINS_ALLOWED];
        assert_eq!([count(200), count(429)], expected, "in round {round}: {statuses:?}");
        assert_eq!(blocked.reply().status, 403, "in round {round}");
        // A second call has room only if the first was settled, and has given its slot back.
        for (wire, call) in models.iter_mut().zip(&calls) {
            assert_eq!(wire.reply().status, 200, "in round {round}");
            wire.write(call);
        }
        for reply in models.iter_mut().map(Wire::reply) {
            assert_eq!(reply.status, 200, "in round {round}: {reply:?}");
        }
    }
}

fn request(path: &str, client: u32) -> String {
    let client = Ipv4Addr::from_bits(client);
    format!("GET {path} HTTP/1.1\r\nHost: soak.test\r\nX-Forwarded-For: {client}\r\n\r\n")
}

/// Announces every other version with SIGHUP, and leaves the rest for the server to notice.
fn reload(server: &Dripgate, version: usize) {
    let reloads = || total(server, "dripgate_reloads_total");
    let before = reloads();
    fs::write(server.path("next.toml"), rules(version)).unwrap();
    fs::rename(server.path("next.toml"), server.path("limits.toml")).unwrap();
    if version.is_multiple_of(2) {
        server.process.hang_up();
    }
    wait_until("the server reloads", || {
        sleep(Duration::from_millis(200));
        reloads() > before
    });
}

fn change_exceptions(server: &Dripgate, version: usize) {
    let limits = json!({"burst": format!("{}/10s", 100 + version)});
    let one = |it| json!({"kind": "override", "caller": format!("192.0.2.{it}"), "rule": "api", "limits": limits});
    let all = Vec::from_iter((0..CHANGED_EXCEPTIONS).map(one));
    let report = server.api("exceptions/import", json!({"exceptions": all})).json();
    assert_eq!(report["imported"], CHANGED_EXCEPTIONS, "{report}");
}

/// The sum of the metrics whose lines begin so.
fn total(server: &Dripgate, start: &str) -> u64 {
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    server.metrics().lines().filter(|line| line.starts_with(start)).map(value).sum()
}

/// The log's warnings and errors, apart from those about refused clients.
fn complaints(server: &Dripgate) -> Vec<String> {
    let is_complaint = |line: &&str| {
        (line.contains("WARN") || line.contains("ERROR"))
            && !["retry_after_ms", "caller blocked"].iter().any(|it| line.contains(it))
    };
    server.output().lines().filter(is_complaint).take(20).map(str::to_owned).collect()
}

/// Those of buckets. The exceptions stay in one more, on a primary and on its replica.
fn keys_in(cluster: &Cluster) -> u64 {
    cluster.nodes().iter().map(|node| node.query::<u64>("DBSIZE")).sum::<u64>() - 2
}

fn resident_mib(process: &Process) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    kib.expect("the server is running").trim().parse::<f64>().unwrap() / 1024.0
}

fn median_of_quarter(samples: &[f64], quarter: usize) -> f64 {
    assert!(samples.len() >= 4, "the run is too short to judge memory");
    let mut part = samples[quarter * samples.len() / 4..(quarter + 1) * samples.len() / 4].to_vec();
    part.sort_by(f64::total_cmp);
    part[part.len() / 2]
}

/// An upstream that answers 200 to everything, as a model would under `/model/`, and costs next to nothing.
struct Nginx {
    port: u16,
    _process: Process,
    _directory: TempDir,
}

impl Nginx {
    fn start() -> Self {
        let (port, directory) = (free_port(), TempDir::new().unwrap());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temporary;"))
            .concat();
        let usage = json!({"usage": {"total_tokens": MODEL_COST}});
        let config = format!(
            "daemon off; master_process off; pid nginx.pid;
            events {{ worker_connections 2048; }}
            http {{
                access_log off; {temporary}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{ return 200 ok; }}
                    location /model/json {{ default_type application/json; return 200 '{usage}'; }}
                    location /model/events {{
                        default_type text/event-stream;
                        return 200 'data: {{}}\n\ndata: {usage}\n\ndata: [DONE]\n\n';
                    }}
                }}
            }}"
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let process = Process::spawn(
            Command::new("nginx")
                .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                .arg(directory.path()),
        );
        wait_for_port(port);
        Self { port, _process: process, _directory: directory }
    }
}
