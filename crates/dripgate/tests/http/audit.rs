//! A layer that enforces nothing says so.

use axum::routing::get;
use axum::{Extension, Router};
use dripgate::http::Identity;
use dripgate::tower::{Limits, RateLimitLayer};

use crate::gate::{gate, rule};
use crate::log::Log;
use crate::route_limits::{call, limiter, limits, route};

fn layer(settings: &str) -> RateLimitLayer {
    gate(&rule(settings)).into()
}

fn search() -> Router {
    Router::new().route("/search", get(async || "ok"))
}

fn user(field: &str) -> Extension<Identity> {
    Extension(Identity::new().with(field, "ann"))
}

/// What `times` requests have the audit log.
async fn warnings(app: Router, times: usize, path: &str) -> Vec<String> {
    let log = Log::start();
    for _ in 0..times {
        call(&app, path, &[]).await;
    }
    log.lines_with("dripgate::http::audit")
}

#[test]
fn a_rule_with_no_match_is_reported_at_once_and_after_a_swap() {
    let log = Log::start();
    let layer = layer("");
    assert_eq!(log.lines_with("rule \"test\": it has no `match`").len(), 1);
    layer.gate().set_rules(rule("").parse().unwrap());
    assert_eq!(log.lines_with("it has no `match`").len(), 2);
}

#[tokio::test]
async fn each_silent_mistake_is_reported_once_within_six_requests() {
    let by_user = || layer("match = '/**'\nkey = 'identity.user'");
    let nested = |inner| Router::new().nest("/api", inner);
    let (prefix, order) = ("add that prefix", "the layer that is added last runs first");
    let per_user = Limits::new(limiter()).limit("a", "2/min").per_user().unwrap();
    let per_key = limits(limiter()).limit("a", "2/min").per_key(|_| None::<u8>).unwrap();
    for (app, advice) in [
        (nested(search().layer(layer("match = 'GET /search'"))), prefix),
        (nested(search()).layer(layer("match = '/search/**'")), prefix),
        (nested(search()).layer(by_user()), order),
        (nested(search()).layer(user("user")).layer(by_user()), order),
        (nested(search()).layer(by_user()).layer(user("usr")), "has only [\"usr\"]"),
        (nested(search().layer(per_user)), order),
        (nested(search().layer(per_key)), "it gave none"),
    ] {
        let first = warnings(app.clone(), 6, "/api/search").await;
        assert!(matches!(&*first, [only] if only.contains(advice)), "{first:?}");
        assert_eq!(warnings(app, 20, "/api/search").await, [""; 0]);
    }
}

#[tokio::test]
async fn anonymous_requests_do_not_hide_a_misspelt_field() {
    let app = search().layer(layer("match = '/**'\nkey = 'identity.user'"));
    assert_eq!(warnings(app.clone(), 9, "/search").await.len(), 1);
    let logged = warnings(app.layer(user("usr")), 9, "/search").await;
    assert!(matches!(&*logged, [only] if only.contains("spelling")), "{logged:?}");
}

#[tokio::test]
async fn rules_that_apply_to_nothing_are_reported_in_the_end() {
    let logged = warnings(search().layer(layer("match = 'POST /search'")), 300, "/search").await;
    assert!(matches!(&*logged, [only] if only.contains("no rule has applied")), "{logged:?}");
}

#[tokio::test]
async fn rules_that_work_draw_no_warning() {
    let by_user = layer("match = '/search'\nkey = 'identity.user'");
    let rules = [rule("match = '/**'"), rule("match = '/login'").replace("test", "rare")].concat();
    for (app, path) in [
        (search().layer(by_user).layer(user("user")), "/search"),
        (search().layer(RateLimitLayer::from(gate(&rules))), "/search"),
        (route(limits(limiter()).limit("a", "2/min").per_address().unwrap()), "/"),
    ] {
        assert_eq!(warnings(app, 200, path).await, [""; 0]);
    }
}
