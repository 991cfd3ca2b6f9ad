//! Limits that stand beside their routes, and quotas that the application looks up.

use std::net::SocketAddr;

use actix_web::{App, HttpRequest, test as actix, web};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::ConnectInfo;
use axum::response::Response;
use axum::routing::{any, get};
use dripgate::exceptions::{Caller, Effect, Exception};
use dripgate::http::{Identity, Quota, QuotaResult};
use dripgate::rules::{HeaderStyle, Rule, Rules};
use dripgate::store::RedisStore;
use dripgate::tower::{Limits, RateLimitLayer};
use dripgate::{Algorithm, DAY, HOUR, Limit, MINUTE, ManualClock, Policy, RateLimiter, SECOND};
use http::request::Parts;
use metrics_util::debugging::DebuggingRecorder;
use testkit::Redis;
use tower::ServiceExt;

use crate::log::Log;

pub(crate) const PROXY: &str = "10.0.0.1:4711";

pub(crate) fn limiter() -> RateLimiter {
    RateLimiter::in_memory().with_clock(ManualClock::new())
}

/// Behind [`PROXY`]. `X-Verified` stands for a checked credential.
pub(crate) fn limits(limiter: RateLimiter) -> Limits {
    Limits::new(limiter).behind(["10.0.0.0/8"]).unwrap().identify(|request| {
        Some(Identity::new().with("user", request.headers.get("x-verified")?.to_str().ok()?))
    })
}

pub(crate) async fn on_redis(redis: &Redis, clock: &ManualClock) -> RateLimiter {
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect();
    RateLimiter::new(store.await.unwrap()).with_clock(clock.clone())
}

/// A request by way of [`PROXY`]. Each header is a whole line.
pub(crate) async fn call(app: &Router, path: &str, headers: &[&str]) -> Response {
    let peer = ConnectInfo(PROXY.parse::<SocketAddr>().unwrap());
    let lines = headers.iter().map(|line| line.split_once(": ").unwrap());
    let request = http::Request::get(path).extension(peer);
    let request = lines.fold(request, |request, (name, value)| request.header(name, value));
    app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
}

