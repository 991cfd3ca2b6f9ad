use std::fs;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use testkit::Certificates;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic_health::ServingStatus;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::support::{Launch, Upstream, assert_says, gateway, rule};

async fn tcp(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).await.unwrap()
}

async fn tls(
    port: u16,
    trusted: &Certificates,
    alpn: &str,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&trusted.ca_pem()).unwrap()).unwrap();
    let mut config = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(roots)
    .with_no_client_auth();
    config.alpn_protocols = vec![alpn.into()];
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    connector.connect("localhost".try_into().unwrap(), tcp(port).await).await
}

async fn over_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: http::request::Builder,
) -> Response<Value> {
    let handshake =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let response = sender.send_request(request.body("hello".to_owned()).unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    Response::from_parts(
        head,
        serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap(),
    )
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_upstream() {
    let (server, _upstream) = gateway(&(rule("1/day") + "hosts = ['app.test']"));
    let request =
        || Request::post("http://app.test/a?b").header("cookie", "a=1").header("cookie", "b=2");
    let echo = over_http2(tcp(server.gateway).await, request()).await.into_body();
    assert_eq!([&echo["target"], &echo["body"]], ["/a?b", "hello"]);
    let headers = &echo["headers"];
    assert_eq!(
        [&headers["host"], &headers["cookie"], &headers["via"]],
        ["app.test", "a=1; b=2", "2 dripgate"]
    );
    assert_eq!(over_http2(tcp(server.gateway).await, request()).await.status(), 429);
}

#[tokio::test]
async fn a_length_that_an_http2_client_made_up_never_reaches_the_upstream() {
    let (server, upstream) = gateway(&rule("9/day"));
    let (sender, connection) = hyper::client::conn::http2::handshake(
        TokioExecutor::new(),
        TokioIo::new(tcp(server.gateway).await),
    )
    .await
    .unwrap();
    tokio::spawn(connection);
    for (lengths, body) in [(&["5", "2"][..], "hello"), (&["0", "5"], ""), (&["5"], "")] {
        let request = Request::post("http://app.test/");
        let request =
            lengths.iter().fold(request, |it, &length| it.header("content-length", length));
        let sent = sender.clone().send_request(request.body(body.to_owned()).unwrap()).await;
        // To reset the stream is as good as to mend it.
        if let Ok(response) = sent {
            let echo = response.into_body().collect().await.unwrap().to_bytes();
            let echo: Value = serde_json::from_slice(&echo).unwrap();
            assert_eq!(echo["body"], body);
            assert!(!echo["headers"]["content-length"].to_string().contains('|'), "{echo}");
        }
    }
    assert_eq!(server.get("/next").send().json()["method"], "GET");
    assert_eq!(upstream.ask("/seen").as_array().unwrap().last().unwrap(), "/next");
}

#[tokio::test]
async fn an_http1_client_reaches_an_http2_upstream() {
    let (inner, _upstream) =
        gateway(&(rule("9/day") + "[client_ip]\ntrusted_proxies = ['127.0.0.1']"));
    let section = format!("[[upstream]]\nurl = 'http://127.0.0.1:{}'\nhttp2 = true", inner.gateway);
    let outer = Launch::rules(&(rule("9/day") + &section)).listening().start();
    let echo = outer.get("/a").method("PUT").header("Host", "app.test").body("hello").send().json();
    assert_eq!([&echo["body"], &echo["headers"]["host"]], ["hello", "app.test"]);
    assert_eq!(echo["headers"]["via"], "1.1 dripgate | 2 dripgate");
}

#[tokio::test]
async fn grpc_keeps_its_streams_and_trailers_and_is_refused_in_its_own_terms() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(
        Server::builder()
            .max_concurrent_streams(3)
            .add_service(health)
            .serve_with_incoming(TcpIncoming::from(listener)),
    );
    let server = Launch::rules(&rule("12/day")).listening().args(&["--upstream", &url]).start();
    let endpoint = Endpoint::try_from(format!("http://127.0.0.1:{}", server.gateway)).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let of = |service: &str| HealthCheckRequest { service: service.into() };

    // A unary reply's metadata takes in the trailers.
    assert_eq!(client.check(of("")).await.unwrap().metadata().get("grpc-status").unwrap(), "0");
    assert_eq!(client.check(of("other")).await.unwrap_err().code(), Code::NotFound);
    // More streams than the upstream allows on one connection.
    let mut watches = Vec::new();
    for _ in 0..10 {
        let watch = timeout(Duration::from_secs(60), client.watch(of(""))).await.unwrap();
        watches.push(watch.unwrap().into_inner());
    }
    let updates = &mut watches[0];
    assert_eq!(updates.message().await.unwrap().unwrap().status, 1);
    reporter.set_service_status("", ServingStatus::NotServing).await;
    assert_eq!(updates.message().await.unwrap().unwrap().status, 2);
    assert_eq!(client.check(of("")).await.unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn clients_get_tls_and_a_renewed_certificate_without_a_restart() {
    let (upstream, old, new) =
        (Upstream::start(), Certificates::generate(), Certificates::generate());
    let launch = Launch::rules(&rule("9/day")).in_front_of(&upstream);
    let launch = launch.env("DRIPGATE_TLS_CERT", old.certificate_file());
    let server = launch.env("DRIPGATE_TLS_KEY", old.key_file()).start();

    let stream = tls(server.gateway, &old, "h2").await.unwrap();
    let echo = over_http2(stream, Request::put("https://localhost/")).await.into_body();
    assert_eq!(echo["headers"]["x-forwarded-proto"], "https");

    fs::copy(new.certificate_file(), old.certificate_file()).unwrap();
    fs::copy(new.key_file(), old.key_file()).unwrap();
    server.wait_for_log("reloaded rules", 1);
    let mut stream = tls(server.gateway, &new, "http/1.1").await.unwrap();
    stream
        .write_all(server.get("/").header("Connection", "close").to_text().as_bytes())
        .await
        .unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    assert_says(&reply, "HTTP/1.1 200");
}

#[test]
fn an_upstream_over_tls_must_prove_its_name() {
    let (real, other) = (Certificates::generate(), Certificates::generate());
    let upstream = Upstream::with_tls(&real);
    let url = format!("https://localhost:{}", upstream.port);
    let section = format!("[[upstream]]\nprefix = '/own'\nurl = '{url}'\nca_file = 'ca.pem'");
    let launch = Launch::rules(&(rule("9/day") + &section)).file("ca.pem", real.ca_pem());
    let launch = launch.listening().args(&["--upstream", &url]);
    let server = launch.env("SSL_CERT_FILE", other.ca_file()).start();
    assert_eq!(server.get("/own").send().json()["target"], json!("/own"));
    server.get("/system").send().problem(502);
    server.wait_for_log("certificate", 1);
}
