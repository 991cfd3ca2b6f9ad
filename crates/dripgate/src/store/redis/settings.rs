//! Where Redis is, and how to speak to it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo};

use super::credentials::Provider;

/// Holds passwords, so it has no `Debug`.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) entry: Entry,
    /// The credentials, database and TLS settings for every data node.
    pub(super) template: ConnectionInfo,
    /// Without one, each connection keeps the login that its settings hold.
    pub(super) provider: Option<Arc<Provider>>,
    pub(super) prefix: String,
    pub(super) deadline: Duration,
}

/// The servers through which the primaries are found.
#[derive(Clone)]
pub(super) enum Entry {
    /// One standalone server, or some nodes of a Cluster.
    Seeds(Vec<Address>),
    Sentinels {
        sentinels: Vec<ConnectionInfo>,
        service: String,
    },
}

/// A data node. A host name is looked up again for each connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Tcp(String, u16),
    /// The template's own address, such as a Unix socket.
    Template(String),
}

impl Address {
    pub(super) fn of(info: &ConnectionInfo) -> Self {
        match info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Self::Tcp(host.clone(), *port)
            }
            other => Self::Template(other.to_string()),
        }
    }

    /// The node in the details of this one's `MOVED` or `ASK`.
    pub(super) fn redirected_to(&self, details: &str) -> Option<Self> {
        let (host, port) = details.split(' ').nth(1)?.rsplit_once(':')?;
        Some(self.peer(host.trim_matches(['[', ']']), port.parse().ok()?))
    }

    /// A node as this one names it. An empty host means this one's own.
    pub(super) fn peer(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if host.is_empty() => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.into(), port),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{}:{port}", host.escape_debug()),
            Self::Template(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}

impl Settings {
    pub(super) fn node(&self, address: &Address) -> ConnectionInfo {
        let Address::Tcp(host, port) = address.clone() else { return self.template.clone() };
        let addr = match self.template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        };
        self.template.clone().set_addr(addr)
    }

    /// How long connecting, or a question about the topology, may take. Where a call is one round
    /// trip, each of these is several.
    pub(super) fn connect_timeout(&self) -> Duration {
        (4 * self.deadline).clamp(Duration::from_secs(1), Duration::from_secs(10))
    }
}

impl Entry {
    pub(super) fn addresses(&self) -> Vec<Address> {
        match self {
            Self::Seeds(seeds) => seeds.clone(),
            Self::Sentinels { sentinels, .. } => sentinels.iter().map(Address::of).collect(),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = Vec::from_iter(self.addresses().iter().map(Address::to_string));
        f.write_str(&addresses.join(", "))
    }
}
