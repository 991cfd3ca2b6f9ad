//! The commands and the endpoints for exceptions.

use serde_json::json;
use sha2::{Digest, Sha256};
use testkit::{Cluster, Redis, Sentinel, wait_until};

use crate::command::{Folder, Ran};
use crate::support::{Dripgate, Launch, Upstream, assert_says};

const RULES: &str = r#"
[api_keys]
file = "keys.toml"

[[rule]]
name = "api"
match = ["/api/**"]
key = ["identity.user"]
limits.year = "100/365d"
tiers.premium.year = "200/365d"
tiers.suspended = "blocked"
deny = ["198.51.100.0/24", "identity.user=eve"]
"#;

fn keys() -> String {
    let entry =
        |(key, fields)| format!("'sha256:{}' = {{ {fields} }}\n", hex::encode(Sha256::digest(key)));
    let acme = "user = 'acme'";
    [
        ("Key-1", acme),
        ("Key-2", acme),
        ("Key-3", "user = 'acme', tier = 'suspended'"),
        ("Key-4", "user = 'acme', tier = 'premium'"),
    ]
    .map(entry)
    .concat()
}

fn launch() -> Launch {
    Launch::rules(RULES).file("keys.toml", keys())
}

fn folder() -> Folder {
    Folder::new(RULES).file("keys.toml", keys())
}

fn run(server: &Dripgate, arguments: &str) -> Ran {
    folder().run(&format!("{arguments} --control 127.0.0.1:{}", server.control))
}

/// The quota that the gateway gives this key, or else the status.
fn quota(server: &Dripgate, key: &str) -> String {
    let reply = server.get("/api/a").header("X-API-Key", key).send();
    let quota = reply.header("ratelimit-policy").and_then(|it| it.split(['=', ';']).nth(2));
    quota.map_or(reply.status.to_string(), str::to_owned)
}

fn forward_auth(server: &Dripgate, client: &str) -> u16 {
    let call = server.control("/v1/forward-auth").header("X-Forwarded-For", client);
    call.header("X-Forwarded-Method", "GET").header("X-Forwarded-Uri", "/").send().status
}

fn two_instances_obey_each_command(url: &str) {
    let upstream = Upstream::start();
    let servers = [(); 2].map(|()| launch().redis(url).in_front_of(&upstream).start());
    let decided = |server: &Dripgate| {
        let reply = server.api("estimate", json!({"rule": "api", "key": "acme"})).json();
        reply["capacity"].as_u64().unwrap_or(403).to_string()
    };
    for (turn, (command, expected)) in [
        ("set-tier acme premium", "200"),
        ("override acme --rule api --limit year=300/365d --for 30d", "300"),
        ("block acme --reason fraud", "403"),
        ("unblock acme", "300"),
        ("remove-override acme --rule api", "200"),
        ("unset-tier acme", "100"),
    ]
    .into_iter()
    .enumerate()
    {
        let (told, other) = (&servers[turn % 2], &servers[1 - turn % 2]);
        run(told, command).exits(0);
        assert_eq!(decided(told), expected, "{command}");
        wait_until(command, || decided(other) == expected);
        assert_eq!([quota(told, "Key-1"), quota(other, "Key-1")], [expected; 2], "{command}");
    }
    let left = servers[0].api("inspect", json!({"rule": "api", "key": "acme"})).json();
    assert_eq!(left["remaining"], 90);

    folder().run(&format!("block 127.0.0.0/8 --for 1h --rules limits.toml --redis {url}")).exits(0);
    for server in &servers {
        server.wait_for_log("exception set: 127.0.0.0/8 is blocked", 1);
        assert_eq!(server.get("/no-rule").send().status, 403);
        assert_eq!(
            [forward_auth(server, "127.0.0.9"), forward_auth(server, "10.0.0.1")],
            [403, 200]
        );
        let refusal = server.api("consume", json!({"rule": "api", "address": "127.0.0.9"}));
        assert_eq!((refusal.status, &refusal.json()["reason"]), (403, &json!("blocked")));
        assert_says(&server.metrics(), "dripgate_blocked_total{rule=\"*\"} 4");
    }
    let late = launch().redis(url).in_front_of(&upstream).start();
    assert_eq!(quota(&late, "Key-1"), "403");
    // The block covers the operator's own address.
    run(&late, "unblock 127.0.0.0/8").exits(0);
    wait_until("it is lifted", || forward_auth(&servers[0], "127.0.0.9") == 200);
}

