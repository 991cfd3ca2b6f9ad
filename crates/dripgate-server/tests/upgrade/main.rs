//! The last release and today's binary take turns on one Redis. `scripts/check-upgrade` runs it.

#[path = "../support/mod.rs"]
mod support;

use std::any::Any;
use std::time::{Duration, Instant};
use std::{env, thread};

use jsonwebtoken::{EncodingKey, Header};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use support::{Call, Dripgate, Launch, Upstream};
use testkit::{Cluster, Redis, wait_until};

const SECRET: &str = "a secret that is long enough for HS256";
/// None gains a token while a test runs.
const LIMITS: [&str; 9] = [
    "main = '12/365d'",
    "main = { rate = '12/365d', refill = 'interval' }",
    "main = { rate = '1/30d', capacity = 30, initial_tokens = 12 }",
    "main = { rate = '12/365d', algorithm = 'fixed-window' }",
    "main = { rate = '12/month', time_zone = 'Asia/Tokyo' }",
    "main = { rate = '12/365d', algorithm = 'sliding-log' }",
    "main = { rate = '12/365d', algorithm = 'sliding-counter' }",
    "main = '12/365d'\nlimits.calls = { rate = '50/365d', counts = 'calls' }",
    "main = { rate = '12/365d', algorithm = 'sliding-log' }\nlimits.more = '50/365d'",
];

struct Both {
    old: Dripgate,
    new: Dripgate,
    _upstream: Upstream,
    _redis: Box<dyn Any>,
}

impl Both {
    fn start(rules: &str) -> Self {
        Self::with_new_rules(rules, rules)
    }

    fn with_new_rules(old_rules: &str, new_rules: &str) -> Self {
        let redis = Redis::start();
        Self::on(&redis.url(), Box::new(redis), old_rules, new_rules)
    }

    fn on(url: &str, redis: Box<dyn Any>, old_rules: &str, new_rules: &str) -> Self {
        let released = env::var("RELEASED_DRIPGATE").expect("run scripts/check-upgrade");
        let upstream = Upstream::start();
        let keys = format!("'sha256:{}' = {{ user = 'Al' }}", hex::encode(Sha256::digest("Key-1")));
        let launch = |rules| {
            Launch::rules(rules)
                .file("keys.toml", &keys)
                .env("SECRET", SECRET)
                .redis(url)
                .in_front_of(&upstream)
        };
        let (old, new) = (launch(old_rules).program(&released).start(), launch(new_rules).start());
        let has_exceptions = |it: &Dripgate| it.control("/v1/exceptions").send().status == 200;
        assert_eq!([&old, &new].map(has_exceptions), [false, true], "these are not two versions");
        Self { old, new, _upstream: upstream, _redis: redis }
    }

