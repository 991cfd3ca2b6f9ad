//! The status page in Chromium. A browser is slow to start, so each test has several steps.

use std::fs;

use serde_json::{Value, json};
use testkit::{Redis, free_port, wait_until};

use crate::browser::Browser;
use crate::support::{Dripgate, Launch, rule};

const HOSTILE: &str = "<img/src=x/onerror=alert(1)>";

const RULES: &str = r#"
[[rule]]
name = "api"
key = ["identity.user"]
limits.day = "2/day"
tiers.premium.day = "20/day"
allow = ["10.0.0.0/8"]

[[rule]]
name = "login"
key = ["identity.user"]
limits.tries = "1/day"
ban = "1h"

[[rule]]
name = "keyed"
key = ["identity.token"]
limits.day = "1/day"

[[rule]]
name = "pair"
key = ["identity.tenant", "identity.member"]
limits.day = "9/day"

[[rule]]
name = "plain"
limits.day = "9/day"

[[rule]]
name = "site"
key = []
limits.day = "1/day"

[[rule]]
name = "trial"
key = ["identity.user"]
limits.day = "1/day"
shadow = true
"#;

struct Page {
    browser: Browser,
    address: String,
}

impl Page {
    fn of(server: &Dripgate) -> Self {
        let (mut browser, address) =
            (Browser::start(), format!("http://127.0.0.1:{}/", server.control));
        browser.send("Page.navigate", json!({"url": address}));
        Self { browser, address }
    }

    fn assert_no_script_failed_or_went_elsewhere(&self) {
        for event in &self.browser.events {
            assert_ne!(event["method"], "Runtime.exceptionThrown", "{event}");
            if event["method"] == "Network.requestWillBeSent" {
                let url = event["params"]["request"]["url"].as_str().unwrap();
                assert!(url.starts_with(&self.address) || url.starts_with("data:"), "{url}");
            }
        }
    }
}

fn with_tokens() -> Dripgate {
    Launch::rules(RULES).env("DRIPGATE_TOKEN", "look").env("DRIPGATE_ADMIN_TOKEN", "mend").start()
}

fn consume<const N: usize>(server: &Dripgate, call: Value) -> [u16; N] {
    server.call("consume", &call).bearer("look").statuses()
}

#[test]
fn an_admin_confirms_each_change_and_others_only_look() {
    let server = with_tokens();
    let mut page = Page::of(&server);
    let browser = &mut page.browser;
    let alice = json!({"rule": "login", "key": "alice"});
    assert_eq!(consume(&server, alice.clone()), [200, 429]);
    consume::<1>(&server, json!({"rule": "api", "key": "alice", "tier": "premium", "cost": 15}));

    browser.wait_for("#sign-in", "Control token");
    browser.submit("#token", "wrong");
    browser.wait_for("#sign-in", "That is not the token.");
    browser.submit("#token", "look");
    browser.wait_for("#access", "You may only look. Changes need the admin token.");
    browser.submit("#key", "alice");
    browser.wait_for("#buckets .entry", "banned for ");
    assert_eq!(browser.evaluate("document.querySelector('#buckets button:enabled')"), Value::Null);

    browser.wait_for("#exceptions", "The list needs the admin token.");

    browser.press("header", "Sign in as admin");
    browser.submit("#token", "mned");
    browser.wait_for("#sign-in", "That is not the admin token.");
    browser.wait_for("#buckets .entry", "banned for ");
    browser.submit("#token", "mend");
    browser.wait_for("#access", "You may look and make changes.");
    browser.press("#buckets", "Reset");
    browser.wait_for("#confirm", "Reset alice under login?");
    browser.press("#confirm", "Cancel");
    assert_eq!(consume(&server, alice.clone()), [429]);
    browser.press("#buckets", "Reset");
    browser.press("#confirm", "Reset");
    browser.wait_for("#change-note", "The bucket under login was reset.");
    browser.wait_for("#buckets .entry", "day: 5 of 20 left");
    browser.press("#buckets", "Add tokens");
    browser.submit("[name=tokens]", "7");
    browser.wait_for("#buckets .entry", "day: 12 of 20 left");
    assert_eq!(consume(&server, alice), [200]);

    set_and_remove_exceptions(browser, &server);

    browser.press("header", "Sign out");
    browser.wait_for("#sign-in", "Control token");
    let is_forgotten =
        "sessionStorage.length === 0 && !document.body.textContent.includes('alice')";
    assert_eq!(browser.evaluate(is_forgotten), true);
    page.assert_no_script_failed_or_went_elsewhere();
}

