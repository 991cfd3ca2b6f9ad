//! Traefik as a peer: one thread, with its `rateLimit` middleware on Redis.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Map, Value, json};
use testkit::{Redis, free_port, wait_until};

use crate::web::Server;

/// Connections kept to Redis and to the upstream: more than there are requests at once.
const POOL_SIZE: u32 = 128;

/// Chains a middleware for each of the `sources`, which are values of `sourceCriterion`.
pub(super) fn start(
    directory: &Path,
    sources: &[Value],
    per_hour: u32,
    redis: &Redis,
    upstream: &Server,
) -> Server {
    let redis = json!({"endpoints": [redis.address()], "poolSize": POOL_SIZE});
    let middleware = |(number, source)| {
        let limit = json!({
            "average": per_hour, "period": "1h", "burst": per_hour,
            "sourceCriterion": source, "redis": redis,
        });
        (format!("limit-{number}"), json!({"rateLimit": limit}))
    };
    let middlewares: Map<_, _> = sources.iter().enumerate().map(middleware).collect();
    let names: Vec<_> = middlewares.keys().collect();
    let url = format!("http://127.0.0.1:{}", upstream.port);
    let config = json!({"http": {
        "routers": {"app": {"rule": "PathPrefix(`/`)", "service": "app", "middlewares": names}},
        "services": {"app": {"loadBalancer": {"servers": [{"url": url}]}}},
        "middlewares": middlewares,
    }});
    // JSON is YAML.
    fs::write(directory.join("routes.yml"), config.to_string()).expect("it is writable");

    let port = free_port();
    let mut traefik = Command::new(program());
    traefik.current_dir(directory).env("GOMAXPROCS", "1").args([
        &format!("--entrypoints.web.address=127.0.0.1:{port}"),
        "--entrypoints.web.forwardedheaders.trustedips=127.0.0.1",
        &format!("--serverstransport.maxidleconnsperhost={POOL_SIZE}"),
        "--providers.file.filename=routes.yml",
        "--global.checknewversion=false",
    ]);
    let server = Server::start(&mut traefik, port);
    wait_until("Traefik has read its routes", || is_routing(port));
    server
}

/// Installed only here, since it is large and most runs do without it.
fn program() -> String {
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/conda-tool"));
    let output = install.arg("traefik").stderr(Stdio::inherit()).output().expect("bash starts");
    assert!(output.status.success(), "cannot install Traefik");
    format!("{}/traefik", String::from_utf8_lossy(&output.stdout).trim_end())
}

fn is_routing(port: u16) -> bool {
    let mut response = String::new();
    let exchange = TcpStream::connect(("127.0.0.1", port)).and_then(|mut stream| {
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut response)
    });
    exchange.is_ok() && response.starts_with("HTTP/1.0 200")
}
