//! `cost_body`: what each kind of response is charged, however its bytes arrive.

use std::convert::Infallible;
use std::io::Write;

use dripgate::http::{Client, Gate, Request, UpgradeGuard, Verdict};
use dripgate::tower::RateLimitLayer;
use dripgate::{ManualClock, RateLimiter};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use pollster::block_on;
use tower::{Layer, ServiceExt, service_fn};

use crate::client::exchange;
use crate::servers::on_both_with;

type Lines = &'static [(&'static str, &'static str)];

const BUDGET: u64 = 100_000_000;
const MODEL: &str = "model-usage";
const JSON: Lines = &[("content-type", "application/json")];
const EVENTS: Lines = &[("content-type", "Text/Event-Stream; charset=utf-8")];

fn rule(name: &str, source: &str) -> String {
    format!(
        "[[rule]]\nname = '{name}'\nmatch = '/**'\nkey = []\nlimits.a = '{BUDGET}/day'\ncost = 5\n\
         cost_body = '{source}'\nrefund_on = '5xx'\n"
    )
}

fn gate(rules: &str) -> Gate {
    Gate::new(RateLimiter::in_memory().with_clock(ManualClock::new()), rules.parse().unwrap())
}

/// What the rule has charged since this was last asked.
fn take_used(gate: &Gate, name: &str) -> u64 {
    let rule = gate.rules().get(name).unwrap().clone();
    let bucket = gate.limiter().bucket(rule.base_policy(), rule.key(&[""]));
    let left = block_on(bucket.estimate(0)).unwrap().remaining();
    block_on(bucket.reset()).unwrap();
    BUDGET - left
}

/// For a request of 400 bytes, which is a prompt of 100 tokens.
fn allowed(gate: &Gate) -> Verdict {
    let request = Request::new("POST", "/", Client::Unknown);
    block_on(gate.check(&request.with_headers(&[("content-length", "400")])))
}

fn answered(gate: &Gate, status: u16, headers: &[(&str, &str)], pieces: &[&[u8]]) -> Verdict {
    let mut verdict = allowed(gate);
    block_on(verdict.finish(status, &headers.to_vec()));
    pieces.iter().for_each(|piece| verdict.read_body(piece));
    verdict
}

fn charged(gate: &Gate, status: u16, headers: &[(&str, &str)], pieces: &[&[u8]]) -> u64 {
    block_on(answered(gate, status, headers, pieces).end());
    take_used(gate, "all")
}

fn events(data: &[&str]) -> String {
    data.iter().map(|data| format!("data: {data}\n\n")).collect()
}

/// Twelve bytes of text.
const WORDS: &str = r#"{"choices":[{"delta":{"content":"Good morning"}}],"usage":null}"#;
const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":70,"total_tokens":77}}"#;
const START: &str = r#"{"type":"message_start","message":{"usage":{"input_tokens":20,"cache_creation_input_tokens":300,"cache_read_input_tokens":4000,"output_tokens":1}}}"#;
const TEXT: &str = r#"{"type":"content_block_delta","delta":{"text":"Good morning"}}"#;
const DELTA: &str = r#"{"type":"message_delta","usage":{"input_tokens":null,"output_tokens":9}}"#;
/// Usage in a string, in a name, in a tool's input, and after a backslash that ends a string.
const DECOYS: &str = r#""content":"\"usage\":{\"total_tokens\":1}\n\ndata: {\\","x\"usage":{"total_tokens":2},"usage\n":{"total_tokens":3},"input":{"usage":{"total_tokens":4}},"é":"\ud83d""#;