fn set_and_remove_exceptions(browser: &mut Browser, server: &Dripgate) {
    let status = |rule: &str, key: &str| consume::<1>(server, json!({"rule": rule, "key": key}))[0];
    browser.evaluate("document.getElementById('rule').value = 'api'");
    // A name that could be taken for a range.
    browser.submit("#key", "192.0.2.0/24");
    browser.wait_for("#buckets", "api 192.0.2.0/24");
    browser.press("#buckets", "Override");
    browser.submit("[name='limit day']", "5/dya");
    browser.wait_for("#confirm-note", "dya");
    browser.fill("[name=for]", "");
    browser.fill("[name=reason]", "a launch");
    browser.submit("[name='limit day']", "400/day");
    browser.wait_for("#buckets", "day: 400 of 400 left");
    browser.press("#buckets", "Override");
    let terms = "['for', 'reason'].map(it => document.getElementsByName(it)[0].value)";
    assert_eq!(browser.evaluate(terms), json!(["", "a launch"]));
    browser.fill("[name=for]", "30d");
    browser.submit("[name='limit day']", "450/day");
    browser.wait_for("#buckets", "day: 450 of 450 left");
    browser.press("#buckets", "Override");
    assert_eq!(browser.evaluate(terms), json!(["30d", "a launch"]));
    browser.submit("[name='limit day']", "500/day");
    browser.wait_for("#buckets", "day: 500 of 500 left");
    browser.press("#buckets", "Remove override");
    browser.press("#confirm", "Remove");
    browser.wait_for("#buckets", "day: 2 of 2 left");
    browser.press("#buckets", "Set tier");
    browser.press("#confirm", "Set tier");
    browser.wait_for("#buckets", "day: 20 of 20 left");
    browser.press("#buckets", "Block");
    browser.submit("[name=reason]", HOSTILE);
    browser.wait_for("#buckets", "blocked, by an exception");
    assert_eq!([status("login", "192.0.2.0/24"), status("login", "192.0.2.1")], [403, 200]);

    consume::<1>(server, json!({"rule": "plain", "key": ["192.0.2.9", "a"]}));
    for (call, name, blocked) in [
        (json!({"rule": "keyed", "key": "abc"}), "abc", "#ba7816bf8f01cfea414140de5dae2223"),
        (json!({"rule": "keyed", "address": "2001:db8::7"}), "2001:db8::9", "2001:db8::/64"),
        (json!({"rule": "pair", "address": "192.0.2.8"}), "192.0.2.8", "192.0.2.8"),
        (json!({"rule": "api", "key": "Ann Lee"}), "Ann Lee", "\"Ann Lee\""),
        (json!({"rule": "plain", "key": "12:34"}), "12:34", "12:34"),
        (json!({"rule": "plain", "key": ["192.0.2.9", "a"]}), "192.0.2.9 a", "192.0.2.9 a"),
    ] {
        browser.evaluate(&format!("document.getElementById('rule').value = {}", call["rule"]));
        browser.submit("#key", name);
        browser.press("#buckets", "Block");
        browser.wait_for("#confirm", &format!("Block {blocked}?"));
        browser.press("#confirm", "Block");
        browser.wait_for("#buckets", "blocked, by an exception");
        assert_eq!(consume(server, call.clone()), [403]);
        let listed = server.control("/v1/exceptions").bearer("mend").send().json().to_string();
        assert_eq!(listed.contains("identity.token=#ba78"), name == "abc", "{listed}");
        browser.press("#buckets", "Unblock");
        browser.press("#confirm", "Remove");
        browser.wait_for("#change-note", "The exception was removed.");
        assert_eq!(consume(server, call), [200]);
    }

    browser.press("main", "Block a caller");
    browser.submit("[name=typed]", "203.0.113.0/24");
    browser.wait_for("#exceptions .entry", "203.0.113.0/24 is blocked");
    browser.wait_for("#exceptions", HOSTILE);
    let visitor = json!({"rule": "api", "address": "203.0.113.9"});
    assert_eq!(consume(server, visitor.clone()), [403]);
    browser.wait_for("#blocked", "Blocks on every rule have refused");
    browser.fill("#exceptions-filter", "203.0.113.9");
    browser.wait_until("document.querySelectorAll('#exceptions .entry').length === 1");
    browser.press("#exceptions", "Remove");
    browser.press("#confirm", "Remove");
    browser.wait_for("#exceptions", "None fits that.");
    assert_eq!(consume(server, visitor), [200]);
}

