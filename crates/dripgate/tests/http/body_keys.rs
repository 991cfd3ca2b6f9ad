//! Keys from a request's body.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use dripgate::http::{Content, Finding, Reason};
use dripgate::tower::RateLimitLayer;
use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};

use crate::client::{Reply, exchange};
use crate::gate::{check, gate, request, rule};
use crate::servers::{Server, on_both};

const JSON: &str = "Content-Type: application/json";
const FORM: &str = "Content-Type: application/x-www-form-urlencoded";
const MIB: usize = 1 << 20;

fn keyed_by(name: &str, settings: &str) -> String {
    let guard = "[[rule]]\nname = 'address'\nlimits.minute = '5/min'\n";
    rule(&format!("match = '/login'\nkey = 'body.{name}'\nguard = 'address'\n{settings}")) + guard
}

/// The value whose bucket is charged, `al` or `7` or else `anonymous`, or why there is none.
fn read(name: &str, query: &str, headers: &[&str], body: &[u8]) -> Result<&'static str, Reason> {
    let (gate, target) = (gate(&keyed_by(name, "")), format!("/login?{query}"));
    let headers = Vec::from_iter(headers.iter().filter_map(|line| line.split_once(": ")));
    let request = request("POST", &target).with_headers(&headers);
    let found = gate.explain(&request.with_content(Content::Whole(body))).remove(0);
    match found.finding {
        Finding::Applies { key, .. } if key.to_string().ends_with("anonymous") => Ok("anonymous"),
        Finding::Applies { key, .. } => {
            Ok(["al", "7"].into_iter().find(|it| found.rule.key(&[it]) == key).unwrap_or("another"))
        }
        Finding::Rejects(rejection) => Err(rejection.reason()),
        Finding::Skipped(why) => panic!("{why}"),
    }
}

#[track_caller]
fn expect(name: &str, kind: &str, expected: Result<&str, Reason>, bodies: &[&str]) {
    for body in bodies {
        assert_eq!(read(name, "", &[kind], body.as_bytes()), expected, "{kind}: {body:.80}");
    }
}