#[test]
fn two_instances_obey_each_command_on_one_redis() {
    two_instances_obey_each_command(&Redis::start().url());
}

#[test]
fn two_instances_obey_each_command_under_sentinel() {
    two_instances_obey_each_command(&Sentinel::start().url());
}

#[test]
fn two_instances_obey_each_command_on_a_cluster() {
    two_instances_obey_each_command(&Cluster::start().url());
}

#[test]
fn an_api_key_is_blocked_alone_by_its_digest_and_a_second_credential_does_not_help() {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let server = launch().redis(&redis.url()).in_front_of(&upstream).start();
    let said = run(&server, "block Key-1").exits(0);
    assert_eq!([quota(&server, "Key-1"), quota(&server, "Key-2")], ["403", "100"]);
    for (first, second) in
        [("Key-1", "Key-2"), ("Key-2", "Key-1"), ("Key-3", "Key-4"), ("Key-4", "Key-3")]
    {
        let call = server.get("/api/a").header("X-API-Key", first).bearer(second);
        assert_eq!(call.send().status, 403, "{first} {second}");
    }
    assert_eq!(server.api("consume", json!({"rule": "api", "key": "Key-1"})).status, 403);
    let inspected = run(&server, "inspect Key-1").exits(0);
    assert_says(&inspected, "blocked, by an exception");
    let stored: Vec<u8> = redis.query("GET rl:{exceptions}");
    let listed = run(&server, "exceptions export").exits(0);
    let all = [said, inspected, listed, String::from_utf8_lossy(&stored).into(), server.output()];
    assert!(!all.concat().to_lowercase().contains("key-1"), "{all:?}");
    run(&server, &format!("unblock sha256:{}", hex::encode(Sha256::digest("Key-1")))).exits(0);
    assert_eq!(quota(&server, "Key-1"), "100");
}

#[test]
fn a_credential_that_only_a_rule_knows_is_not_stored_as_a_name() {
    let keyed = "[[rule]]\nname = 'k'\nmatch = '/**'\nkey = 'header.x-api-key'\nguard = 'g'\n\
                 limits.a = '9/s'\n[[rule]]\nname = 'g'\nlimits.a = '9/s'\n";
    let server = Launch::rules(keyed).start();
    assert!(!run(&server, "block Sk1").exits(0).contains("Sk1"));
    assert_eq!(server.api("consume", json!({"rule": "k", "key": "Sk1"})).status, 403);
    let mixed = Launch::rules(&format!("{keyed}key = 'identity.user'")).start();
    assert_says(&run(&mixed, "block sk_live_0123456789abcdef").exits(1), "put name= or api-key=");
    assert_says(&run(&mixed, "block jos%C3%A9").exits(0), "Now josé is blocked");
}

