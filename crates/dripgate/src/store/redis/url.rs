//! Reads a Redis URL. Any part of a mistyped URL may be a password, so no error repeats one.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use redis::{ConnectionInfo, IntoConnectionInfo};

use super::credentials::Login;
use super::settings::{Address, Entry};
use crate::error::{Error, Result};

const TLS_FILES: [&str; 3] = ["ca_cert", "client_cert", "client_key"];
const SENTINEL_OPTIONS: [&str; 3] = ["sentinel_username", "sentinel_password", "sentinel_tls"];
const UNIX_OPTIONS: [&str; 4] = ["user", "pass", "db", "protocol"];
const SENTINEL_PORT: u16 = 26379;

fn wrong(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the Redis URL is not valid: {why}"))
}

fn malformed(why: impl std::fmt::Display) -> Error {
    wrong(format!("{why} (in a password, write / ? # % as %2F %3F %23 %25)"))
}

/// The way in, and the settings for data nodes.
pub(super) fn parse(url: &str) -> Result<(Entry, ConnectionInfo)> {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
    let (tls, is_sentinel) = match scheme.to_ascii_lowercase().as_str() {
        "redis" | "valkey" => (false, false),
        "rediss" | "valkeys" => (true, false),
        "redis+sentinel" | "valkey+sentinel" => (false, true),
        "rediss+sentinel" | "valkeys+sentinel" => (true, true),
        "unix" | "redis+unix" | "valkey+unix" => {
            // The `redis` crate would pass over a misspelled option.
            options(rest.split_once('?').unwrap_or_default().1, &UNIX_OPTIONS)?;
            let info = url.trim().into_connection_info().map_err(malformed)?;
            return Ok((Entry::Seeds(vec![Address::of(&info)]), info));
        }
        _ => {
            let schemes = "redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix://";
            return Err(wrong(format!("it must start with {schemes}")));
        }
    };
    let parts = Parts::split(rest, is_sentinel)?;
    if !is_sentinel {
        let seeds = parts.hosts().map(|host| parts.node(tls, parts.credentials, host, parts.path));
        let seeds = seeds.collect::<Result<Vec<_>>>()?;
        return Ok((Entry::Seeds(seeds.iter().map(Address::of).collect()), seeds[0].clone()));
    }

    let (service, database) = parts.path.split_once('/').unwrap_or((parts.path, ""));
    if service.is_empty() {
        return Err(wrong(
            "it lacks the service's name, as in redis+sentinel://host:26379/mymaster",
        ));
    }
    let sentinel_tls = parts.options.get("sentinel_tls").map_or(Ok(tls), |text| text.parse());
    let sentinel_tls = sentinel_tls.map_err(|_| wrong("sentinel_tls must be true or false"))?;
    let sentinels = parts.hosts().map(|host| parts.sentinel(sentinel_tls, host));
    let entry = Entry::Sentinels {
        sentinels: sentinels.collect::<Result<_>>()?,
        service: decoded(service),
    };
    Ok((entry, parts.node(tls, parts.credentials, "localhost", database)?))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn options<'a>(query: &'a str, known: &[&str]) -> Result<HashMap<&'a str, String>> {
    let read = |option: &'a str| {
        let pair = option.split_once('=').filter(|(name, _)| known.contains(name));
        pair.map(|(name, value)| (name, decoded(value)))
            .ok_or_else(|| malformed(format!("its options can be only {}", known.join(", "))))
    };
    query.split('&').filter(|option| !option.is_empty()).map(read).collect()
}

/// A URL after its scheme. The `redis` crate takes one host, so each is handed to it alone.
struct Parts<'a> {
    /// Up to and with the `@`.
    credentials: &'a str,
    hosts: &'a str,
    path: &'a str,
    options: HashMap<&'a str, String>,
    insecure: bool,
}