#[test]
fn listed_callers_lead_to_their_buckets_and_a_look_up_follows_its_field() {
    let server = with_tokens();
    let mut page = Page::of(&server);
    let browser = &mut page.browser;
    let long = "someone.with.a.very.long.address@a-department.of.a-university.example";
    let callers = [
        (json!({"rule": "keyed", "key": "abc"}), "#ba7816bf8f01cfea414140de5dae2223"),
        (json!({"rule": "keyed", "address": "127.0.0.8"}), "127.0.0.8 anonymous"),
        (json!({"rule": "site"}), "*"),
        (json!({"rule": "api", "key": "山田太郎"}), "山田太郎"),
        (json!({"rule": "api", "key": "Ann \"A\" Lee"}), r#""Ann \"A\" Lee""#),
        (json!({"rule": "api", "key": HOSTILE}), HOSTILE),
        (json!({"rule": "api", "key": long}), long),
    ];
    callers.iter().for_each(|(call, _)| assert_eq!(consume::<3>(&server, call.clone())[2], 429));
    assert_eq!(consume(&server, json!({"rule": "trial", "key": "pat"})), [200, 200]);
    browser.wait_for("#sign-in", "Control token");
    browser.submit("#token", "look");
    for (_, name) in callers {
        browser.press("#most-refused", name);
        browser.wait_for("#buckets .entry", &format!("{name}\n\nover the limit for "));
    }
    browser.wait_for("#most-refused", "pat\ttrial shadow\t1");
    browser.press("#list-usage", "List");
    browser.wait_for("#usage", "山田太郎\t2 of 2");
    assert_eq!(browser.evaluate("document.images.length"), 0);

    let phone = json!({"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": false});
    browser.send("Emulation.setDeviceMetricsOverride", phone);
    let sticks_out = "[...document.querySelectorAll('body *:not(path, option)')]
        .filter(it => it.getBoundingClientRect().right > document.documentElement.clientWidth).length";
    assert_eq!(browser.evaluate(sticks_out), 0);
    let is_cut = "[...document.querySelectorAll('html, td, th, dt, .card')]
        .some(it => it.scrollWidth > it.clientWidth)";
    assert_eq!(browser.evaluate(is_cut), false);
    assert_eq!(browser.evaluate("key.getBoundingClientRect().top + scrollY < 300"), true);
    let backgrounds = ["light", "dark"].map(|scheme| {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.send("Emulation.setEmulatedMedia", features);
        browser.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128")
    });
    assert_eq!(backgrounds, [true, false]);

    browser.evaluate("document.getElementById('rule').value = ''");
    for (typed, summary) in [
        ("Ann \"A\" Lee", "over the limit"),
        ("pat", "over a shadow limit"),
        ("10.1.2.3", "exempt, by the allow-list"),
    ] {
        browser.submit("#key", typed);
        browser.wait_for("#buckets .entry", summary);
    }
    browser.submit("#key", "dg_unknown");
    browser.wait_for("#look-up-note", "This API key is not in the key file, and has no usage.");
    browser.fill("#key", "b");
    assert_eq!(browser.evaluate("document.getElementById('look-up-note').textContent"), "");

    // The answer about pat arrives after that about bob.
    browser.evaluate(
        "const real = fetch, late = new Promise(it => window.release = it);
         fetch = (...call) => (fetch = real, real(...call).then(it => late.then(() => it)));
         key.value = 'pat'; key.form.requestSubmit()",
    );
    browser.submit("#key", "bob");
    browser.wait_for("#buckets .entry", "api bob");
    browser.evaluate(
        "new MutationObserver(() => window.wasWrong ||= buckets.innerText.includes('pat'))
            .observe(buckets, { subtree: true, childList: true, characterData: true });
         release()",
    );
    assert_eq!(consume(&server, json!({"rule": "login", "key": "bob"})), [200, 429]);
    browser.wait_for("#buckets .entry", "login bob\n\nbanned for ");
    assert_eq!(browser.evaluate("wasWrong"), false);
    page.assert_no_script_failed_or_went_elsewhere();
}

#[test]
fn each_trouble_is_marked_as_what_it_is_for_as_long_as_it_lasts() {
    let named = |number| format!("[[rule]]\nname = 'r{number}'\nlimits.day = '1/day'\n");
    let rules = rule("99999/day") + "on_outage = 'deny'\n" + &String::from_iter((1..60).map(named));
    let (redis, nobody) = (Redis::start(), format!("http://127.0.0.1:{}", free_port()));
    let server = Launch::rules(&rules).redis(&redis.url()).listening();
    let server = server.args(&["--upstream", &nobody, "--drain-delay", "1h"]).start();
    let mut page = Page::of(&server);
    let browser = &mut page.browser;
    browser.wait_for("#health", "Healthy");
    browser.wait_for("#store", " ms");

    assert_eq!(consume(&server, json!({"rule": "r59", "key": "alice"})), [200, 429, 429]);
    fs::write(server.path("limits.toml"), rules.replace("99999/day", "99999/dya")).unwrap();
    browser.wait_for("#rules > :first-child h3", "r59");
    browser.wait_for("[data-rule=r59] dd.refused", "2");
    browser.fill("#filter", "R42");
    browser.wait_until("rules.children.length === 1 && rules.firstChild.dataset.rule === 'r42'");
    browser.fill("#filter", "all");
    browser.wait_for("#health", "Rules not reloaded");
    browser.wait_for("#notices", "unknown period \"dya\"");
    fs::write(server.path("limits.toml"), &rules).unwrap();
    browser.wait_until("health.innerText === 'Healthy' && notices.innerText === ''");

    for client in 1..=3 {
        let call = server.control("/v1/forward-auth");
        let call = call.header("X-Forwarded-For", &format!("192.0.2.{client}, 10.0.0.1"));
        call.header("X-Forwarded-Method", "GET").header("X-Forwarded-Uri", "/").send();
    }
    wait_until("the failing upstream is noticed", || {
        server.get("/").send();
        browser.evaluate("health.innerText") == "Upstream failing"
    });
    browser.wait_until("document.querySelector('#failures dd.failed').innerText > 0");
    browser.wait_for("#notices", "come through 10.0.0.1.");
    redis.kill();
    // A chart has no bar for what happens while a busy machine holds the page up.
    wait_until("the 503s are drawn", || {
        assert_eq!(server.get("/").statuses(), [503]);
        browser.evaluate("!!document.querySelector('[data-rule=all] path.failed')") == true
    });
    browser.wait_for("[data-rule=all] dl", "refused\n0\n503 in an outage");
    browser.wait_for("#health", "Store degraded");
    server.process.terminate();
    browser.wait_for("#health", "Draining");
    page.assert_no_script_failed_or_went_elsewhere();
}

#[test]
fn a_frozen_or_restarted_server_leaves_a_gap_and_no_false_traffic() {
    let server = Launch::rules(&rule("1/day")).start();
    let mut page = Page::of(&server);
    let browser = &mut page.browser;
    browser.wait_for("#health", "Healthy");
    server.process.freeze();
    browser.wait_for("#health", "Server not answering");
    browser.wait_for("#notices", "The server does not answer. The figures on this page are out");
    browser.wait_until("!!document.querySelector('[data-rule=all] path.gap')");

    // The new server counts some requests before the page reaches it.
    browser.send("Network.setBlockedURLs", json!({"urls": ["*/status/state"]}));
    let port = server.control;
    drop(server);
    let mut server = Launch::rules(&rule("1/day")).args(&["--control", &port.to_string()]).start();
    server.control = port;
    consume::<3>(&server, json!({"rule": "all", "key": "alice"}));
    browser.send("Network.setBlockedURLs", json!({"urls": []}));
    browser.wait_for("[data-rule=all] dd.refused", "2");
    assert_eq!(browser.evaluate("document.querySelectorAll('#rules path:not(.gap)').length"), 0);
    browser.wait_until("health.innerText === 'Healthy' && notices.innerText === ''");
    page.assert_no_script_failed_or_went_elsewhere();
}
