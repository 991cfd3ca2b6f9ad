//! A response costs the same however it is cut or compressed, and what serde_json finds in it.
//! Nothing that a model writes changes the cost that its API states.

#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use dripgate::http::{Client, Gate, Request};
use dripgate::{ManualClock, RateLimiter};
use flate2::Compression;
use flate2::write::GzEncoder;
use fuzz::cut;
use pollster::block_on;
use serde_json::{Value, json};

const BUDGET: u64 = 100_000_000;
const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";
/// Stands for a long run of text, since a long event is read in another way.
const LONG: char = '~';

static GATE: LazyLock<Gate> = LazyLock::new(|| {
    let rule = |(name, source)| {
        format!(
            "[[rule]]\nname = '{name}'\nmatch = '/'\nkey = []\nlimits.a = '{BUDGET}/day'\n\
             cost_body = '{source}'\n"
        )
    };
    let rules = [("model", "model-usage"), ("path", "a.1.cost")].map(rule).concat();
    Gate::new(RateLimiter::in_memory().with_clock(ManualClock::new()), rules.parse().unwrap())
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let body = Vec::from_iter(bytes.splitn(2, |byte| char::from(*byte) == LONG));
    let body = body.join(&[b'x'; 8000][..]);
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&body).unwrap();
    let gzip = gzip.finish().unwrap();
    for kind in [JSON, EVENTS] {
        let whole = costs(kind, "identity", &[&body]);
        assert_eq!(costs(kind, "identity", &cut(&body)), whole, "{kind}");
        assert_eq!(costs(kind, "gzip", &gzip.chunks(64).collect::<Vec<_>>()), whole, "{kind}");
    }
    costs(JSON, "gzip", &[bytes]);

    let text = String::from_utf8_lossy(&body);
    let value = serde_json::from_slice(&body).unwrap_or_else(|_| Value::from(&*text));
    // Written anew, it has no name twice and none with a needless escape.
    let plain = |pointer| value.pointer(pointer)?.as_u64().filter(|it| (1..BUDGET).contains(it));
    let stated = ["/usage/total_tokens", "/a/1/cost"].map(plain);
    let has_other_usage =
        ["usageMetadata", "response", "message"].map(|it| value.get(it).is_some());
    let (pretty, event) = (format!("{value:#}"), format!("data: {value}\n\n"));
    for (kind, body) in [(JSON, pretty), (EVENTS, event)] {
        let [model, path] = costs(kind, "identity", &[body.as_bytes()]);
        assert!(stated[1].is_none_or(|it| it == path), "{path} in {body}");
        let is_only = has_other_usage == [false; 3] && value["usage"]["totalTokenCount"].is_null();
        assert!(stated[0].is_none_or(|it| it == model || !is_only), "{model} in {body}");
    }

    let answer = json!({"choices": [{"delta": {"content": text}, "tool_input": value}]});
    let usage = r#""usage":{"total_tokens":77},"a":[0,{"cost":9}]"#;
    let document = format!(r#"{{{usage},"output":{answer}}}"#);
    let stream = format!("data: {answer}\n\ndata: {{{usage}}}\n\ndata: [DONE]\n\n");
    assert_eq!(costs(JSON, "identity", &[document.as_bytes()]), [77, 9]);
    assert_eq!(costs(EVENTS, "identity", &[stream.as_bytes()]), [77, 9]);
});

/// What each rule charges for a response.
fn costs(kind: &str, coding: &str, pieces: &[&[u8]]) -> [u64; 2] {
    let mut verdict = block_on(GATE.check(&Request::new("POST", "/", Client::Unknown)));
    block_on(verdict.finish(200, &[("content-type", kind), ("content-encoding", coding)]));
    pieces.iter().for_each(|piece| verdict.read_body(piece));
    block_on(verdict.end());
    ["model", "path"].map(|name| {
        let rule = GATE.rules().get(name).unwrap().clone();
        let bucket = GATE.limiter().bucket(rule.base_policy(), rule.key(&[""]));
        let left = block_on(bucket.estimate(0)).unwrap().remaining();
        block_on(bucket.reset()).unwrap();
        BUDGET - left
    })
}