impl<'a> Parts<'a> {
    fn split(text: &'a str, is_sentinel: bool) -> Result<Self> {
        let (text, insecure) = text.strip_suffix("#insecure").map_or((text, false), |t| (t, true));
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        if text.contains("://") {
            return Err(wrong("write the scheme once, as in redis://a:6379,b:6379"));
        }
        let (authority, path) = text.split_once('/').unwrap_or((text, ""));
        if text.contains('#') || query.contains('#') || path.contains('@') {
            return Err(malformed("it has a stray # or /"));
        }
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));

        let mut known = [&["protocol"][..], &TLS_FILES].concat();
        known.extend(SENTINEL_OPTIONS.iter().filter(|_| is_sentinel));
        Ok(Self { credentials, hosts, path, options: options(query, &known)?, insecure })
    }

    fn hosts(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.hosts.split(',').map(str::trim)
    }

    fn node(&self, tls: bool, credentials: &str, host: &str, db: &str) -> Result<ConnectionInfo> {
        if tls && !cfg!(feature = "redis-tls") {
            return Err(wrong("TLS needs the `redis-tls` feature of the dripgate crate"));
        }
        let scheme = if tls { "rediss" } else { "redis" };
        let protocol = self.options.get("protocol").map_or("resp2", String::as_str);
        let fragment = if tls && self.insecure { "#insecure" } else { "" };
        let url = format!("{scheme}://{credentials}{host}/{db}?protocol={protocol}{fragment}");
        let info = url.into_connection_info();
        let info = info.map_err(|_| malformed("check its hosts, ports, database and protocol"))?;
        #[cfg(feature = "redis-tls")]
        if tls {
            return self.with_certificates(info);
        }
        if self.lacks_tls_for_files() {
            return Err(wrong("it names a certificate, but its scheme is not rediss"));
        }
        Ok(info)
    }

    fn lacks_tls_for_files(&self) -> bool {
        TLS_FILES.iter().any(|name| self.options.contains_key(name))
            && !self.options.contains_key("sentinel_tls")
    }

    fn sentinel(&self, tls: bool, host: &str) -> Result<ConnectionInfo> {
        let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let host = if has_port { host.to_owned() } else { format!("{host}:{SENTINEL_PORT}") };
        let username = self.options.get("sentinel_username").cloned();
        let password = self.options.get("sentinel_password").cloned();
        Ok(Login { username, password }.put_in(self.node(tls, "", &host, "")?))
    }

    #[cfg(feature = "redis-tls")]
    fn with_certificates(&self, info: ConnectionInfo) -> Result<ConnectionInfo> {
        let [root_cert, client_cert, client_key] = TLS_FILES.map(|name| {
            let contents = self.options.get(name).map(std::fs::read).transpose();
            contents.map_err(|error| wrong(format!("its {name} file cannot be read: {error}")))
        });
        let client_tls = match (client_cert?, client_key?) {
            (Some(client_cert), Some(client_key)) => {
                Some(redis::ClientTlsConfig { client_cert, client_key })
            }
            (None, None) => None,
            _ => return Err(wrong("client_cert and client_key go together")),
        };
        let certificates = redis::TlsCertificates { client_tls, root_cert: root_cert? };
        let client = redis::Client::build_with_tls(info, certificates).map_err(wrong)?;
        Ok(client.get_connection_info().clone())
    }
}

#[cfg(test)]
mod tests {
    use redis::ConnectionAddr;

    use super::*;

    #[test]
    fn a_sentinel_url_keeps_both_logins_apart() {
        let url = "redis+sentinel://app:p%40ss@s1,[::1]:5000/my%20service/3?sentinel_password=a+b";
        let Ok((Entry::Sentinels { sentinels, service }, data)) = parse(url) else { panic!() };
        assert_eq!(service, "my service");
        assert_eq!(*sentinels[0].addr(), ConnectionAddr::Tcp("s1".into(), 26379));
        assert_eq!(*sentinels[1].addr(), ConnectionAddr::Tcp("::1".into(), 5000));
        assert_eq!(sentinels[1].redis_settings().password(), Some("a+b"));
        let login = data.redis_settings();
        assert_eq!(
            (login.username(), login.password(), login.db()),
            (Some("app"), Some("p@ss"), 3)
        );
    }

    #[test]
    fn a_wrong_url_is_refused_without_its_password() {
        for url in [
            "",
            "hunter2@localhost:6379",
            "http://:hunter2@localhost",
            "redis://:hunter2@",
            "redis://:hunter2@a,,b",
            "redis://:hunter2@a,redis://:hunter2@b",
            "redis://:hunter2@localhost:99999",
            "redis://:hunter2@localhost/zero",
            "redis://user:12/hunter2@localhost",
            "redis://user:12?hunter2@localhost",
            "redis://user:12#hunter2@localhost",
            "redis://localhost?password=hunter2",
            "redis://:hunter2@localhost?ca_cert=ca.pem",
            "redis+sentinel://:hunter2@localhost",
            "unix:///run/redis.sock?pass=hunter2&database=3",
        ] {
            let Err(error) = parse(url) else { panic!("{url} was accepted") };
            assert!(error.is_invalid() && !error.to_string().contains("hunter2"), "{error}");
        }
    }
}