    /// Each way round, with a key of its own.
    fn orders(&self) -> [(&'static str, [&Dripgate; 2]); 2] {
        [("old-first", [&self.old, &self.new]), ("new-first", [&self.new, &self.old])]
    }
}

/// A rule for each of [`LIMITS`], named by its position.
fn rule_for_each_limit(settings: &str) -> String {
    let rule = |(at, limit)| format!("[[rule]]\nname = 'r{at}'\n{settings}\nlimits.{limit}\n");
    LIMITS.iter().enumerate().map(rule).collect()
}

fn call(rule: usize, key: &str, cost: u64) -> Value {
    json!({"rule": format!("r{rule}"), "key": key, "cost": cost})
}

fn remaining(server: &Dripgate, rule: usize, key: &str) -> Value {
    server.api("inspect", call(rule, key, 1)).json()["remaining"].clone()
}

#[test]
fn each_algorithm_counts_on_from_what_the_other_has_charged() {
    let both = Both::start(&rule_for_each_limit(""));
    for (rule, limit) in LIMITS.iter().enumerate() {
        for (key, servers) in both.orders() {
            for (turn, (cost, left)) in
                [(1, 11), (2, 9), (3, 6), (1, 5), (4, 1), (1, 0)].into_iter().enumerate()
            {
                let answer = servers[turn % 2].api("consume", call(rule, key, cost)).json();
                let seen = (&answer["allowed"], &answer["remaining"], &answer["degraded"]);
                assert_eq!(seen, (&json!(true), &json!(left), &json!(false)), "{limit}, {key}");
            }
            let [first, second] = servers.map(|it| it.api("consume", call(rule, key, 1)));
            assert_eq!([first.status, second.status], [429; 2], "{limit}, {key}");
            assert_eq!(first.json()["refill_at"], second.json()["refill_at"], "{limit}, {key}");

            servers[0].api("add", call(rule, key, 2));
            assert_eq!(remaining(servers[1], rule, key), 2, "{limit}, {key}");
            servers[1].api("reset", call(rule, key, 1));
            assert_eq!(remaining(servers[0], rule, key), 12, "{limit}, {key}");
        }
    }
}

#[test]
fn together_they_admit_exactly_the_limit() {
    let both = Both::start(&rule_for_each_limit(""));
    for (rule, limit) in LIMITS.iter().enumerate() {
        let begin = |it: &Dripgate| it.call("consume", &call(rule, "al", 1)).begin();
        let mut wires =
            Vec::from_iter([[&both.old, &both.new]; 20].concat().into_iter().map(begin));
        let statuses = Vec::from_iter(wires.iter_mut().map(|wire| wire.reply().status));
        let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
        assert_eq!([count(200), count(429)], [12, 28], "{limit}");
    }
}

#[test]
fn a_request_has_the_same_key_in_both() {
    let rule = |(name, key)| {
        format!(
            "[[rule]]\nname = '{name}'\nmatch = '/{name}/{{id}}'\nkey = {key}\nguard = 'guard'\n\
             limits.main = '3/365d'\n"
        )
    };
    let keys = [
        ("ip", "'ip'"),
        ("all", "[]"),
        ("user", "'identity.user'"),
        ("secret", "'header.x-api-key'"),
        ("header", "'header.x-team'"),
        ("query", "'query.q'"),
        ("path", "'path.id'"),
        ("several", "['identity.user', 'query.q', 'ip']"),
    ];
    let both = Both::start(&format!(
        "client_ip.trusted_proxies = ['127.0.0.1']\napi_keys.file = 'keys.toml'\n\
         [[rule]]\nname = 'guard'\nlimits.main = '1000/s'\n{}",
        keys.map(rule).concat()
    ));
    let long = "Long".repeat(40);
    let callers = [
        ("192.0.2.7", Some(("Key-1", "Jos%C3%A9+Lee"))),
        ("2001:db8::7", Some(("unknown", &*long))),
        ("::ffff:192.0.2.8", None),
    ];
    for (name, _) in keys {
        for (address, known) in &callers[..if name == "all" { 1 } else { 3 }] {
            let (key, text) = known.unwrap_or(("", "none"));
            let query = if known.is_some() { format!("?q={text}") } else { String::new() };
            let status = |server: &Dripgate| {
                let mut call = server.get(&format!("/{name}/{text}{query}"));
                if known.is_some() {
                    call = call.header("X-API-Key", key).header("X-Team", text);
                }
                call.header("X-Forwarded-For", address).send().status
            };
            let statuses = [&both.old, &both.new, &both.old, &both.new, &both.old].map(status);
            assert_eq!(statuses, [200, 200, 200, 429, 429], "{name}, from {address}");
        }
    }
}

#[test]
fn a_token_gives_the_same_user_and_tier_in_both() {
    let both = Both::start(
        "jwt = { algorithms = 'HS256', secret_env = 'SECRET', tier = 'plan' }\n\
         [[rule]]\nname = 'r0'\nmatch = '/**'\nkey = 'identity.user'\nlimits.main = '1/365d'\n\
         tiers.premium.main = '3/365d'",
    );
    for (user, [first, second]) in both.orders() {
        let claims = json!({"sub": user, "plan": "premium", "exp": u32::MAX});
        let key = EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
        let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
        let status = |server: &Dripgate| {
            server.get("/").header("Authorization", &format!("Bearer {token}")).send().status
        };
        assert_eq!([first, second, first, second, first].map(status), [200, 200, 200, 429, 429]);
    }
}

#[test]
fn a_ban_by_one_holds_on_the_other_until_that_lifts_it() {
    let both = Both::start(&rule_for_each_limit("ban = '1h'"));
    for (rule, limit) in LIMITS.iter().enumerate() {
        for (key, [first, second]) in both.orders() {
            assert_eq!(second.api("consume", call(rule, key, 9)).status, 200);
            assert_eq!(first.api("consume", call(rule, key, 9)).status, 429);
            for server in [second, first] {
                let answer = server.api("consume", call(rule, key, 1)).json();
                assert_eq!(answer["reason"], "banned", "{limit}, {key}");
            }
            second.api("reset", call(rule, key, 1));
            let is_served = || first.api("consume", call(rule, key, 12)).status == 200;
            wait_until("the ban is lifted", is_served);
        }
    }
}

#[test]
fn a_reservation_of_one_is_settled_or_cancelled_once_by_the_other() {
    let both = Both::start(&rule_for_each_limit(""));
    for (rule, limit) in LIMITS.iter().enumerate() {
        for (key, [first, second]) in both.orders() {
            let other = format!("{key}-team");
            let buckets = [key, &other].map(|key| json!({"rule": format!("r{rule}"), "key": key}));
            for (verb, cost, left) in
                [("settle", Some(2), 10), ("cancel", None, 10), ("settle", Some(7), 3)]
            {
                let reserved = first.api("reserve", json!({"cost": 5, "buckets": buckets})).json();
                let mut body = json!({"reservation": reserved["reservation"]});
                body.as_object_mut().unwrap().extend(cost.map(|it| ("cost".into(), json!(it))));
                let statuses = [second, first, second].map(|it| it.api(verb, body.clone()).status);
                assert_eq!(statuses, [200, 404, 404], "{verb}: {limit}, {key}");
                let seen = [remaining(first, rule, key), remaining(second, rule, &other)];
                assert_eq!(seen, [left; 2], "{verb}: {limit}, {key}");
            }
        }
    }
}

#[test]
fn a_leaky_bucket_gives_each_turn_once() {
    let rule = "[[rule]]\nname = 'r0'\nlimits.main = { rate = '1/h', algorithm = 'leaky-bucket' }";
    for (key, [first, second]) in Both::start(rule).orders() {
        let statuses = [first, second, first].map(|it| it.api("consume", call(0, key, 1)).status);
        assert_eq!(statuses, [200, 429, 429], "{key}");
    }
}

/// The release books its turns ahead, here for longer than the rate's period.
#[test]
fn requests_that_queue_on_both_are_all_served_and_at_one_rate() {
    const REQUESTS: u32 = 40;
    const INTERVAL: Duration = Duration::from_millis(100);
    let both = Both::start(
        "[[rule]]\nname = 'r0'\nmatch = '/{id}'\nkey = 'path.id'\nguard = 'guard'\n\
         limits.pace = { rate = '10/s', algorithm = 'leaky-bucket', queue = 50 }\n\
         [[rule]]\nname = 'r1'\nmatch = '/{id}'\nkey = 'path.id'\nguard = 'guard'\n\
         limits.main = '100/365d'\n\
         [[rule]]\nname = 'guard'\nlimits.main = '1000/s'",
    );
    for (key, servers) in both.orders() {
        let start = Instant::now();
        let send = |call: Call| thread::spawn(move || (call.send().status, start.elapsed()));
        let calls = servers.iter().cycle().take(REQUESTS as usize);
        let sent = Vec::from_iter(calls.map(|server| send(server.get(&format!("/{key}")))));
        let mut served = Vec::from_iter(sent.into_iter().map(|it| it.join().unwrap()));
        served.sort();
        // A busy machine can only make an answer later.
        for (turn, (status, time)) in (0..).zip(&served) {
            assert!(*status == 200 && *time >= INTERVAL * turn, "{key}: {served:?}");
        }
        assert_eq!(servers.map(|it| remaining(it, 1, key)), [100 - REQUESTS; 2], "{key}");
    }
}

#[test]
fn slots_and_exceptions_leave_the_release_counting() {
    let rules = rule_for_each_limit("");
    let both =
        Both::with_new_rules(&rules, &rule_for_each_limit("limits.slots = { in_flight = 99 }"));
    assert_eq!(both.new.api("block", json!({"caller": "192.0.2.0/24"})).status, 200);
    for (rule, limit) in LIMITS.iter().enumerate() {
        assert_eq!(both.old.api("consume", call(rule, "al", 1)).status, 200, "{limit}");
        let held = both.new.api("reserve", call(rule, "al", 5)).json();
        assert_eq!(both.old.api("consume", call(rule, "al", 1)).json()["remaining"], 5, "{limit}");
        both.new.api("settle", json!({"reservation": held["reservation"], "cost": 2}));
        assert_eq!(remaining(&both.old, rule, "al"), 8, "{limit}");
    }
}

#[test]
fn usage_on_a_cluster_outlives_a_limit_that_changes_with_the_upgrade() {
    let (cluster, rules) = (Cluster::start(), rule_for_each_limit(""));
    let both = Both::on(&cluster.url(), Box::new(cluster), &rules, &rules.replace("'12/", "'20/"));
    for (rule, limit) in LIMITS.iter().enumerate().filter(|(_, limit)| limit.contains("'12/")) {
        for key in ["al", "bo", "cy"] {
            let left = [&both.old, &both.new, &both.old, &both.new]
                .map(|it| it.api("consume", call(rule, key, 2)).json()["remaining"].take());
            assert_eq!(left, [10, 16, 6, 12], "{limit}, {key}");
        }
    }
}
