//! The `gateway-redis` suite: Dripgate as a reverse proxy on Redis, against nginx with Lua and
//! against Traefik.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;
use testkit::Redis;

use super::{PATH, nginx, traefik};
use crate::options::Options;
use crate::report::{Scorecard, Table, counted, grouped};
use crate::web::{self, CONNECTIONS, Load, Server};

const CLIENTS: usize = 20_000;
/// More than any client asks for, and slow enough that its bucket is not full again at its next.
const PER_HOUR: u32 = 200;

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    Nginx,
    Traefik,
}

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    if !cfg!(target_os = "linux") {
        return eprintln!("gateway-redis is left out: it needs Debian's Lua module for nginx");
    }
    let caption = format!(
        "Each cell reads Dripgate / the peer, with one thread and a Redis of its own, under wrk \
         with {CONNECTIONS} connections from {} clients. One rule is keyed by address, and the \
         second by a header. The ratio is of requests for each second of CPU time, the proxy's \
         and Redis's together.",
        grouped(CLIENTS)
    );
    let mut table = Table::new("Gateway on Redis", &caption, &web::COLUMNS);
    let script = web::in_turn(
        CLIENTS,
        r#"wrk.format(nil, nil, {
             ["X-Forwarded-For"] = string.format("198.18.%d.%d", math.floor(n / 256), n % 256),
             ["X-User"] = "user-" .. n,
           })"#,
    );
    let load = Load { path: PATH, script: &script, is_refused: false };

    let peers = [(Peer::Nginx, "nginx with Lua", 1.5), (Peer::Traefik, "Traefik", 3.0)];
    let cases = peers.into_iter().flat_map(|peer| [(peer, 1), (peer, 2)]);
    for ((peer, name, at_least), rules) in cases.take(if options.smoke { 1 } else { usize::MAX }) {
        let case = format!("gateway on Redis, {name}, {}", counted(rules, "rule"));
        if !options.selects(&case) {
            continue;
        }
        let directory = TempDir::new().expect("there is a temporary directory");
        let (directory, upstream) = (directory.path(), Server::bare_hyper());
        let [our_redis, redis] = [Redis::start(), Redis::start()];
        let theirs = if peer == Peer::Nginx {
            let keys = ["remote_addr", "http_x_user"];
            nginx::with_lua(directory, &keys[..rules], PER_HOUR, &redis, &upstream)
        } else {
            let keys =
                [json!({"ipStrategy": {"depth": 1}}), json!({"requestHeaderName": "X-User"})];
            traefik::start(directory, &keys[..rules], PER_HOUR, &redis, &upstream)
        };
        let ours = dripgate(directory, rules, &our_redis, &upstream);
        let proxies = [ours.with_redis(our_redis), theirs.with_redis(redis)];
        let rounds = options.alternate(|it| {
            let figures = load.send(&proxies[it], options);
            // A proxy that missed the keys would pass every request too, and do less work.
            let buckets: usize = proxies[it].redis().query("DBSIZE");
            let least = CLIENTS.min(figures.per_second as usize) * rules / 2;
            assert!(buckets > least, "{case}: a proxy keeps only {buckets} buckets in Redis");
            figures
        });
        table.row(&case, &web::compare(&case, &rounds, at_least, scorecard));
    }
}

fn dripgate(directory: &Path, rules: usize, redis: &Redis, upstream: &Server) -> Server {
    let keys = [
        "name = 'address'",
        "name = 'user'\nkey = ['header.x-user']\ntrusted_headers = ['x-user']",
    ];
    let rule = |key| format!("[[rule]]\n{key}\nmatch = ['/**']\nlimits.hour = '{PER_HOUR}/hour'\n");
    let file = directory.join("limits.toml");
    fs::write(&file, keys.map(rule)[..rules].concat()).expect("it is writable");
    let (url, redis) = (format!("http://127.0.0.1:{}", upstream.port), redis.url());
    let arguments = [
        [file.to_str().expect("it is text"), "--trusted-proxies=127.0.0.1"],
        ["--upstream", &url],
        ["--redis", &redis],
        // So that a stalled machine never lets it decide without Redis.
        ["--redis-timeout", "20s"],
    ];
    Server::dripgate_with("--listen", arguments.as_flattened())
}