#[test]
fn they_are_listed_explained_exported_and_imported() {
    let (first, second) = (launch().start(), launch().start());
    let said = run(&first, "block 203.0.113.9/24 --for 1h --reason \x1b[2Jscraper").exits(0);
    assert_says(&said, "Now 203.0.113.0/24 is blocked, until 20");
    assert_says(&said, "a restart loses them");
    run(&first, "override acme --rule api --limit year=7/365d").exits(0);
    run(&first, "set-tier identity.user=bob premium").exits(0);
    run(&first, "block Key-2").exits(0);

    let found = run(&first, "exceptions --search 203.0.113.7").exits(0);
    assert!(found.contains("\\u{1b}[2Jscraper") && !found.contains("acme"), "{found}");
    assert!(!first.output().contains("\x1b[2J"));
    let explain = "explain limits.toml GET /api/a --identity user=acme";
    let explained = run(&first, explain).exits(0);
    assert_says(&explained, "year: 7 per 365 days");
    assert_says(&explained, "exception: acme has year=7/365d under rule api");
    assert_says(&folder().run(explain).exits(0), "--live applies them");
    let denied = folder().run(&format!("{explain} --ip 198.51.100.7")).exits(0);
    assert_says(&denied, "The rules file blocks the caller");
    let blocked = run(&first, &format!("{explain} --ip 203.0.113.7 --json")).json();
    assert_eq!(blocked["rules"][0]["exceptions"][0]["caller"], "203.0.113.0/24");
    assert_says(&run(&first, "inspect acme").exits(0), "year: 7 of 7 left");
    assert_says(&run(&first, "inspect 203.0.113.7").exits(0), "is blocked, for another");
    assert_says(&run(&first, "add bob --tokens 1").exits(0), "of 200 left");
    assert_says(&run(&first, "unblock 203.0.113.7").exits(1), "still in force: 203.0.113.0/24");

    let mut export = run(&first, "exceptions export").json();
    let import = |export: &serde_json::Value| {
        let command = format!("exceptions import - <all --control 127.0.0.1:{}", second.control);
        folder().file("all", export.to_string()).run(&command)
    };
    assert_says(&import(&export).exits(0), "Imported 4 exceptions");
    assert_eq!(run(&second, "exceptions export").json(), export);
    let many = (0..4000).map(|it| json!({"kind": "block", "caller": format!("name={it}")}));
    export["exceptions"].as_array_mut().unwrap().extend(many);
    let mut bad = export.clone();
    bad["exceptions"][4003]["caller"] = "10.0.0.300".into();
    assert_says(&import(&bad).exits(1), "exceptions[4003]");
    assert_says(&import(&export).exits(0), "Imported 4,000 exceptions");
    assert_says(&run(&second, "exceptions --top 1").exits(0), "and 4,003 more");
}

#[test]
fn a_mistake_is_named_and_only_the_admin_token_opens_the_endpoints() {
    let server = launch().start();
    for (command, expected) in [
        ("block 203.0.113.0/33", "is not an address or a range"),
        ("block 10.1/16", "is not an address or a range"),
        ("block 10.0.0.1 10.0.0.2 --rule api", "one caller at a time"),
        ("block * --rule api", "whose key is [identity.user]"),
        ("block name=", "name is empty"),
        ("block acme --rule apo", "did you mean \"api\""),
        ("set-tier acme premum", "did you mean \"premium\""),
        ("override acme --rule api --limit yaer=1/s", "did you mean \"year\""),
        ("override acme --rule api --limit year=fast", "rate"),
        ("block acme --until 2001-01-01T00:00Z", "expired already"),
        ("unset-tier acme", "no such exception"),
    ] {
        assert_says(&run(&server, command).exits(1), expected);
    }
    let guarded =
        launch().env("DRIPGATE_TOKEN", "user").env("DRIPGATE_ADMIN_TOKEN", "admin").start();
    for call in
        [guarded.call("block", &json!({"caller": "name=a"})), guarded.control("/v1/exceptions")]
    {
        let statuses = ["wrong", "user", "admin"].map(|it| call.clone().bearer(it).send().status);
        assert_eq!(statuses, [401, 403, 200]);
    }
}

