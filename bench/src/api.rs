//! The `api` suite: `/v1/consume` on the memory store, against a server that decides nothing.

use crate::options::Options;
use crate::report::{Scorecard, counted};
use crate::web::{self, AMPLE_PER_SECOND, Load, Server};

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    let mut table = web::table("Decision API", "a bare hyper server that answers a constant");
    for keys in [1, 10_000].into_iter().take(if options.smoke { 1 } else { usize::MAX }) {
        let case = format!("api, {}", counted(keys, "key"));
        if !options.selects(&case) {
            continue;
        }
        let limit = format!("{AMPLE_PER_SECOND}/s");
        let servers = [Server::dripgate(&limit, "--control", &[]), Server::bare_hyper()];
        let script = web::in_turn(
            keys,
            r#"wrk.format("POST", nil, {["Content-Type"] = "application/json"},
                 '{"rule": "default", "key": "user-' .. n .. '"}')"#,
        );
        let load = Load { path: "/v1/consume", script: &script, is_refused: false };
        let rounds = options.alternate(|server| load.send(&servers[server], options));
        table.row(&case, &web::compare(&case, &rounds, 0.8, scorecard));
    }
}
