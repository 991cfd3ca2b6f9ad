//! Real proxies on the shipped configurations, and what each of them must do.

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use testkit::{Process, free_port, wait_until};

use super::{Call, Dripgate, Launch, Upstream, assert_says, repository};

const RULES: &str = r#"
[[rule]]
name = "login"
match = ["POST /login"]
hosts = ["app.test"]
limits.day = "2/day"

[[rule]]
name = "closed"
match = ["/closed"]
limits.day = "100/day"
on_outage = "deny"

[[rule]]
name = "search"
match = ["/search"]
key = ["query.user"]
guard = "login"
limits.day = "100/day"
"#;

/// A proxy that asks Dripgate about each request.
pub struct Proxied {
    pub port: u16,
    pub upstream: Upstream,
    _proxy: Process,
    _server: Dripgate,
}

impl Proxied {
    /// Copies `deploy/NAME` with only its ports changed, and runs what `command` makes of the
    /// copy's directory and the proxy's port.
    pub fn start(name: &str, command: impl FnOnce(&Path, u16) -> Command) -> Self {
        // Nothing listens there, so that one rule can show what an outage looks like.
        let redis = format!("redis://127.0.0.1:{}", free_port());
        let server = Launch::rules(RULES).args(&["--redis", &redis]).start();
        let (upstream, port) = (Upstream::start(), free_port());
        let shipped = fs::read_to_string(repository().join("deploy").join(name)).unwrap();
        let ports = [("8080", port), ("8081", server.control), ("3000", upstream.port)];
        let marked =
            ports.iter().fold(shipped, |text, (old, _)| text.replace(old, &format!("<{old}>")));
        let config = ports
            .iter()
            .fold(marked, |text, (old, new)| text.replace(&format!("<{old}>"), &new.to_string()));
        fs::write(server.path(name), config).unwrap();

        let directory = server.path("");
        let log = fs::File::create(server.path("proxy.log")).unwrap();
        let mut command = command(&directory, port);
        command.current_dir(&directory).stdout(log.try_clone().unwrap()).stderr(log);
        let mut proxy = Process::spawn(&mut command);
        wait_until("the proxy listens", || {
            let log = || fs::read_to_string(server.path("proxy.log")).unwrap();
            assert!(proxy.is_running(), "the proxy exited: {}", log());
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        wait_until("the proxy has its routes", || Call::get(port, "/").send().status == 200);
        Self { port, upstream, _proxy: proxy, _server: server }
    }

    pub fn login(&self, target: &str) -> Call {
        Call::get(self.port, target).method("POST").header("Host", "app.test").body("name=alice")
    }

    /// Uses up the limit of two, and returns the `RateLimit` field of the first response.
    pub fn check_limiting(&self) -> Option<String> {
        let first = self.login("/login?cost=0").send();
        assert_eq!((first.status, &first.json()["body"]), (200, &"name=alice".into()));
        assert_eq!(first.header("retry-after"), None);
        assert_eq!(self.login("/login").header("Origin", "https://else.test").send().status, 200);

        let refused = self.login("/login").send();
        refused.problem(429);
        assert!(refused.header("retry-after").unwrap().parse::<u32>().unwrap() > 40_000);
        assert_says(refused.header("ratelimit").unwrap(), ";a=0;");
        assert_says(refused.header("ratelimit-policy").unwrap(), "q=2");

        for respelled in ["//login", "/x/../login", "/%6Cogin", "/login;a=1", "/LOGIN"] {
            assert_eq!(self.login(respelled).send().status, 429, "{respelled}");
        }
        for (name, forged) in [
            ("X-Forwarded-For", "198.51.100.9"),
            ("X-Real-IP", "198.51.100.9"),
            ("Forwarded", "for=198.51.100.9"),
            ("X-Forwarded-Uri", "/"),
            ("X-Forwarded-Method", "GET"),
            ("X-Forwarded-Host", "else.test"),
        ] {
            assert_eq!(self.login("/login").header(name, forged).send().status, 429, "{name}");
        }
        let hiding = self.login("/login").header("Connection", "X-Forwarded-For, X-Forwarded-Uri");
        assert_ne!(hiding.send().status, 200);
        let seen = self.upstream.ask("/seen").to_string();
        assert_eq!(seen.to_lowercase().matches("ogin").count(), 2, "{seen}");

        let unlimited = Call::get(self.port, "/other").header("RateLimit", "\"forged\"").send();
        assert_eq!((unlimited.status, unlimited.header("ratelimit")), (200, None));
        assert!(!unlimited.text.contains("{http."), "a placeholder reached the app: {unlimited:?}");
        let forged = ["Forwarded", "X-Forwarded-Host", "X-Original-URL", "X-Real-IP"];
        let call =
            forged.iter().fold(Call::get(self.port, "/"), |call, it| call.header(it, "forged"));
        let echo = call.send().text;
        assert!(!echo.contains("forged"), "{echo}");
        Call::get(self.port, "/search?user=a&user=b").send().problem(400);
        assert_eq!(Call::get(self.port, "/other?status=403").send().status, 403);
        Call::get(self.port, "/closed").send().problem(503);
        first.header("ratelimit").map(str::to_owned)
    }
}
