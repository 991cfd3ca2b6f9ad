//! nginx as a peer: one process, with nothing logged and no connection ever retired.

use std::fs;
use std::path::Path;
use std::process::Command;

use testkit::{Redis, free_port};

use crate::web::Server;

/// Where Debian puts them.
const MODULES: &str = "/usr/lib/nginx/modules";

/// Limits in its own memory. With a `burst` of 0, it refuses whatever comes too soon.
pub(super) fn with_limit_req(
    directory: &Path,
    rate: &str,
    burst: u32,
    upstream: &Server,
) -> Server {
    let burst = if burst > 0 { format!("burst={burst} nodelay") } else { String::new() };
    let zone = format!("limit_req_zone $binary_remote_addr zone=clients:10m rate={rate};");
    let limit = format!("limit_req zone=clients {burst}; limit_req_status 429;");
    start(directory, ["", &zone, &limit], upstream)
}

/// Limits each of the `keys`, which are nginx's variables, in one script call for a request.
pub(super) fn with_lua(
    directory: &Path,
    keys: &[&str],
    per_hour: u32,
    redis: &Redis,
    upstream: &Server,
) -> Server {
    let script = format!("local cost = 1\n{}", include_str!("../redis/baselines/token_bucket.lua"));
    let mut load = redis::cmd("SCRIPT");
    let digest: String =
        load.arg("LOAD").arg(script).query(&mut redis.connection()).expect("the script compiles");
    fs::write(directory.join("limit.lua"), include_str!("limit.lua")).expect("it is writable");
    let modules = format!(
        "load_module {MODULES}/ndk_http_module.so; load_module {MODULES}/ngx_http_lua_module.so;"
    );
    let setup = format!(
        "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
         lua_package_path '${{prefix}}?.lua;;';
         init_by_lua_block {{
             limit = require('limit')({}, '{digest}', {per_hour}, {{'{}'}})
         }}",
        redis.port(),
        keys.join("', '"),
    );
    start(directory, [&modules, &setup, "access_by_lua_block { limit() }"], upstream)
}

/// Takes the directives for the top of the file, for its `http` block and for its one location.
fn start(directory: &Path, [top, http, location]: [&str; 3], upstream: &Server) -> Server {
    let (port, upstream) = (free_port(), upstream.port);
    let config = format!(
        "{top}
         daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 1024; }}
         http {{
             client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
             uwsgi_temp_path temp; scgi_temp_path temp;
             access_log off;
             keepalive_requests 1000000000;
             {http}
             upstream app {{
                 server 127.0.0.1:{upstream};
                 keepalive 128;
                 keepalive_requests 1000000000;
             }}
             server {{
                 listen 127.0.0.1:{port};
                 location / {{
                     {location}
                     proxy_pass http://app;
                     proxy_http_version 1.1;
                     proxy_set_header Connection \"\";
                     proxy_set_header Host $host;
                     proxy_set_header X-Forwarded-For $remote_addr;
                 }}
             }}
         }}"
    );
    fs::write(directory.join("nginx.conf"), config).expect("it is writable");
    let mut nginx = Command::new("nginx");
    Server::start(nginx.arg("-p").arg(directory).args(["-c", "nginx.conf", "-e", "stderr"]), port)
}
