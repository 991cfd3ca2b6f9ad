//! A real tonic client against a real tonic server.

use dripgate::MINUTE;
use dripgate::tower::RateLimitLayer;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_types::StatusExt;

use crate::gate::{check, gate, request, rule};

async fn client(settings: &str) -> HealthClient<Channel> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let (_, health) = tonic_health::server::health_reporter();
    let rules = rule(&format!("match = '/grpc.health.v1.Health/*'\n{settings}"));
    let mut server = Server::builder().layer(RateLimitLayer::from(gate(&rules)));
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));
    HealthClient::new(Channel::from_shared(url).unwrap().connect().await.unwrap())
}

fn about(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.into() }
}

#[tokio::test]
async fn a_refused_call_gets_resource_exhausted_with_retry_information() {
    let mut client = client("").await;
    let allowed = client.check(about("")).await.unwrap();
    assert_eq!(allowed.metadata().get("ratelimit").unwrap(), "\"test.minute\";r=0;t=60;a=0;w=60");

    let refused = client.check(about("")).await.unwrap_err();
    assert_eq!(refused.code(), Code::ResourceExhausted);
    assert_eq!(refused.message(), "The rate limit is used up for now.");
    assert_eq!(refused.get_details_retry_info().unwrap().retry_delay, Some(MINUTE));
    assert_eq!(refused.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");
}

#[tokio::test]
async fn a_failed_call_is_not_refunded_as_a_success() {
    let mut client = client("refund_on = '2xx'").await;
    for _ in 0..3 {
        client.check(about("")).await.unwrap();
    }
    for code in [Code::NotFound, Code::ResourceExhausted] {
        assert_eq!(client.check(about("missing")).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_status_in_the_trailers_decides_a_refund() {
    for (status, is_refunded) in [(Some("0"), true), (Some("16"), false), (None, false)] {
        let gate = gate(&rule("match = '/**'\nrefund_on = '2xx'"));
        let mut verdict = check(&gate, request("POST", "/"));
        verdict.finish(200, &[("content-type", "application/grpc")]).await;
        status.into_iter().for_each(|status| verdict.read_trailers(&[("grpc-status", status)]));
        verdict.end().await;
        let next = check(&gate, request("POST", "/"));
        assert_eq!(next.rejection().is_none(), is_refunded, "{status:?}");
    }
}
