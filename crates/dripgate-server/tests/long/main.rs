//! Tests that need more time or more tools than the quick ones.

#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use support::proxies::Proxied;

#[test]
fn traefik_ends_in_a_real_429() {
    let traefik = Proxied::start("traefik-dynamic.yml", |_, port| {
        let mut traefik = Command::new("traefik");
        traefik.arg(format!("--entrypoints.web.address=127.0.0.1:{port}"));
        traefik.args([
            "--providers.file.filename=traefik-dynamic.yml",
            "--global.checknewversion=false",
        ]);
        traefik
    });
    traefik.check_limiting();
}
