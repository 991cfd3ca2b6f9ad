//! Handlers that ask a limiter by themselves.

use actix_web::{App, test as actix, web};
use axum::Router;
use axum::body::to_bytes;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use dripgate::actix::WithLimits;
use dripgate::http::ClientAddress;
use dripgate::tower::Limits;
use dripgate::{Calendar, Decision, Error, HOUR, Limit, MINUTE, Policy, RateLimiter, SECOND};

use crate::route_limits::{actix_call, call, limiter, limits, route};

const ANN: &[&str] = &["X-Forwarded-For: 192.0.2.9, 2001:db8::1"];

async fn ask(
    limiter: &RateLimiter,
    policy: &Policy,
    client: ClientAddress,
) -> Result<Decision, Error> {
    limiter.bucket(policy, client).try_acquire(1).await?.decision().require()
}

fn asking(policy: Policy) -> Router {
    let handler = async move |State(limits): State<Limits>, client: ClientAddress| {
        Ok::<_, Error>((ask(limits.limiter(), &policy, client).await?, "ok"))
    };
    Router::new().route("/", get(handler)).with_state(limits(limiter()))
}

async fn whole(response: axum::response::Response) -> (u16, http::HeaderMap, bytes::Bytes) {
    let (head, body) = response.into_parts();
    (head.status.as_u16(), head.headers, to_bytes(body, 999).await.unwrap())
}

#[tokio::test]
async fn a_handler_answers_just_as_the_layer_does() {
    for limit in [
        Limit::token_bucket("bu\"rst").capacity(2).refill_greedy(1, SECOND / 4),
        Limit::fixed_window("hour", 2, HOUR),
        Limit::calendar_window("month", 2, Calendar::Month, "Europe/Paris"),
        Limit::calendar_window("week", 2, Calendar::Week, "UTC"),
        Limit::sliding_log("log", 2, MINUTE),
        Limit::sliding_counter("counter", 2, MINUTE),
    ] {
        let policy = Policy::builder("site", [limit]).ban(HOUR).build().unwrap();
        let layer = limits(limiter()).limit("site", policy.clone()).per_address().unwrap();
        let (by_hand, layered) = (asking(policy), route(layer));
        for status in [200, 200, 429, 429] {
            let answer = whole(call(&by_hand, "/", ANN).await).await;
            assert_eq!(answer, whole(call(&layered, "/", ANN).await).await);
            assert_eq!((answer.0, answer.1.contains_key("ratelimit-policy")), (status, true));
        }
        assert_eq!(call(&by_hand, "/", &["X-Forwarded-For: 2001:db8::2"]).await.status(), 429);
        assert_eq!(call(&by_hand, "/", &["X-Forwarded-For: 192.0.2.9"]).await.status(), 200);
    }
}

#[tokio::test]
async fn a_response_that_caches_may_keep_has_no_figures() {
    let policy = Policy::new("site", ["2/min".parse().unwrap()]).unwrap();
    let decision = limiter().bucket(&policy, ()).try_consume(1).await.unwrap();
    let response = ([("cache-control", "max-age=60")], decision, "ok").into_response();
    assert!(!response.headers().contains_key("ratelimit"));
}

#[tokio::test]
async fn any_other_error_keeps_its_message_from_the_caller() {
    let invalid = "secret".parse::<Limit>().unwrap_err();
    for (error, expected) in [(Error::unavailable("secret"), 503), (invalid, 500)] {
        let (status, _, body) = whole(error.into_response()).await;
        assert_eq!((status, String::from_utf8_lossy(&body).contains("secret")), (expected, false));
    }
}

#[test]
fn an_actix_web_handler_has_the_same() {
    actix_web::rt::System::new().block_on(async {
        let limits = dripgate::actix::Limits::new(limiter()).behind(["10.0.0.0/8"]).unwrap();
        let handler = async |limits: web::Data<dripgate::actix::Limits>, client: ClientAddress| {
            let policy = Policy::new("site", ["1/min".parse()?])?;
            Ok::<_, Error>(WithLimits(ask(limits.limiter(), &policy, client).await?, "ok"))
        };
        let app = App::new()
            .service(web::resource("/").app_data(web::Data::new(limits)).to(handler))
            .route("/bare", web::get().to(async |_: ClientAddress| "ok"));
        let app = actix::init_service(app).await;
        let spent = Some("\"site.minute\";r=0;t=60;a=0;w=60");
        for (path, headers, expected) in [
            ("/", ANN, (200, spent, None)),
            ("/", ANN, (429, spent, Some("60"))),
            ("/", &["X-Forwarded-For: 192.0.2.9"], (200, spent, None)),
            ("/bare", ANN, (500, None, None)),
        ] {
            let response = actix::call_service(&app, actix_call(path, headers).to_request()).await;
            let header = |name| response.headers().get(name).map(|it| it.to_str().unwrap());
            let status = response.status().as_u16();
            assert_eq!((status, header("ratelimit"), header("retry-after")), expected);
        }
    });
}
