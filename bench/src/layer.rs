//! The `layer` suite: the time that Dripgate adds to an axum request, against tower_governor's.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::Uri;
use axum::routing::get;
use dripgate::exceptions::{Caller, Exception};
use dripgate::http::Identity;
use dripgate::rules::{Rule, Rules};
use dripgate::tower::RateLimitLayer;
use dripgate::{DAY, RateLimiter};
use futures_util::FutureExt;
use tower::Service;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::memory::{Pace, addresses, in_order};
use crate::options::Options;
use crate::report::Target::AtMost;
use crate::report::{Scorecard, Table, counted};
use crate::traffic::{self, Shape};

const ROUTES: usize = 100;

/// A path and who asks for it.
type Call = (Uri, IpAddr);

pub(crate) fn run(options: &Options, scorecard: &mut Scorecard) {
    compare_with_governor(options, scorecard);
    compare_rule_counts(options, scorecard);
    compare_exception_counts(options, scorecard);
}

fn compare_with_governor(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Layer",
        "Nanoseconds added to an axum request, with headers. An empty layer shows axum's own share.",
        &["Empty layer", "Dripgate", "tower_governor", "Ratio (target)"],
    );
    for (clients, shape) in [
        (1, Shape::Plain),
        (1_000, Shape::Plain),
        (100_000, Shape::Zipf),
        (1_000, Shape::MostlyRefused),
    ] {
        let name = format!("{}{}", counted(clients, "client"), shape.suffix());
        if !options.selects(&name) {
            continue;
        }
        let policy = traffic::policy(&shape.allowances(1));
        let dripgate = RateLimitLayer::per_address(RateLimiter::in_memory(), policy);
        let limited = [app().layer(dripgate), with_governor(shape)];
        let [empty, ours, theirs] = added_nanos(limited, options.size(clients), shape, options);
        let ratio = scorecard.hold(&name, "time added by the layer", ours / theirs, AtMost(0.8));
        let [empty, ours, theirs] = [empty, ours, theirs].map(|nanos| format!("{nanos:.0}"));
        table.row(&name, &[empty, ours, theirs, ratio]);
    }
}

fn compare_rule_counts(options: &Options, scorecard: &mut Scorecard) {
    let name = "100 rules";
    if !options.selects(name) {
        return;
    }
    let one = with_rules(["GET /api/*/{id}".to_owned()].into_iter());
    let hundred = with_rules((0..ROUTES).map(|route| format!("GET {}", path(route, "{id}"))));
    let [_, one, hundred] = added_nanos([one, hundred], 100, Shape::Plain, options);
    let ratio = scorecard.hold(name, "time against 1 rule", hundred / one, AtMost(2.0));
    Table::new(
        "Layer with many rules",
        "Nanoseconds added to an axum request, when 100 clients call 100 routes.",
        &["1 rule for all routes", "1 rule for each", "Ratio (target)"],
    )
    .row(name, &[format!("{one:.0}"), format!("{hundred:.0}"), ratio]);
}

fn compare_exception_counts(options: &Options, scorecard: &mut Scorecard) {
    let mut table = Table::new(
        "Layer with exceptions",
        "Nanoseconds for a whole axum request in memory, when 1,000 clients call and none is blocked.",
        &["No exceptions", "100,000 exceptions", "Ratio (target)"],
    );
    for (name, has_users) in [("exceptions, by address", false), ("exceptions, by user", true)] {
        if !options.selects(name) {
            continue;
        }
        let apps = [0, options.size(100_000)].map(|count| with_exceptions(count, has_users));
        let [bare, _, none, many] = nanos(apps, 1_000, Shape::Plain, options);
        let ratio = scorecard.hold(name, "time against none", many / none, AtMost(1.1));
        let [none, many] = [none, many].map(|it| format!("{it:.0} ({:.0} added)", it - bare));
        table.row(name, &[none, many, ratio]);
    }
}

