//! The `gateway` suite: Dripgate as a reverse proxy, against nginx with `limit_req`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use testkit::free_port;

use crate::options::Options;
use crate::report::Scorecard;
use crate::web::{self, AMPLE_PER_SECOND, Load, Server};

const BROWSER: &str = r#"
wrk.headers["User-Agent"] = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
wrk.headers["Accept"] = "application/json, text/plain, */*"
wrk.headers["Accept-Language"] = "en-GB,en;q=0.5"
wrk.headers["Accept-Encoding"] = "gzip, deflate, br"
wrk.headers["Referer"] = "https://app.example.com/orders"
wrk.headers["Cookie"] = "session=" .. string.rep("0123456789abcdef", 8)
wrk.headers["Connection"] = "keep-alive""#;

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let mut table = web::table("Gateway", "nginx with `limit_req` and upstream keep-alive");
    let cases = [
        ("gateway, allowed", false, ""),
        ("gateway, refused", true, ""),
        ("gateway, allowed, a browser's headers", false, BROWSER),
        ("gateway, refused, a browser's headers", true, BROWSER),
    ];
    let cases = cases.into_iter().take(if options.smoke { 2 } else { usize::MAX });
    for (case, is_refused, script) in cases.filter(|(case, ..)| options.selects(case)) {
        let upstream = Server::bare_hyper();
        let url = format!("http://127.0.0.1:{}", upstream.port);
        let limit = if is_refused { "1r/m".to_owned() } else { format!("{AMPLE_PER_SECOND}r/s") };
        let directory = TempDir::new().expect("there is a temporary directory");
        let proxies = [
            Server::dripgate(&limit, "--listen", &["--upstream", &url]),
            nginx(&directory, &limit, if is_refused { 0 } else { AMPLE_PER_SECOND }, &upstream),
        ];
        let load = Load { path: "/api/orders/42?page=2", script, is_refused };
        let rounds = options.alternate(|proxy| load.send(&proxies[proxy], options));
        table.row(case, &web::compare(case, &rounds, 1.0, scorecard));
    }
}

/// One process, with nothing logged and no connection ever retired.
fn nginx(directory: &TempDir, rate: &str, burst: u32, upstream: &Server) -> Server {
    let (port, upstream) = (free_port(), upstream.port);
    let burst = if burst > 0 { format!("burst={burst} nodelay") } else { String::new() };
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 1024; }}
         http {{
             client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
             uwsgi_temp_path temp; scgi_temp_path temp;
             access_log off;
             keepalive_requests 1000000000;
             limit_req_zone $binary_remote_addr zone=clients:10m rate={rate};
             limit_req_status 429;
             upstream app {{
                 server 127.0.0.1:{upstream};
                 keepalive 128;
                 keepalive_requests 1000000000;
             }}
             server {{
                 listen 127.0.0.1:{port};
                 location / {{
                     limit_req zone=clients {burst};
                     proxy_pass http://app;
                     proxy_http_version 1.1;
                     proxy_set_header Connection \"\";
                     proxy_set_header Host $host;
                     proxy_set_header X-Forwarded-For $remote_addr;
                 }}
             }}
         }}"
    );
    fs::write(directory.path().join("nginx.conf"), config).expect("it is writable");
    let mut nginx = Command::new("nginx");
    Server::start(
        nginx.arg("-p").arg(directory.path()).args(["-c", "nginx.conf", "-e", "stderr"]),
        port,
    )
}