pub(crate) fn actix_call(path: &str, headers: &[&str]) -> actix::TestRequest {
    let request = actix::TestRequest::with_uri(path).peer_addr(PROXY.parse().unwrap());
    let lines = headers.iter().map(|line| line.split_once(": ").unwrap());
    lines.fold(request, actix::TestRequest::append_header)
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

async fn passing(app: &Router, times: usize, path: &str, headers: &[&str]) -> usize {
    let mut passed = 0;
    for _ in 0..times {
        let status = call(app, path, headers).await.status().as_u16();
        assert!(matches!(status, 200 | 429), "{status}");
        passed += usize::from(status == 200);
    }
    passed
}

pub(crate) fn route(layer: RateLimitLayer) -> Router {
    Router::new().route("/", any(async || "ok").layer(layer))
}

const ANN: &str = "X-Forwarded-For: 192.0.2.1";
const BOB: &str = "X-Forwarded-For: 192.0.2.2";

#[tokio::test]
async fn each_route_of_a_nested_router_has_its_own_limit_behind_a_proxy() {
    let (limits, ok) = (limits(limiter()), || get(async || "ok"));
    let by_team = |request: &Parts| Some(("team", request.uri.query()?.to_owned()));
    let inner = Router::new()
        .route("/login", ok().layer(limits.limit("login", "2/min").per_address().unwrap()))
        .route("/signin", ok().layer(limits.limit("login", "2/min").per_address().unwrap()))
        .route("/search", ok().layer(limits.limit("search", ["9/s", "3/day"]).per_user().unwrap()))
        .route("/hooks", ok().layer(limits.limit("hooks", "4/min").per_key(by_team).unwrap()))
        .route("/free", ok());
    let app = Router::new().nest("/api/v1", inner);

    for (path, headers, expected) in [
        ("/api/v1/login", &[ANN][..], 2),
        ("/api/v1/login", &[BOB], 2),
        ("/api/v1/signin", &[ANN], 0),
        ("/api/v1/search", &[ANN, "X-Verified: cy"], 3),
        ("/api/v1/search", &[BOB, "X-Verified: cy"], 0),
        ("/api/v1/search", &[BOB], 3),
        ("/api/v1/search", &[ANN, "X-Verified: 192.0.2.2"], 3),
        ("/api/v1/hooks?red", &[ANN], 4),
        ("/api/v1/hooks?red", &[BOB], 0),
        ("/api/v1/hooks?blue", &[BOB], 4),
        ("/api/v1/hooks", &[ANN], 4),
        ("/api/v1/hooks", &[BOB], 4),
        ("/api/v1/free", &[ANN], 6),
    ] {
        assert_eq!(passing(&app, 6, path, headers).await, expected, "{path} {headers:?}");
    }
}

#[test]
fn actix_web_has_the_same_limits_in_a_scope() {
    actix_web::rt::System::new().block_on(async {
        let limits = dripgate::actix::Limits::new(limiter()).behind(["10.0.0.0/8"]).unwrap();
        let limits = limits.identify(|request| {
            Some(Identity::new().with("user", request.headers().get("x-verified")?.to_str().ok()?))
        });
        let hooks = limits.limit("hooks", "4/min");
        let hooks = hooks.per_key(|request| request.uri().query().map(str::to_owned));
        let plans = limits.limit("plans", "1/min");
        let plans =
            plans.per_quota(async |request: HttpRequest| look_up(request.uri().query()).await);
        let ok = || web::get().to(async || "ok");
        let scope = web::scope("/api")
            .route("/login", ok().wrap(limits.limit("login", "2/min").per_address().unwrap()))
            .route("/search", ok().wrap(limits.limit("search", "3/min").per_user().unwrap()))
            .route("/hooks", ok().wrap(hooks.unwrap()))
            .service(web::scope("/plans").wrap(plans.unwrap()).route("/{id}", ok()));
        let app = actix::init_service(App::new().service(scope)).await;

        for (path, headers, passes, refusal) in [
            ("/api/login", &[ANN][..], 2, 429),
            ("/api/login", &[BOB], 2, 429),
            ("/api/search", &[ANN, "X-Verified: cy"], 3, 429),
            ("/api/search", &[BOB, "X-Verified: cy"], 0, 429),
            ("/api/hooks?red", &[ANN], 4, 429),
            ("/api/hooks?red", &[BOB], 0, 429),
            ("/api/plans/7?acme=5/day", &[ANN], 5, 429),
            ("/api/plans/7?zero=0/day", &[ANN], 0, 429),
            ("/api/plans/7?acme=down", &[ANN], 0, 503),
            ("/api/plans/7", &[ANN], 1, 429),
        ] {
            for number in 0..6 {
                let response = actix::call_service(&app, actix_call(path, headers).to_request());
                let expected = if number < passes { 200 } else { refusal };
                assert_eq!(response.await.status().as_u16(), expected, "{path} {number}");
            }
        }
    });
}

#[test]
fn a_mistake_in_a_limit_is_an_error_at_once() {
    let (limits, minute) = (limits(limiter()), || "5/min".parse::<Limit>().unwrap());
    let _first = limits.limit("login", "5/min").per_address().unwrap();
    let rule = || Rule::builder("a").limit(minute());
    for (layer, message) in [
        (limits.limit("a", "5/mnute").per_user(), "rule \"a\": unknown period \"mnute\""),
        (limits.limit("a", "0/min").per_user(), "must be from 1"),
        (limits.limit("a", Vec::<Limit>::new()).per_user(), "the rule has no limits"),
        (limits.limit("/login", "5/min").per_user(), "cannot be the name of a rule"),
        (limits.limit("Login", "9/min").per_address(), "two different limits are named"),
        (limits.limit("login", "5/min").per_user(), "two different limits are named"),
        (limits.limit("a", "5/min").estimate(6).per_user(), "no request could ever pass"),
        (limits.rule(rule().matching(["/login"])).per_user(), "leave out `matching`"),
        (limits.rule(rule().cost_header("x-used")).estimate(1).per_user(), "from one place"),
    ] {
        let error = layer.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(limits.with_settings(Rules::builder().rule(rule())).is_err());
}

#[tokio::test]
async fn routes_share_the_settings_of_a_builder_or_of_a_layer() {
    let settings = || Rules::builder().client_ip_header("X-Real-IP").headers(HeaderStyle::Legacy);
    let site = Rule::builder("site").matching(["/**"]).limit("1/day".parse().unwrap());
    let site = settings().trusted_proxies(["10.0.0.0/8"]).rule(site).build().unwrap();
    for limits in [
        limits(limiter()).with_settings(settings()).unwrap(),
        Limits::from(RateLimitLayer::new(limiter(), site)),
    ] {
        let app = route(limits.limit("page", "3/min").per_address().unwrap());
        assert_eq!(passing(&app, 6, "/", &["X-Real-IP: 192.0.2.1"]).await, 3);
        let response = call(&app, "/", &["X-Real-IP: 192.0.2.2"]).await;
        assert_eq!(header(&response, "x-ratelimit-remaining"), "2");
    }
}

#[tokio::test]
async fn a_policy_or_a_whole_rule_keeps_its_settings_beside_a_route() {
    let (limits, two) = (limits(limiter()), || Limit::sliding_log("tries", 2, MINUTE));
    let banning = Policy::builder("unused", [two()]).ban(HOUR).build().unwrap();
    let app = route(limits.limit("login", banning).per_address().unwrap());
    assert_eq!(passing(&app, 3, "/", &[ANN]).await, 2);
    assert_eq!(header(&call(&app, "/", &[ANN]).await, "retry-after"), "3600");

    let failures = Rule::builder("failures").limit(two()).refund_on(["2xx"]);
    let app = route(limits.rule(failures).per_address().unwrap());
    assert_eq!(passing(&app, 6, "/", &[ANN]).await, 6);
}

#[tokio::test]
async fn a_key_from_a_function_is_taken_for_a_credential() {
    let (limiter, log) = (limiter(), Log::start());
    let hooks = limits(limiter.clone()).limit("hooks", "1/min");
    let app = route(hooks.per_key(|request| request.uri.query().map(str::to_owned)).unwrap());
    assert_eq!(passing(&app, 2, "/?sk-1234", &[ANN]).await, 1);
    assert_eq!([log.lines_with("key=#").len(), log.lines_with("sk-1234").len()], [1, 0]);
    for key in ["sk-5678".to_owned(), "long".repeat(50)] {
        limiter.exceptions().set(Exception::block(Caller::api_key(&key))).await.unwrap();
        assert_eq!(call(&app, &format!("/?{key}"), &[ANN]).await.status(), 403);
    }
}

/// Stands for a database: `?NAME=RATE` is that account's row.
async fn look_up(query: Option<&str>) -> QuotaResult {
    tokio::task::yield_now().await;
    let Some((name, row)) = query.and_then(|it| it.split_once('=')) else { return Ok(None) };
    Ok(Some(match row {
        "down" => return Err("the database is down".into()),
        "unlimited" => Quota::unlimited(name),
        "no-slots" => Quota::new(name, ["9/s".parse()?, Limit::in_flight("open", 0)]),
        "two" => Quota::new(name, ["2/s", "5/day"]),
        "window" => Quota::new(name, Limit::fixed_window("day", 5, DAY)),
        "one-slot" => Quota::new(name, Limit::in_flight("open", 1)),
        "paced" => Quota::new(name, Limit::leaky_bucket("pace", 1, SECOND).queue(0)),
        "policy" => Quota::new(name, Policy::new("pro", ["3/day".parse()?])?),
        rate => Quota::new(name, rate),
    }))
}

fn with_quotas(limiter: RateLimiter) -> Router {
    let plans = limits(limiter).limit("plans", "1/min");
    route(plans.per_quota(async |request: Parts| look_up(request.uri.query()).await).unwrap())
}

#[tokio::test]
async fn a_quota_is_looked_up_for_each_request_and_usage_outlives_a_change() {
    let app = with_quotas(limiter());
    for (path, expected) in [
        ("/?acme=2/day", 2),
        ("/?acme=5/day", 3),
        ("/?bolt=policy", 3),
        ("/?bolt=4/day", 1),
        ("/?zero=0/day", 0),
        ("/?zero=no-slots", 0),
        ("/?zero=2/day", 2),
        ("/?acme=unlimited", 6),
        ("/?slow=paced", 1),
        ("/", 1),
    ] {
        assert_eq!(passing(&app, 6, path, &[ANN]).await, expected, "{path}");
    }
    let response = call(&app, "/?new=7/day", &[ANN]).await;
    assert_eq!(header(&response, "ratelimit-policy"), "\"plans.day\";q=7;w=86400");
    assert_eq!(header(&call(&app, "/?zero=0/day", &[ANN]).await, "retry-after"), "");

    let unread = call(&app, "/?acme=one-slot", &[ANN]).await;
    assert_eq!(passing(&app, 1, "/?acme=one-slot", &[ANN]).await, 0);
    drop(unread);
    assert_eq!(passing(&app, 3, "/?acme=one-slot", &[ANN]).await, 3);
}

#[tokio::test]
async fn a_failed_look_up_or_a_bad_row_gets_503_and_tells_the_caller_nothing() {
    let app = with_quotas(limiter());
    for path in ["/?acme=down", "/?acme=5/mnute", "/?acme=5/999days"] {
        let response = call(&app, path, &[ANN]).await;
        assert_eq!((response.status().as_u16(), header(&response, "retry-after")), (503, "1"));
        let body = axum::body::to_bytes(response.into_body(), 999).await.unwrap();
        assert!(body.ends_with(br#""detail":"The rate limit cannot be checked at the moment."}"#));
    }
}

#[tokio::test]
async fn an_exception_outranks_any_quota() {
    let limiter = limiter();
    let app = with_quotas(limiter.clone());
    limiter.exceptions().set(Exception::block(Caller::name("acme"))).await.unwrap();
    limiter
        .exceptions()
        .set(Exception::new(Caller::name("bolt"), Effect::Unlimited).under("plans"))
        .await
        .unwrap();
    for row in ["5/day", "0/day", "unlimited"] {
        assert_eq!(call(&app, &format!("/?acme={row}"), &[ANN]).await.status(), 403);
        assert_eq!(passing(&app, 9, &format!("/?bolt={row}"), &[ANN]).await, 9);
    }
}

#[tokio::test]
async fn an_override_changes_only_the_limits_of_a_quota_that_it_names() {
    let limiter = limiter();
    let plans = limits(limiter.clone()).limit("plans", ["1/min", "1/day"]);
    let layer = plans.per_quota(async |it: Parts| look_up(it.uri.query()).await).unwrap();
    let (rules, app) = (layer.gate().rules(), route(layer));
    for (name, change, expected) in [
        ("acme", ("second", "100/s"), 4),
        ("bolt", ("day", "100/day"), 1),
        ("cord", ("minute", "1/min"), 1),
    ] {
        let path = format!("/?{name}=two");
        assert_eq!(passing(&app, 1, &path, &[ANN]).await, 1);
        let exception =
            Exception::limits(Caller::name(name), rules.get("plans").unwrap(), [change]);
        limiter.exceptions().set(exception.unwrap()).await.unwrap();
        assert_eq!(passing(&app, 9, &path, &[ANN]).await, expected, "{name}");
    }
    let policy = call(&app, "/?bolt=two", &[ANN]).await;
    assert!(header(&policy, "ratelimit-policy").contains("day\";q=100;"));

    for (text, is_valid) in [
        ("{ in_flight = 5 }", true),
        ("5000/month", true),
        ("{ rate = '1/s', queue = 5 }", true),
        ("5/mnute", false),
    ] {
        let checked =
            Exception::limits(Caller::name("a"), rules.get("plans").unwrap(), [("own", text)]);
        assert_eq!(checked.is_ok(), is_valid, "{text}: {checked:?}");
    }

    // The route's limit of that name has another algorithm, under which usage would start afresh.
    assert_eq!(passing(&app, 9, "/?dove=window", &[ANN]).await, 5);
    let more =
        Exception::limits(Caller::name("dove"), rules.get("plans").unwrap(), [("day", "7/day")]);
    limiter.exceptions().set(more.unwrap()).await.unwrap();
    assert_eq!(passing(&app, 9, "/?dove=window", &[ANN]).await, 2);
}

/// A lone limit by address has a path of its own, and an unused second rule turns that off.
#[tokio::test]
async fn a_lone_limit_by_address_answers_as_it_does_beside_another_rule() {
    let other = "[[rule]]\nname = 'other'\nmatch = '/other'\nlimits.day = '1/day'";
    for settings in ["", "ban = '1m'", "cost = 2", "shadow = true", "refund_on = '2xx'"] {
        let mut answers = Vec::new();
        for more in ["", other] {
            let rules = format!(
                "response.headers = 'both'\nclient_ip.trusted_proxies = ['10.0.0.0/8']\n[[rule]]\nname = 'site'\n\
                 match = '/**'\nlimits.minute = '5/min'\n{settings}\n{more}"
            );
            let (limiter, recorder) = (limiter(), DebuggingRecorder::new());
            let _recording = metrics::set_default_local_recorder(&recorder);
            let left = async |decision: Option<axum::Extension<dripgate::Decision>>| {
                [("left", format!("{:?}", decision.map(|it| it.remaining())))]
            };
            let layer = RateLimitLayer::new(limiter.clone(), rules.parse().unwrap());
            let (app, mut seen) = (Router::new().fallback(left).layer(layer), Vec::new());
            for (number, client) in [ANN, ANN, BOB].repeat(6).into_iter().enumerate() {
                if number == 7 {
                    let block = Exception::block("192.0.2.2".parse().unwrap());
                    limiter.exceptions().set(block).await.unwrap();
                }
                let kind =
                    if number < 15 { "accept: */*" } else { "content-type: application/grpc" };
                let (head, body) = call(&app, "/", &[client, kind]).await.into_parts();
                seen.push((head.status, head.headers, to_bytes(body, usize::MAX).await.unwrap()));
            }
            let mut counts = recorder.snapshotter().snapshot().into_vec();
            counts.retain(|(metric, ..)| metric.key().name() == "dripgate_requests_total");
            assert!(!counts.is_empty());
            answers.push((seen, counts));
        }
        assert_eq!(answers[0], answers[1], "{settings}");
    }
}

#[tokio::test]
async fn a_preflight_with_a_body_is_an_ordinary_request() {
    let app = route(limits(limiter()).limit("site", "1/min").per_address().unwrap());
    call(&app, "/", &[]).await;
    for (body, status) in [("work", 429), ("", 200)] {
        let request = http::Request::options("/")
            .extension(ConnectInfo(PROXY.parse::<SocketAddr>().unwrap()))
            .header("origin", "https://shop.test")
            .header("access-control-request-method", "POST");
        let response = app.clone().oneshot(request.body(Body::from(body)).unwrap()).await;
        assert_eq!(response.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_quota_holds_across_instances_under_every_algorithm_and_through_an_outage() {
    use Algorithm::{FixedWindow, LeakyBucket, SlidingCounter, SlidingLog, TokenBucket};
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let limiters = [on_redis(&redis, &clock).await, on_redis(&redis, &clock).await];
    let app = |limiter: &RateLimiter, limit: Limit| {
        let look_up = async move |_| Ok(Some(Quota::new("acme", limit)));
        route(limits(limiter.clone()).limit("plans", "1/min").per_quota(look_up).unwrap())
    };
    for algorithm in [TokenBucket, FixedWindow, SlidingLog, SlidingCounter, LeakyBucket] {
        let limit = Limit::new("day", algorithm, "5/day".parse().unwrap());
        let (limit, expected) =
            if algorithm == LeakyBucket { (limit.queue(0), 1) } else { (limit, 5) };
        let [one, two] = limiters.each_ref().map(|limiter| app(limiter, limit.clone()));
        let passed = passing(&one, 3, "/", &[]).await + passing(&two, 6, "/", &[]).await;
        assert_eq!(passed, expected, "{algorithm}");
    }
    let app = app(&limiters[0], Limit::fixed_window("other", 4, DAY));
    assert_eq!(passing(&app, 1, "/", &[]).await, 1);
    drop(redis);
    assert_eq!(passing(&app, 6, "/", &[]).await, 3);
}
