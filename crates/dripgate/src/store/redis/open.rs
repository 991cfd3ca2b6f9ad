//! Opens connections: with the login of the moment, and under a name that the certificate holds.

use std::net::{IpAddr, SocketAddr};

use redis::io::AsyncDNSResolver;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, RedisConnectionInfo,
    RedisError, RedisFuture,
};

use super::connect::{Connection, describe, lacks_permission, needs_password, unavailable};
use super::settings::{Address, Settings};
use crate::error::{Error, Result};

pub(super) fn client(info: ConnectionInfo) -> Result<Client> {
    // Without a default, rustls panics if the application has compiled in a second provider.
    #[cfg(feature = "redis-tls")]
    if matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
        let _already_chosen = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    let tcp = info.tcp_settings().clone().set_nodelay(true);
    // Some proxies hang up on the CLIENT command that would name the library.
    let settings = info.redis_settings().clone().set_skip_set_lib_name();
    Client::open(info.set_tcp_settings(tcp).set_redis_settings(settings))
        .map_err(|error| Error::invalid(error.to_string()))
}

impl Connection {
    /// To a data node. Has no timeout of its own.
    pub(super) async fn to_node(settings: &Settings, address: &Address) -> Result<Self> {
        Self::open(settings.for_node(address).await?, &settings.entry.addresses()).await
    }

    /// To a data node in RESP3, which lets it subscribe and still send commands. `news` is notified of
    /// each message, and of the connection's end.
    #[cfg(feature = "http")]
    pub(super) async fn listening(
        settings: &Settings,
        address: &Address,
        news: std::sync::Arc<tokio::sync::Notify>,
    ) -> Result<Self> {
        let info = settings.for_node(address).await?;
        let resp3 = info.redis_settings().clone().set_protocol(redis::ProtocolVersion::RESP3);
        let config = AsyncConnectionConfig::new().set_push_sender(move |_| {
            news.notify_one();
            Ok::<_, ()>(())
        });
        Self::open_with(info.set_redis_settings(resp3), &settings.entry.addresses(), config).await
    }

    pub(super) async fn open(info: ConnectionInfo, named_in_url: &[Address]) -> Result<Self> {
        Self::open_with(info, named_in_url, AsyncConnectionConfig::new()).await
    }

    /// Sentinels and Clusters announce IP addresses, which a certificate seldom holds. So it may
    /// instead be valid for a host in `named_in_url`.
    async fn open_with(
        info: ConnectionInfo,
        named_in_url: &[Address],
        config: AsyncConnectionConfig,
    ) -> Result<Self> {
        let address = Address::of(&info);
        let config = config.set_connection_timeout(None).set_response_timeout(None);
        let direct = client(info.clone())?;
        let mut opened = direct.get_multiplexed_async_connection_with_config(&config).await;
        for (renamed, ip) in named_in_url.iter().filter_map(|name| under_name(&info, name)) {
            if !opened.as_ref().is_err_and(|it| it.to_string().contains("not valid for name")) {
                break;
            }
            let config = config.clone().set_dns_resolver(ResolvesTo(ip));
            opened = client(renamed)?.get_multiplexed_async_connection_with_config(&config).await;
        }
        let failure = |error| describe_failure_to_open(&address, info.redis_settings(), &error);
        Ok(Self::new(opened.map_err(failure)?, address))
    }
}

/// The settings with the host of `name`, and the IP address that it replaces. `None` unless they are
/// for TLS to an IP address, and `name` has a host name.
fn under_name(info: &ConnectionInfo, name: &Address) -> Option<(ConnectionInfo, IpAddr)> {
    let mut addr = info.addr().clone();
    let (ConnectionAddr::TcpTls { host, .. }, Address::Tcp(name, _)) = (&mut addr, name) else {
        return None;
    };
    let ip = std::mem::replace(host, name.clone()).parse().ok()?;
    name.parse::<IpAddr>().is_err().then(|| (info.clone().set_addr(addr), ip))
}

/// The `redis` crate checks a certificate against the name that it looks up.
struct ResolvesTo(IpAddr);

impl AsyncDNSResolver for ResolvesTo {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once((self.0, port).into())) as Box<_>) })
    }
}

/// Tells wrong settings from an outage. The `redis` crate gives these causes only as text.
fn describe_failure_to_open(
    address: &Address,
    login: &RedisConnectionInfo,
    error: &RedisError,
) -> Error {
    let (text, database) = (error.to_string(), login.db());
    if text.contains("invalid peer certificate") {
        return Error::invalid(format!(
            "Redis at {address} is not trusted: {text}; a private authority goes in ca_cert"
        ));
    }
    if error.kind() == ErrorKind::InvalidClientConfig {
        return Error::invalid(format!(
            "the settings for Redis at {address} are not valid: {text}"
        ));
    }
    // Redis goes on to repeat the command's arguments, and with them the password.
    if text.contains("unknown command") && login.protocol().supports_resp3()
        || error.kind() == ErrorKind::RESP3NotSupported
    {
        return Error::invalid(format!(
            "Redis at {address} does not speak RESP3; remove protocol=resp3"
        ));
    }
    if text.contains("max number of clients") {
        return unavailable(address, "it has as many clients as it allows");
    }
    if error.code() == Some("ERR")
        && login.password().is_some_and(|it| text.contains(it))
        && login.protocol().supports_resp3()
    {
        return unavailable(address, "it refuses the login, in words that hold the password");
    }
    match error.detail().filter(|_| text.contains("refused to switch database")) {
        Some(why) if why.contains("permissions") => lacks_permission(address, "+select"),
        Some(why) if why.contains("Authentication required") => needs_password(address),
        Some(why) if why.contains("out of range") || why.contains("cluster mode") => {
            Error::invalid(format!("Redis at {address} has no database {database}: {why}"))
        }
        _ => describe(address, error),
    }
}