/// A third are addresses, a third ranges of nine sizes, and the rest users with a block or a tier.
fn with_exceptions(count: usize, has_users: bool) -> Router {
    let (limiter, mut random) = (RateLimiter::in_memory(), fastrand::Rng::with_seed(5));
    let clients = addresses(1_000);
    let is_apart = |range: &Caller| clients.iter().all(|client| !range.covers(&(*client).into()));
    let mut all = Vec::new();
    while all.len() < count {
        let (address, user) = (Ipv4Addr::from(random.u32(..)), format!("other-{}", all.len()));
        let exception = match all.len() % 6 {
            0 | 1 => Exception::block(address.into()).lasting(DAY),
            2 | 3 => Exception::block(
                format!("{address}/{}", random.u8(20..29)).parse().expect("it is a range"),
            ),
            4 => Exception::block(Caller::name(&user)),
            _ => Exception::tier(Caller::name(&user), "premium"),
        };
        all.extend(is_apart(exception.caller()).then_some(exception));
    }
    limiter.exceptions().import(all).now_or_never().expect("it is in memory").expect("they fit");

    let limit = traffic::policy(&Shape::Plain.allowances(1)).limits()[0].clone();
    let key = if has_users { "identity.user" } else { "ip" };
    let rule = Rule::builder("api").matching(["/**"]).key([key]).limit(limit);
    let layer = RateLimitLayer::new(limiter, Rules::builder().rule(rule).build().expect("valid"));
    if !has_users {
        return app().layer(layer);
    }
    let user = |client: &IpAddr| (*client, Identity::new().with("user", format!("at-{client}")));
    let users = HashMap::<_, _>::from_iter(clients.iter().map(user));
    app().layer(layer.identify(move |request| {
        users.get(&request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()).cloned()
    }))
}

fn path(route: usize, id: &str) -> String {
    format!("/api/resource-{route}/{id}")
}

fn app() -> Router {
    (0..ROUTES)
        .fold(Router::new(), |app, route| app.route(&path(route, "{id}"), get(async || "ok")))
}

fn with_governor(shape: Shape) -> Router {
    let traffic::Allowance { capacity, refill, period } = shape.allowances(1)[0];
    let mut config = GovernorConfigBuilder::default();
    config.period(period / refill as u32).burst_size(capacity as u32);
    let config = config.use_headers().finish().expect("the quota is not 0");
    app().layer(GovernorLayer::new(Arc::new(config)))
}

fn with_rules(patterns: impl Iterator<Item = String>) -> Router {
    let limit = traffic::policy(&Shape::Plain.allowances(1)).limits()[0].clone();
    let rules = patterns.enumerate().fold(Rules::builder(), |rules, (number, pattern)| {
        rules.rule(Rule::builder(format!("rule-{number}")).matching([pattern]).limit(limit.clone()))
    });
    app().layer(RateLimitLayer::new(
        RateLimiter::in_memory(),
        rules.build().expect("they are valid"),
    ))
}

/// What an empty layer and each of the `limited` apps add to the time of a bare app.
fn added_nanos(limited: [Router; 2], clients: usize, shape: Shape, options: &Options) -> [f64; 3] {
    let [bare, rest @ ..] = nanos(limited, clients, shape, options);
    rest.map(|nanos| nanos - bare)
}

/// The time of a request to a bare app, to one with an empty layer, and to each of `limited`.
fn nanos(limited: [Router; 2], clients: usize, shape: Shape, options: &Options) -> [f64; 4] {
    let [first, second] = limited;
    let empty = app().layer(tower::layer::util::Identity::new());
    // `axum::serve` does this once too. It turns handlers into services ahead of the requests.
    let apps = [app(), empty, first, second].map(|app| app.with_state(()));

    let clients = addresses(clients);
    let uris: Vec<Uri> =
        (0..ROUTES).map(|route| path(route, "42").parse().expect("valid")).collect();
    let mut random = fastrand::Rng::with_seed(3);
    let mut call = |client: &IpAddr| (uris[random.usize(..ROUTES)].clone(), *client);
    for call in clients.iter().map(&mut call) {
        for app in apps.iter().cycle().take(apps.len() * shape.warm_up_calls()) {
            is_served(app, &call);
        }
    }
    let calls: Vec<Call> = in_order(&clients, shape).iter().map(call).collect();

    let rounds = options.alternate::<_, 4>(|contender| {
        let pace =
            Pace::of(&|call| is_served(&apps[contender], call), &calls, 1, options.duration());
        if contender >= 2 {
            shape.verify(pace.calls, pace.admitted);
        }
        1e9 / pace.per_second
    });
    rounds.map(|rounds| rounds.median(|&nanos| nanos))
}

/// Hands a request to the app as `axum::serve` does, but with no socket to drown the difference.
fn is_served(app: &Router, (uri, client): &Call) -> bool {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = uri.clone();
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(*client, 4711)));
    match pin!(app.clone().call(request)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(response)) => response.status().is_success(),
        Poll::Pending => panic!("nothing here waits"),
    }
}
