//! The `gateway` suite: Dripgate as a reverse proxy, against nginx with `limit_req`.

use tempfile::TempDir;

use super::{PATH, nginx};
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
        let burst = if is_refused { 0 } else { AMPLE_PER_SECOND };
        let proxies = [
            Server::dripgate(&limit, "--listen", &["--upstream", &url]),
            nginx::with_limit_req(directory.path(), &limit, burst, &upstream),
        ];
        let load = Load { path: PATH, script, is_refused };
        let rounds = options.alternate(|proxy| load.send(&proxies[proxy], options));
        table.row(case, &web::compare(case, &rounds, 1.0, scorecard));
    }
}
