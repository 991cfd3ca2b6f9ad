//! No spelling of a path gets round a limit that a backend's reading of it would meet.

#![no_main]

use std::sync::LazyLock;

use dripgate::RateLimiter;
use dripgate::http::{Client, Finding, Gate, Request, Skip, canonical_path};
use percent_encoding::percent_decode_str;
use url::Url;

const RULES: &str = "
    [[rule]]
    name = 'login'
    match = ['/login']
    limits.main = '1/s'

    [[rule]]
    name = 'api'
    match = ['/api/**']
    except = ['/api/health']
    limits.main = '1/s'

    [[rule]]
    name = 'account'
    match = ['/u/{account}']
    key = ['path.account']
    guard = 'login'
    limits.main = '1/s'
";

static GATE: LazyLock<Gate> =
    LazyLock::new(|| Gate::new(RateLimiter::in_memory(), RULES.parse().unwrap()));

libfuzzer_sys::fuzz_target!(|path: &str| {
    let found = findings(path);
    let canonical = canonical_path(path);
    // Only these can stand in a request line.
    if !path.starts_with('/') || path.contains(|c: char| c <= ' ' || c == '?') {
        return;
    }
    assert!(!canonical.contains("//") && !canonical.split('/').any(|it| it == "." || it == ".."));
    assert_eq!(matches!(found[1], Finding::Skipped(Skip::Excepted(_))), path == "/api/health");

    let is_held = |rule: usize| !matches!(found[rule], Finding::Skipped(_));
    for reading in backend_readings(path) {
        let reading = reading.to_ascii_lowercase();
        match reading.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["login"] | ["login", ""] => assert!(is_held(0), "{reading}"),
            ["api", ..] => assert!(is_held(1) || path == "/api/health", "{reading}"),
            ["u", "alice"] => match (&found[2], &findings("/u/alice")[2]) {
                (Finding::Applies { key, .. }, Finding::Applies { key: alices, .. }) => {
                    assert_eq!(key, alices);
                }
                (finding, _) => assert!(matches!(finding, Finding::Rejects(_)), "{finding:?}"),
            },
            _ => {}
        }
    }
});

fn findings(path: &str) -> Vec<Finding> {
    let request = Request::new("GET", path, Client::Peer([192, 0, 2, 7].into()));
    GATE.explain(&request).into_iter().map(|explanation| explanation.finding).collect()
}

/// How kinds of backend read a path, worked out apart from the gate's own readings.
fn backend_readings(path: &str) -> Vec<String> {
    let decoded = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    let without_parameters: Vec<_> =
        path.split('/').filter_map(|it| it.split(';').next()).collect();
    let by_url = Url::parse("http://app.test").unwrap().join(path).ok();

    let router = path.to_owned();
    let nginx = tidied(&decoded(path.split('#').next().unwrap()));
    let servlet = tidied(&decoded(&without_parameters.join("/")));
    let whatwg = by_url.map(|url| decoded(url.path()));
    [router, decoded(path), nginx, servlet].into_iter().chain(whatwg).collect()
}

/// Merges slashes and resolves dot segments.
fn tidied(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/"))
}