#[test]
fn json_is_read_as_any_backend_would_or_refused() {
    let json = |expected, bodies| expect("user_name", JSON, expected, bodies);
    json(
        Ok("al"),
        &[
            r#"{"password": "\ud800 && user_name = bo;user_name=cy", "user_name": "al", "more": [{"user_name": 1}]}"#,
            r#"{"USER_NAME": " AL\t", "userName": "al", "user_name": null}"#,
            r#"{"\u0075\u017fer_name": "\ufeff\u0061l\u0000"}"#,
            r#"{"user_name\u0000x": "al", "_user_name": "bo", "user_names": "bo", "user": []}"#,
            r#"{"__proto__": {"user_name": "al"}}"#,
            r#"{"next": "/a?b=1&user_name=bo", "user_name": "al", "c": "/?d&user_name=al&e"}"#,
            "\u{feff}\r\n{\"user_name\": \"al\"}\n",
        ],
    );
    json(Ok("7"), &[r#"{"user_name": 7}"#, r#"{"user_name": "7"}"#]);
    json(Ok("anonymous"), &["", "{}", r#"{"user_name": null}"#, r#"{"user_name": " "}"#]);
    json(
        Err(Reason::AmbiguousKey),
        &[
            r#"{"user_name": "al", "user_name": "bo"}"#,
            r#"{"user_name": "bo", "User-Name": "al"}"#,
            r#"{"user_name": "al\u0000bo"}"#,
            r#"{"user_name": "bo", "a": "&user_name=al&"}"#,
            r#"{"user_name": "bo", "a": "&user_name=al;"}"#,
            r#"{"user_name": "bo", "a": "&user_name=al%00"}"#,
        ],
    );
    json(
        Err(Reason::KeyNotText),
        &[
            r#"{"user_name": ["al"]}"#,
            r#"{"user_name": {"$ne": null}}"#,
            r#"{"user_name": true}"#,
            r#"{"user_name": 7.0}"#,
            r#"{"user_name": 70e-1}"#,
        ],
    );
    json(
        Err(Reason::BodyMalformed),
        &[
            r#"["al", "password"]"#,
            r#"{"user_name": "bo"} {"user_name": "al"}"#,
            r#"{"user_name": "al",}"#,
            r#"/**/{"user_name": "al"}"#,
            "{'user_name': 'al'}",
            "{\0\"\0a\0\"\0:\x001\0}\0",
            "user_name=al",
        ],
    );
}

#[test]
fn a_form_is_read_as_any_backend_would_or_refused() {
    let form = |expected, bodies| expect("user_name", FORM, expected, bodies);
    form(
        Ok("al"),
        &[
            "password=a%26user_name%3Dbo&user_name=al&_user_name=bo&user_names[]=bo",
            "%55ser.name=+%41l%0A&user_name=",
            "a=1&+user+name%00x=al",
            "a=1&[user_name]=al",
            "a=1;user_name=al",
            r#"{"user_name": "al"}"#,
        ],
    );
    form(
        Err(Reason::AmbiguousKey),
        &[
            "user_name=bo&user_name=al",
            "user_name=al;x",
            "user_name=bo&!user_name=al",
            r#"{"user_name": "al", "a": "&user_name=bo&"}"#,
        ],
    );
    form(Err(Reason::KeyNotText), &["user_name[]=al", "user_name%5B0%5D=al", "user_name[$ne]=x"]);
    form(
        Err(Reason::BodyMalformed),
        &[
            "%u0075ser_name=al",
            "user_name=%E9",
            r#"/*&user_name=bo&*/{"user_name": "al"}"#,
            "u\0s\0e\0r\0",
            "<user_name>al</user_name>",
        ],
    );
}

#[test]
fn a_nested_field_has_one_bucket_in_json_and_in_a_form() {
    let bodies = [r#"{"user": {"email": "al"}, "email": "bo"}"#, r#"{"user.email": "al"}"#];
    expect("user.email", JSON, Ok("al"), &bodies);
    expect("user[email]", FORM, Ok("al"), &["user%5Bemail%5D=al&email=bo", "User.Email=al"]);
    expect("user.email", JSON, Err(Reason::KeyNotText), &[r#"{"user": ["al"]}"#]);
    expect("_id", FORM, Ok("al"), &["_id=al&id=bo", "a&.id=al"]);
}

#[test]
fn text_around_brackets_hides_no_field() {
    let padded = [
        "user[email]x=al&user.email=bo",
        "user[email]+=x]=al",
        "a&[user][x[email]=al",
        "a&[user]x[email]=al",
        "a&[user]x=[email]=al",
        "a&[user%5D=x[email]=al",
    ];
    expect("user.email", FORM, Err(Reason::KeyNotText), &padded);
    expect("email", FORM, Err(Reason::KeyNotText), &["a&[email]x=al"]);
    let honest = "items[0].email=bo&user[note]=a[email]%3Db&user[email_2]x=bo&user[email]=al";
    expect("user.email", FORM, Ok("al"), &[honest]);
}

#[test]
fn the_query_counts_too() {
    for (query, body, expected) in [
        ("email=al", "", Ok("al")),
        ("a=1;email=al", "{}", Ok("al")),
        ("email=AL", r#"{"email": "al"}"#, Ok("al")),
        ("email=al", r#"{"email": "bo"}"#, Err(Reason::AmbiguousKey)),
        ("email[]=al", r#"{"email": "bo"}"#, Err(Reason::KeyNotText)),
    ] {
        assert_eq!(read("email", query, &[JSON], body.as_bytes()), expected, "{query}");
    }
}

#[test]
fn a_body_that_a_backend_could_take_for_another_kind_is_refused() {
    let with = |headers: &[&str]| read("email", "", headers, br#"{"email": "al"}"#);
    for headers in [
        &[][..],
        &["Content-Type: text/plain;charset=UTF-8"],
        &["Content-Type: Application/JSON; charset=\"utf-8\"; v=2", "Content-Encoding: identity"],
        &["Content-Type: application/merge-patch+json"],
        &["Content-Type: application/vnd.api+json; ext=\"https://jsonapi.org/ext/atomic\""],
    ] {
        assert_eq!(with(headers), Ok("al"), "{headers:?}");
    }
    for headers in [
        &[JSON, FORM][..],
        &[JSON, "Content_Type: application/x-www-form-urlencoded"],
        &["Content_Type: application/json"],
        &[JSON, "Connection: close, Content-Type"],
        &[JSON, "Content-Encoding: identity, gzip"],
        &[JSON, "Content_Encoding: br"],
        &["Content-Type: application/json, application/x-www-form-urlencoded"],
        &["Content-Type: application/json; a=application/x-www-form-urlencoded"],
        &["Content-Type: application/ld+json; profile=multipart/mixed"],
        &["Content-Type: application/json; charset=utf-7"],
        &["Content-Type: application/json; charset=utf-8; charset = ibm037"],
        &["Content-Type: multipart/form-data; boundary=a"],
        &["Content-Type: application/xml"],
    ] {
        assert_eq!(with(headers), Err(Reason::BodyUnsupported), "{headers:?}");
        assert_eq!(read("email", "", headers, b""), Ok("anonymous"));
    }
}

#[test]
fn huge_input_is_read_or_refused_without_a_crash() {
    let padded = |bytes: usize| format!("email=al&a={}", "a".repeat(bytes - 11));
    expect("email", FORM, Ok("al"), &[&padded(4 * MIB)]);
    expect("email", FORM, Err(Reason::BodyTooLarge), &[&padded(4 * MIB + 1), &"a&".repeat(10_000)]);
    let deep = format!(r#"{{"a": {}{}, "email": "al"}}"#, "[".repeat(99_999), "]".repeat(99_999));
    expect("email", JSON, Ok("al"), &[&deep]);
    expect("email", JSON, Err(Reason::BodyMalformed), &[&r#"{"__proto__":"#.repeat(99_999)]);
    let many = String::from_iter((0..999).map(|it| format!(r#""email": {it},"#)));
    expect("email", JSON, Err(Reason::AmbiguousKey), &[&format!(r#"{{{many} "a": 1}}"#)]);
}

fn post(server: &Server, headers: &[&str], body: &str) -> Reply {
    let length = format!("Content-Length: {}", body.len());
    let is_framed = headers.iter().any(|it| it.contains("Length") || it.contains("chunked"));
    let mut headers = [headers, &["X-Echo: 1"]].concat();
    headers.extend((!is_framed).then_some(&*length));
    exchange(TcpStream::connect(server.address).unwrap(), "POST /login", &headers, body)
}

#[test]
fn each_account_has_its_attempts_and_the_handler_gets_the_body() {
    on_both(&keyed_by("email", ""), |server| {
        let body = format!(r#"{{"pad": "{}", "email": "al"}}"#, "é".repeat(100_000));
        assert!(post(server, &[JSON], &body).body == body);
        let chunked = [FORM, "Transfer-Encoding: chunked"];
        assert_eq!(post(server, &chunked, "3\r\nema\r\n5\r\nil=AL\r\n0\r\n\r\n").status, 429);
        assert_eq!(post(server, &chunked, "3\r\nema\r\n5\r\nil=bo\r\n0\r\n\r\n").body, "email=bo");
        assert_eq!(server.repeat(2, "GET /login", &[]), [200, 429]);
        // Neither waits for the body.
        assert_eq!(post(server, &[JSON, "Content-Length: 4194305"], "").status, 413);
        assert_eq!(post(server, &["Content-Type: a/b", "Content-Length: 9"], "").status, 415);
        let fresh = ["email=c", "email=d", "email=e"].map(|it| post(server, &[FORM], it).status);
        assert_eq!((fresh, server.handled()), ([200, 200, 429], 5));
    });
}

#[test]
fn a_websockets_handshake_is_a_request_with_no_body() {
    on_both(&keyed_by("email", ""), |server| {
        let status = |rest: &str| {
            let mut socket = TcpStream::connect(server.address).unwrap();
            let head =
                "GET /login HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket";
            write!(socket, "{head}\r\n{rest}").unwrap();
            let mut start = [0; 12];
            socket.read_exact(&mut start).unwrap();
            String::from_utf8_lossy(&start[9..]).into_owned()
        };
        let with_body = "Content-Length: 8\r\n\r\nemail=al";
        assert_eq!(["\r\n", "\r\n", with_body].map(status), ["200", "429", "200"]);
    });
}

#[test]
fn a_shadow_rule_gets_no_request_refused_or_changed() {
    on_both(&keyed_by("email", "shadow = true"), |server| {
        let large = "a".repeat(MIB);
        let chunks = format!("{MIB:x}\r\n{large}\r\n1\r\nb\r\n0\r\n\r\n");
        assert!(post(server, &[FORM, "Transfer-Encoding: chunked"], &chunks).body == large + "b");
        for (kind, body) in [(JSON, "{"), ("Content-Type: a/b", "c"), (FORM, "email=a&email=b")] {
            assert_eq!(post(server, &[kind], body).body, body);
        }
    });
}

#[test]
fn only_a_request_that_such_a_rule_matches_is_read() {
    let gate = gate(&keyed_by("email", ""));
    let preflight = [("origin", "null"), ("access-control-request-method", "POST")];
    assert!(gate.content_limits(&request("POST", "/upload")).is_none());
    assert!(gate.content_limits(&request("OPTIONS", "/login").with_headers(&preflight)).is_none());
    assert_eq!(gate.content_limits(&request("POST", "//LOGIN")).unwrap().max_bytes(), 4 * MIB);
    let forgotten = check(&gate, request("POST", "/login"));
    assert_eq!(forgotten.rejection().unwrap().reason(), Reason::BodyUnread);
}

#[tokio::test]
async fn a_body_that_stalls_or_breaks_is_refused_and_loses_nothing() {
    let gate = gate(&keyed_by("email", ""));
    let limits = gate.content_limits(&request("POST", "/login")).unwrap();
    let status = |content: Content<'_>| {
        let verdict = check(&gate, request("POST", "/login").with_content(content));
        verdict.rejection().map(|it| it.status().as_u16())
    };
    let data = |text: &'static str| Ok::<_, &str>(Frame::data(Bytes::from(text)));
    let trailers = http::HeaderMap::from_iter([(http::header::ETAG, 1.into())]);

    let (release, released) = tokio::sync::oneshot::channel::<()>();
    let late = released.map(|_| data("l")).into_stream();
    let slow = StreamBody::new(stream::iter([data("email=a")]).chain(late));
    let slow = limits.with_max_wait(Duration::from_millis(1)).read(slow).await;
    assert_eq!(status(slow.content()), Some(408));
    drop(release);
    assert_eq!(slow.collect().await.unwrap().to_bytes(), "email=al");

    let broken = limits.read(StreamBody::new(stream::iter([data("email=a"), Err("reset")]))).await;
    assert_eq!(status(broken.content()), Some(400));
    assert_eq!(broken.collect().await.unwrap_err(), "reset");

    let frames = [data("email=al"), Ok(Frame::trailers(trailers.clone()))];
    let whole = limits.read(StreamBody::new(stream::iter(frames))).await;
    assert_eq!(status(whole.content()), None);
    assert_eq!(whole.collect().await.unwrap().trailers(), Some(&trailers));
}

#[tokio::test]
async fn tower_fails_closed_on_a_body_that_it_cannot_put_back() {
    let service = RateLimitLayer::from(gate(&keyed_by("email", ""))).layer(service_fn(
        async |_: http::Request<String>| Ok::<_, Infallible>(http::Response::new(String::new())),
    ));
    let peer: SocketAddr = "192.0.2.1:1".parse().unwrap();
    let request = http::Request::post("/login").extension(peer).body("email=al".to_owned());
    let response = service.oneshot(request.unwrap()).await.unwrap();
    assert_eq!(response.status(), 500);
    let body = response.into_body().collect().await.unwrap().to_bytes();
    assert!(String::from_utf8_lossy(&body).contains("axum::body::Body"));
}
