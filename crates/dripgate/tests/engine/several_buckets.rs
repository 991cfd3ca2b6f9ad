use dripgate::{HOUR, Key, Policy, RateLimiter, SECOND};
use futures_util::future::join_all;

use crate::fixture::*;

#[test]
fn a_refused_user_does_not_drain_the_site() {
    on_every_store(|f| {
        let (site, user) = (policy("site", rate("100/min")), policy("user", rate("5/min")));
        let both = f.limiter.bucket(&site, ()).and(&user, "alice");
        let passes = (0..50).filter(|_| both.blocking().try_consume(1).unwrap().allowed());
        assert_eq!(passes.count(), 5);
        assert_eq!(f.limiter.bucket(&site, ()).left(), 95);
    });
}

#[test]
fn a_refusal_by_the_shared_bucket_costs_the_user_nothing() {
    on_every_store(|f| {
        let (tenant, user) = (policy("tenant", rate("60/h")), policy("user", rate("5/min")));
        f.limiter.bucket(&tenant, "acme").take(60).leaves(0);
        let both = f.limiter.bucket(&user, "alice").and(&tenant, "acme");
        let hold = both.blocking().reserve(2).unwrap();
        assert_eq!(hold.decision().tightest().unwrap().policy(), "tenant");
        hold.decision().waits(HOUR / 30);
        let each: Vec<_> =
            hold.decisions().map(|d| (d.allowed(), d.consumed(), d.remaining())).collect();
        assert_eq!(each, [(true, 0, 5), (false, 0, 0)]);
        assert_eq!(f.limiter.bucket(&user, "alice").left(), 5);
    });
}

#[test]
fn the_wait_is_that_of_the_slowest_bucket() {
    on_every_store(|f| {
        let (quick, slow) = (policy("quick", rate("1/s")), policy("slow", rate("2/min")));
        let both = f.limiter.bucket(&quick, "a").and(&slow, "b").costing(2);
        both.blocking().try_consume(1).unwrap().leaves(0);
        both.blocking().try_consume(1).unwrap().waits(60 * SECOND);
        both.blocking().estimate(1).unwrap().waits(60 * SECOND);
    });
}

#[test]
fn settling_leaves_a_buckets_own_cost_as_it_is() {
    on_every_store(|f| {
        let (calls, tokens) = (policy("calls", rate("10/min")), policy("tokens", rate("500/min")));
        let both = f.limiter.bucket(&tokens, "alice").and(&calls, "192.0.2.1").costing(1);
        both.blocking().reserve(200).unwrap().blocking().settle(50).unwrap();
        both.blocking().reserve(200).unwrap().blocking().cancel().unwrap();
        assert_eq!(f.limiter.bucket(&tokens, "alice").left(), 450);
        assert_eq!(f.limiter.bucket(&calls, "192.0.2.1").left(), 9);
    });
}

#[test]
fn concurrent_groups_admit_exactly_the_shared_budget() {
    on_every_store(|f| {
        let (tenant, user) = (policy("tenant", rate("100/day")), policy("user", rate("30/day")));
        // Half of the users share the tenant's slot on a Cluster.
        let key = |n: u32| if n.is_multiple_of(2) { Key::from(("acme", n)) } else { Key::from(n) };
        let admitted: usize = std::thread::scope(|scope| {
            let users = [0, 1, 2, 3, 4, 5].map(|n| {
                let both = f.limiter.bucket(&tenant, "acme").and(&user, key(n));
                scope.spawn(move || {
                    (0..40).filter(|_| both.blocking().try_consume(1).unwrap().allowed()).count()
                })
            });
            users.map(|user| user.join().unwrap()).iter().sum()
        });
        let charged: u64 = (0..6).map(|n| 30 - f.limiter.bucket(&user, key(n)).left()).sum();
        assert_eq!((admitted, charged), (100, 100));
    });
}

#[test]
fn a_bucket_named_twice_is_an_error() {
    let (limiter, policy) = (RateLimiter::in_memory(), policy("api", rate("1/s")));
    let twice = limiter.bucket(&policy, "a").and(&policy, "a");
    assert!(twice.blocking().try_consume(1).unwrap_err().to_string().contains("key a twice"));
    assert!(limiter.buckets().blocking().try_consume(1).unwrap().allowed());
}

#[test]
fn a_refused_group_answers_alike_whether_or_not_it_shares_a_slot() {
    on_every_store(|f| {
        let calls = policy("calls", rate("5/min").counts_calls());
        let banning = Policy::builder("banning", [rate("50/min")]).ban(HOUR).build().unwrap();
        let (spent, empty) =
            (policy("spent", rate("9/min")), policy("new", rate("60/min").initial_tokens(0)));
        f.limiter.bucket(&spent, "b").take(9).leaves(0);
        f.limiter.bucket(&banning, "c").take(50).leaves(0);

        let group = f.limiter.bucket(&calls, "a").and(&spent, "b").costing(1);
        let group = group.and(&banning, "c").costing(1).and(&empty, "d").costing(1);
        let refused = group.blocking().reserve(u64::MAX).unwrap();
        assert_eq!(refused.decisions().next().unwrap().remaining(), 5);
        refused.decision().waits(HOUR);
        f.clock.advance(SECOND);
        f.limiter.bucket(&empty, "d").take(1).leaves(0);
    });
}

#[test]
fn a_spent_user_s_flood_gets_no_other_bucket_banned() {
    on_every_store(|f| {
        let (user, site) = (policy("user", rate("10/h")), policy("site", rate("1000/h")));
        // The first is more widely shared than a user's bucket, and the second looks just as wide.
        for (name, limit) in [("acme", "15/h"), ("initech", "10/h")] {
            let tenant = Policy::builder("tenant", [rate(limit)]).ban(HOUR).build().unwrap();
            let spent = format!("alice at {name}");
            f.limiter.bucket(&user, &spent).take(10).leaves(0);
            let group = f.limiter.bucket(&tenant, name).and(&user, &spent).and(&site, ());
            let flood = join_all((0..20).map(|_| group.try_consume(1)));
            assert!(pollster::block_on(flood).into_iter().all(|it| !it.unwrap().allowed()));
            assert!(f.limiter.bucket(&tenant, name).take(10).allowed(), "{name}");
        }
    });
}