#[test]
fn the_decision_api_obeys_the_files_blocks_and_settles_under_an_override() {
    let server = launch().start();
    for call in [
        json!({"rule": "api", "key": "eve"}),
        json!({"rule": "api", "address": "198.51.100.7"}),
        json!({"rule": "api", "key": "al", "tier": "suspended"}),
        json!({"cost": 1, "buckets": [{"rule": "api", "key": "al"}, {"rule": "api", "key": "eve"}]}),
    ] {
        assert_eq!(
            ["consume", "reserve"].map(|verb| server.api(verb, call.clone()).status),
            [403; 2]
        );
        assert_eq!(server.api("estimate", call).json()["reason"], "blocked");
    }
    let limits = json!({"year": {"rate": 1}});
    server
        .api("override", json!({"caller": "name=al", "rule": "api", "limits": limits}))
        .problem(400);
    let limits = json!({"year": "{ rate = '1000/365d', algorithm = 'sliding-log' }"});
    server.api("override", json!({"caller": "name=al", "rule": "api", "limits": limits}));
    let id = server.api("reserve", json!({"rule": "api", "key": "al", "cost": 500})).json();
    server.api("block", json!({"caller": "name=al"}));
    let settled = server.api("settle", json!({"reservation": id["reservation"], "cost": 300}));
    assert_eq!(settled.status, 200);
    let bucket = server.api("inspect", json!({"rule": "api", "key": "al"})).json();
    assert_eq!(
        (&bucket["reason"], &bucket["limits"][0]["remaining"]),
        (&json!("blocked"), &json!(700))
    );
}

#[test]
fn one_that_a_reload_has_orphaned_says_so_and_can_be_removed() {
    let server = launch().start();
    run(&server, "override acme --rule api --unlimited").exits(0);
    std::fs::write(server.path("limits.toml"), RULES.replace("\"api\"", "\"web\"")).unwrap();
    server.process.hang_up();
    wait_until("the list says so", || run(&server, "exceptions").exits(0).contains("unknown rule"));
    run(&server, "remove-override acme --rule api").exits(0);
    assert_says(&run(&server, "exceptions").exits(0), "No exceptions");
}

const KEYED_BY_CREDENTIALS: &str = r#"
[[rule]]
name = "token"
key = "header.authorization"
trusted_headers = ["authorization"]
limits.a = "9/s"

[[rule]]
name = "pair"
key = ["header.x-api-key", "identity.user"]
trusted_headers = ["x-api-key"]
limits.a = "9/s"
"#;

fn is_blocked(server: &Dripgate, rule: &str, key: serde_json::Value) -> bool {
    server.api("consume", json!({"rule": rule, "key": key})).status == 403
}

#[test]
fn a_credential_is_not_stored_however_it_is_pasted() {
    let server = Launch::rules(KEYED_BY_CREDENTIALS).start();
    for pasted in ["Bearer Secret1", "basic Secret2", &"Secret3".repeat(100)] {
        let refusal = server.api("block", json!({"typed": pasted}));
        assert_says(&refusal.json().to_string(), "put name= or api-key=");
        server.api("block", json!({"caller": format!("api-key={pasted}")}));
        assert!(is_blocked(&server, "token", json!(pasted)), "{pasted}");
    }
    run(&server, "block api-key=Secret4 al --rule pair").exits(0);
    assert!(is_blocked(&server, "pair", json!(["Secret4", "al"])));
    run(&server, "block al api-key=Secret5 --rule pair").exits(0);
    assert!(!run(&server, "exceptions export").exits(0).to_lowercase().contains("secret"));
    let jwt = format!("block eyJhbGc.eyJzdWI.{}", "c2ln".repeat(20));
    assert_says(&run(&launch().start(), &jwt).exits(1), "put name= or api-key=");
}

