//! Connections: accepting them, speaking HTTP on them, and limiting what one client can hold.

mod budget;
mod client;
mod connection;
mod dial;
mod frames;
mod handler;
mod listener;
mod origin;
mod proxy_protocol;
mod request;
mod socket;
mod streams;
mod timer;
pub(crate) mod tls;
mod whole_body;

use std::io;
use std::time::Duration;

pub(crate) use budget::Amounts;
pub(crate) use client::Client;
pub(crate) use connection::{read_proxy_header, serve};
pub(crate) use handler::Handler;
pub(crate) use listener::{Accepted, Listener, parse_address, reachable};
pub(crate) use origin::{CONNECT_TIMEOUT, Origin, Protocol, is_host};
pub(crate) use request::RequestBody;
pub(crate) use socket::InterimSender;
use socket2::{Socket, TcpKeepalive};
pub(crate) use whole_body::Unread;

/// The most bytes in the request line and headers of one request or response.
pub(crate) const MAX_HEAD_BYTES: usize = 64 * 1024;
/// The most bytes of a body that wait in memory for one connection or stream.
pub(crate) const MAX_BUFFER_BYTES: usize = 128 * 1024;
/// The most bytes of request bodies that an HTTP/2 client may send ahead, on all its streams.
const RECEIVE_WINDOW_BYTES: usize = 1024 * 1024;
/// The most that rustls keeps of an unfinished handshake, or for a client that is not reading.
const TLS_BUFFER_BYTES: usize = 64 * 1024;

/// Makes a socket tell a slow peer from one that has stalled or vanished.
fn detect_stalls(socket: &Socket) -> io::Result<()> {
    // Otherwise a steady reader shows no progress until megabytes of the send buffer have drained.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(64 * 1024)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

/// How long the server waits for the other side.
#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Timeouts")]
pub(crate) struct Timeouts {
    /// How long a client may stall while it sends a request or reads a response
    #[arg(long = "client-timeout", env = "DRIPGATE_CLIENT_TIMEOUT", default_value = "30s")]
    #[arg(value_name = "TIME", value_parser = dripgate::parse_period)]
    pub(crate) client: Duration,

    /// How long a connection stays open between requests
    #[arg(long = "idle-timeout", env = "DRIPGATE_IDLE_TIMEOUT", default_value = "620s")]
    #[arg(value_name = "TIME", value_parser = dripgate::parse_period)]
    pub(crate) idle: Duration,

    /// How long an upstream may take to begin its response
    #[arg(long = "upstream-timeout", env = "DRIPGATE_UPSTREAM_TIMEOUT", default_value = "60s")]
    #[arg(id = "upstream_timeout", value_name = "TIME", value_parser = dripgate::parse_period)]
    pub(crate) upstream: Duration,
}