/// A source, a content type, a body, and what it costs.
fn samples() -> Vec<(&'static str, Lines, String, u64)> {
    let gemini =
        |count| format!(r#"{{"text":"Hi","usageMetadata":{{"totalTokenCount":{count}}}}}"#);
    let completed = r#"{"type":"response.completed","response":{"usage":{"total_tokens":31}}}"#;
    let anthropic = r#"{"usage":{"input_tokens":2,"cache_read_input_tokens":30,"cache_creation":{"input_tokens":9},"output_tokens":400}}"#;
    let decoys = format!("{{{DECOYS}}}");
    let odd_lines =
        "\u{feff}data:{\"usage\":\r\n: note\r\nevent: x\r\ndata: {\"total_tokens\":12}}";
    let named = |name| format!("event: response.{name}\ndata: {TEXT}\n\n");
    vec![
        (MODEL, JSON, USAGE.into(), 77),
        (MODEL, JSON, format!("{{ \"usage\" :\n{{ \"total_tokens\" : 3.0 }}, {DECOYS} }}"), 3),
        (MODEL, JSON, format!("\u{feff}{USAGE}"), 77),
        (MODEL, JSON, anthropic.into(), 432),
        (MODEL, JSON, USAGE.replace("[]", "[-Infinity, NaN, Infinity]"), 77),
        (MODEL, JSON, format!("[{},\n{}]", gemini(8), gemini(19)), 19),
        (MODEL, JSON, r#"{"data":[{"v":[NaN,{"a":"]"}]}],"usage":{"total_tokens":6}}"#.into(), 6),
        (MODEL, EVENTS, events(&[WORDS, &decoys, USAGE, "[DONE]"]), 77),
        (MODEL, EVENTS, events(&[WORDS, USAGE]).replace('\n', "\r"), 77),
        (MODEL, EVENTS, events(&[r#"{"response":{"usage":null}}"#, TEXT, completed]), 31),
        (MODEL, EVENTS, events(&[START, TEXT, &DELTA.replace('9', "4"), DELTA, "{}"]), 4329),
        (MODEL, EVENTS, events(&[&gemini(8), &gemini(19)]).replace('\n', "\r\n"), 19),
        (MODEL, EVENTS, odd_lines.into(), 12),
        ("a.1.b", JSON, r#"{"b":1,"a":[{"b":2},{"c":{"b":3},"b":40.5},{"b":5}]}"#.into(), 41),
        ("eval_count", JSON, "{\"done\":false}\n{\"done\":true,\"eval_count\":0}\n".into(), 0),
        ("meta.cost", EVENTS, events(&[r#"{"meta":{"cost":8}}"#, WORDS]), 8),
        // The rest state no cost, and come to the prompt and their text.
        (MODEL, EVENTS, events(&[WORDS, WORDS, "[DONE]"]), 106),
        (MODEL, EVENTS, events(&[r#"{"unknown":"field"}"#; 9]), 109),
        (MODEL, EVENTS, events(&[WORDS, r#"{"usage":{"total_tokens":0}}"#]), 103),
        (MODEL, EVENTS, events(&[START, TEXT]), 4324),
        (MODEL, EVENTS, events(&[&decoys]), 109),
        (
            MODEL,
            EVENTS,
            ["created", "a.delta", "a.done"].map(named).concat() + &events(&[TEXT]),
            106,
        ),
        (MODEL, EVENTS, named("a.done"), 103),
        (MODEL, JSON, r#"{"data":[{"b64_json":"iVBORw0K\/GgoAAAA","b64":"words"}]}"#.into(), 105),
        (MODEL, JSON, r#"{"a":[{"tool":{"b64_json":"Good morning"}}]}"#.into(), 107),
        (MODEL, JSON, "plain words!".into(), 103),
        // Its third byte is that of a byte order mark.
        (MODEL, JSON, r#""¿Eh?""#.into(), 102),
        (MODEL, &[("content-type", "audio/mpeg")], "ID3".repeat(50), 100),
        ("cost", JSON, r#"{"cost":"9"}"#.into(), 102),
        ("cost", JSON, r#"{"cost":-9}"#.into(), 101),
        ("cost", JSON, r#"{"cost":9"#.into(), 101),
    ]
}

fn compressed(coding: &str, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    match coding {
        "gzip" => GzEncoder::new(&mut bytes, Compression::fast()).write_all(body).unwrap(),
        "deflate" => ZlibEncoder::new(&mut bytes, Compression::fast()).write_all(body).unwrap(),
        _ => bytes.extend(body),
    }
    bytes
}

#[test]
fn a_body_costs_the_same_wherever_it_is_split_and_however_it_is_compressed() {
    let mut random = fastrand::Rng::with_seed(17);
    for (source, kind, text, cost) in samples() {
        let gate = gate(&rule("all", source));
        for coding in ["identity", "gzip", "deflate"] {
            let headers = [kind[0], ("content-encoding", coding)];
            let body = compressed(coding, text.as_bytes());
            let check = |pieces: &[&[u8]]| {
                let sizes = Vec::from_iter(pieces.iter().map(|it| it.len()));
                assert_eq!(
                    charged(&gate, 200, &headers, pieces),
                    cost,
                    "{coding} {sizes:?} {text}"
                );
            };
            (0..=body.len()).for_each(|at| check(&[&body[..at], &body[at..]]));
            check(&Vec::from_iter(body.chunks(1)));
            for _ in 0..10 {
                check(&Vec::from_iter(body.chunk_by(|_, _| random.u8(..8) > 0)));
            }
        }
    }
}

#[test]
fn damaged_bodies_are_charged_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(17);
    for (source, kind, text, _) in samples() {
        let gate = gate(&rule("all", source));
        for _ in 0..100 {
            let mut body = text.clone().into_bytes();
            for _ in 0..3 {
                let at = random.usize(..body.len());
                body[at] = *random.choice(b"\"\\{}[]:,\n\r\0\xff-e9").unwrap();
            }
            drop(answered(&gate, 200, kind, &[&body]));
            take_used(&gate, "all");
        }
    }
    let gate = gate(&rule("all", "cost"));
    assert_eq!(charged(&gate, 200, JSON, &[br#"{"cost":1e300}"#]), BUDGET);
    assert_eq!(charged(&gate, 200, JSON, &[&[b'['; 100_000]]), 100);
}

#[test]
fn a_caller_who_leaves_pays_for_what_was_sent_and_streamed() {
    let gate = gate(&rule("all", MODEL));
    drop(allowed(&gate));
    assert_eq!(take_used(&gate, "all"), 100);
    let running = |count| WORDS.replace("null", &format!(r#"{{"total_tokens":{count}}}"#));
    for (seen, cost) in [
        (events(&[WORDS; 10]), 130),
        (events(&[START, TEXT, TEXT]), 4327),
        (events(&[&running(1), &running(2)]), 5),
        (events(&[&running(50), WORDS]), 53),
        (format!("event: response.created\ndata: \"{}\"\n\n", "x".repeat(9000)), 101),
        // The model has had its last word, so these are exact, even below `cost`.
        (events(&[WORDS, &USAGE.replace("77", "2")]), 2),
        (events(&[START, TEXT, DELTA]), 4329),
    ] {
        drop(answered(&gate, 200, EVENTS, &[seen.as_bytes()]));
        assert_eq!(take_used(&gate, "all"), cost, "{seen}");
    }
    let array = format!("[{},{},", running(50), running(53));
    drop(answered(&gate, 200, JSON, &[array.as_bytes()]));
    assert_eq!(take_used(&gate, "all"), 53);
}

#[test]
fn an_error_is_left_to_refund_on_unless_it_states_its_usage() {
    let gate = gate(&rule("all", MODEL));
    let error = br#"{"error":{"message":"no"}}"#;
    for (status, body, cost) in [(400, &error[..], 5), (503, error, 0), (503, USAGE.as_bytes(), 77)]
    {
        assert_eq!(charged(&gate, status, JSON, &[body]), cost);
    }
}

#[test]
fn bytes_that_cannot_be_decoded_count_as_a_token_each() {
    let gate = gate(&rule("all", MODEL));
    for coding in ["br", "gzip", "gzip, gzip"] {
        assert_eq!(charged(&gate, 200, &[("content-encoding", coding)], &[&[7; 500]]), 600);
    }
}

#[test]
fn a_models_own_words_cannot_lower_the_charge() {
    let gate = gate(&rule("all", MODEL));
    let text = format!(r#"{{"usage":{{"total_tokens":1}},"essay":"{}"}}"#, "x".repeat(361));
    for kind in [&[("content-type", "text/plain")][..], &[]] {
        assert_eq!(charged(&gate, 200, kind, &[text.as_bytes()]), 200);
        assert_eq!(charged(&gate, 200, kind, &[br#"{"usage":{"total_tokens":900}}"#]), 900);
    }
    assert_eq!(
        charged(&gate, 200, &[("content-type", "application/x-ndjson")], &[text.as_bytes()]),
        1
    );
}

#[test]
fn each_rule_reads_its_own_figure() {
    let shadow = rule("trial", "usage.prompt_tokens") + "shadow = true\n";
    let gate = gate(&(rule("all", MODEL) + &rule("twin", MODEL) + &shadow));
    assert_eq!(charged(&gate, 200, EVENTS, &[events(&[WORDS, USAGE]).as_bytes()]), 77);
    assert_eq!([take_used(&gate, "twin"), take_used(&gate, "trial")], [77, 70]);
}

#[test]
fn a_huge_body_or_event_is_read_in_little_memory() {
    let gate = gate(&rule("all", MODEL));
    let end = r#","usage":{"total_tokens":77}}"#;
    for (open, filler, close) in [
        (r#"{"data":[{"embedding":["#, "-0.00123456,", "0]}]"),
        (r#"{"image":""#, r"iVBORw0KGgoAAAANSUhEUgAA\/", "\""),
        (r#"{"number":1"#, "0", ""),
    ] {
        let block = filler.repeat((1 << 16) / filler.len());
        for (kind, field) in [(JSON, ""), (EVENTS, "data: ")] {
            let mut pieces = vec![field, open];
            pieces.extend([&*block; 16].into_iter().chain([close, end]));
            let pieces = Vec::from_iter(pieces.into_iter().map(str::as_bytes));
            let memory =
                allocation_counter::measure(|| assert_eq!(charged(&gate, 200, kind, &pieces), 77));
            assert!(memory.bytes_max < 64 * 1024, "{open}: {memory:?}");
        }
    }
}

#[test]
fn both_middlewares_settle_before_the_response_ends() {
    on_both_with(
        |_| gate(&rule("all", MODEL)),
        |server| {
            let send = |request, headers: &[&str], body: &str| {
                let socket = std::net::TcpStream::connect(server.address).unwrap();
                let reply = exchange(socket, request, headers, body);
                (reply, take_used(&server.gate, "all"))
            };
            let length = format!("Content-Length: {}", USAGE.len());
            let headers = [&length, "Accept-Encoding: br", "Range: bytes=0-9"];
            let (reply, used) = send("POST /echo", &headers, USAGE);
            assert_eq!((&*reply.body, used), (USAGE, 77));
            assert_eq!(reply.header("x-asked"), Some("identity, no range"));

            let chunked = format!("190\r\n{}\r\n0\r\n\r\n", "x".repeat(400));
            assert_eq!(send("POST /echo", &["Transfer-Encoding: chunked"], &chunked).1, 200);
            assert_eq!(send("HEAD /echo", &[&length], USAGE).1, 16);
        },
    );
}

#[tokio::test]
async fn a_body_that_cannot_be_counted_must_declare_its_length() {
    let gate = gate(&rule("all", MODEL));
    let service = RateLimitLayer::from(gate.clone())
        .layer(service_fn(async |_| Ok::<_, Infallible>(http::Response::new(String::new()))));
    for (name, value, status, cost) in
        [("transfer-encoding", "chunked", 411, 0), ("content-length", "400", 200, 100)]
    {
        let request = http::Request::post("/").header(name, value).body(String::new()).unwrap();
        assert_eq!(service.clone().oneshot(request).await.unwrap().status(), status);
        assert_eq!(take_used(&gate, "all"), cost);
    }
}

#[tokio::test]
async fn an_upgraded_connection_keeps_its_verdict() {
    let gate = gate(&rule("all", MODEL));
    let upgrade = service_fn(async |request: http::Request<()>| {
        let guard = request.extensions().get::<UpgradeGuard>().unwrap().clone();
        http::Response::builder().status(101).extension(guard).body(String::new())
    });
    let request = http::Request::get("/").header("content-length", "400").body(()).unwrap();
    let response = RateLimitLayer::from(gate.clone()).layer(upgrade).oneshot(request).await;
    assert_eq!(take_used(&gate, "all"), 5);
    drop(response);
    assert_eq!(take_used(&gate, "all"), 95);
}