#[test]
fn an_import_stores_no_credential_and_an_export_keeps_names_as_names() {
    let [first, second] = [(); 2].map(|()| Launch::rules(KEYED_BY_CREDENTIALS).start());
    let import = |server: &Dripgate, all| server.api("exceptions/import", all);
    let block =
        |caller, rule| json!({"exceptions": [{"kind": "block", "caller": caller, "rule": rule}]});
    import(&first, block(json!("api-key=Secret1"), Some("token")));
    import(&first, block(json!(["name=Secret2", "name=al"]), Some("pair")));
    import(&first, block(json!("Secret3"), None)).problem(400);
    assert!(is_blocked(&first, "token", json!("Secret1")));
    assert!(is_blocked(&first, "pair", json!(["Secret2", "al"])));
    for name in ["0b8f1c1e-8d0b-4c59-a1d7-3f1c9e5b7a42", "jos%C3%A9"] {
        import(&first, block(json!(format!("name={name}")), None));
        assert!(is_blocked(&first, "pair", json!(["k", name])), "{name}");
    }
    let export = run(&first, "exceptions export").json();
    assert!(!export.to_string().to_lowercase().contains("secret"), "{export}");
    assert_eq!(import(&second, export.clone()).json()["imported"], 4);
    assert_eq!(run(&second, "exceptions export").json(), export);
}

#[test]
fn a_bare_name_is_told_every_part_of_a_key_that_it_does_not_fit() {
    let rule = "[[rule]]\nname = 'a'\nmatch = '/**'\nkey = ['query.id', 'body.email']\nguard = 'g'\n\
                limits.a = '9/s'\n[[rule]]\nname = 'g'\nlimits.a = '9/s'\n";
    let server = Launch::rules(rule).start();
    assert_says(&run(&server, "block al@example.com").exits(0), "body.email or query.id");
}

#[test]
fn a_server_that_stops_writes_back_what_a_flush_has_taken() {
    let redis = Redis::start();
    let mut old = launch().redis(&redis.url()).start();
    run(&old, "block acme").exits(0);
    wait_until("it has heard its own change", || {
        redis.run("CONFIG RESETSTAT");
        std::thread::sleep(std::time::Duration::from_millis(200));
        !redis.commands_seen().iter().any(|it| it == "eval")
    });
    redis.run("FLUSHALL");
    old.process.terminate();
    assert!(old.process.wait().success());
    assert!(is_blocked(&launch().redis(&redis.url()).start(), "api", json!("acme")));
}

#[test]
fn the_api_takes_no_value_that_does_not_say_what_it_is() {
    let server = Launch::rules(KEYED_BY_CREDENTIALS).start();
    for bare in [
        json!("al"),
        json!("Bearer Secret"),
        json!("X-API-Key:Secret"),
        json!(["Secret", "name=al"]),
        json!(["api-key=Secret", "al"]),
    ] {
        let call = json!({"caller": bare, "rule": "pair"});
        let import = json!({"exceptions": [{"kind": "block", "caller": bare, "rule": "pair"}]});
        for (verb, body) in [("block", &call), ("unblock", &call), ("exceptions/import", &import)] {
            let problem = server.api(verb, body.clone()).problem(400).to_string();
            assert!(problem.contains("put name= or api-key=") && !problem.contains("Secret"));
        }
    }
    for caller in [
        json!("name=al"),
        json!("name=Basic Plan"),
        json!("name=10.0.0.8"),
        json!("10.0.0.8"),
        json!("identity.user=al"),
    ] {
        let set = server.api("block", json!({"caller": caller})).json();
        assert_eq!(set["exception"]["caller"], caller);
    }
    run(&server, "block bo").exits(0);
    let exported = run(&server, "exceptions export").json();
    assert_eq!(exported["exceptions"][0]["caller"], "name=bo");
    assert_eq!(server.api("exceptions/import", exported).json()["imported"], 0);
}

#[test]
fn a_command_knows_a_listed_key_and_asks_about_what_is_not_plainly_a_name() {
    let keys = format!("'sha256:{}' = {{ user = 'al' }}", hex::encode(Sha256::digest("sk-1==")));
    let server = Launch::rules(RULES).file("keys.toml", keys).start();
    for (word, key) in [
        ("sk-1==", "sk-1=="),
        ("dg_withdrawn", "dg_withdrawn"),
        ("0b8f1c1e-8d0b-4c59-a1d7-3f1c9e5b7a42", "0b8f1c1e-8d0b-4c59-a1d7-3f1c9e5b7a42"),
        ("Ann%20Lee", "Ann Lee"),
    ] {
        run(&server, &format!("block {word}")).exits(0);
        assert!(is_blocked(&server, "api", json!(key)), "{word}");
    }
    for words in ["name=sk-1==", "identity.user=sk-1==", "al identity.user=sk-1== --rule api"] {
        assert_says(&run(&server, &format!("block {words}")).exits(1), "this is an API key");
    }
    server.api("block", json!({"caller": "identity.user=Bearer sk-1=="})).problem(400);
    assert_says(&run(&server, "block 10.0.0.8 anonymous --rule api").exits(1), "the address alone");
    for pasted in ["Bearer dg_withdrawn", "X-API-Key: sk-2", "Basic\tsk-2"] {
        server.api("block", json!({"typed": pasted})).problem(400);
    }
    let export = run(&server, "exceptions export").exits(0);
    assert!(!export.contains("sk-") && !export.contains("dg_"), "{export}");
}

#[test]
fn the_log_hides_a_listed_key_that_the_decision_api_is_given() {
    let server = launch().start();
    let consume = |tier| json!({"rule": "api", "key": "Key-1", "cost": 100, "tier": tier});
    let statuses = ["", "", "suspended"].map(|tier| server.api("consume", consume(tier)).status);
    assert_eq!(statuses, [200, 429, 403]);
    server.wait_for_log("rate limit exceeded", 1);
    server.wait_for_log("caller blocked", 1);
    assert_says(&server.output(), "key=(API-key:");
    assert!(!server.output().contains("Key-1"), "{}", server.output());
}

#[test]
fn an_exception_on_a_tenant_holds_for_its_users_who_are_named_by_key() {
    let owners = [("1", "alice", "acme"), ("2", "bob", "acme"), ("3", "bob", "else")];
    let keys = owners.map(|(key, user, tenant)| {
        let digest = hex::encode(Sha256::digest(key));
        format!("'sha256:{digest}' = {{ user = '{user}', tenant = '{tenant}' }}\n")
    });
    let by_tenant = "\n[[rule]]\nname = 'teams'\nkey = 'identity.tenant'\nlimits.day = '9/day'\n\
                     [[rule]]\nname = 'mixed'\nkey = ['ip', 'identity.user']\nlimits.day = '9/day'";
    let server =
        Launch::rules(&(RULES.to_owned() + by_tenant)).file("keys.toml", keys.concat()).start();
    let left =
        |verb, key| server.api(verb, json!({"rule": "api", "key": key})).json()["remaining"].take();
    run(&server, "set-tier identity.tenant=acme premium").exits(0);
    assert_eq!([left("consume", "alice"), left("inspect", "alice")], [199, 199]);
    assert_eq!(left("consume", "bob"), 99);
    assert_says(&run(&server, "inspect alice").exits(0), "199 of 200 left");
    assert_says(&run(&server, "add alice --tokens 1").exits(0), "200 of 200 left");

    run(&server, "block identity.tenant=acme").exits(0);
    assert_says(&run(&server, "inspect alice").exits(0), "blocked, by an exception");
    assert_eq!(["alice", "bob"].map(|it| is_blocked(&server, "api", json!(it))), [true, false]);
    let is_blocked_with_address = |user| is_blocked(&server, "mixed", json!(["192.0.2.1", user]));
    assert_eq!(["alice", "bob"].map(is_blocked_with_address), [true, false]);

    // The tenant may have other users, who sign in with tokens.
    run(&server, "block identity.user=bob").exits(0);
    assert!(!is_blocked(&server, "teams", json!("else")));
    assert_eq!(server.api("block", json!({"caller": "name=dg_withdrawn"})).status, 400);
}
