//! A server that Dripgate calls: an upstream, or the publisher of a key set.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::HOST;
use http::uri::Authority;
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::dial::dial;
use super::tls;
use crate::files::Files;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Stream = TokioIo<Either<TcpStream, Box<TlsStream<TcpStream>>>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

pub(crate) struct Origin {
    url: Uri,
    host_header: HeaderValue,
    host: ServerName<'static>,
    port: u16,
    tls: Option<ClientConfig>,
}

impl Origin {
    /// Errors never quote `url`, which may hold a password.
    pub(crate) fn new(url: &str, ca_file: Option<&Path>, files: &mut Files) -> Result<Self> {
        const EXPECTED: &str = "expected a URL such as http://127.0.0.1:3000";
        let url: Uri = url.trim().parse().context(EXPECTED)?;
        let (tls, default_port) = match url.scheme_str() {
            Some("http") => (None, 80),
            Some("https") => (Some(tls::client_config(ca_file, files)?), 443),
            _ => bail!("{EXPECTED}, beginning with http:// or https://"),
        };
        let authority = url.authority().map(Authority::as_str).context(EXPECTED)?;
        ensure!(!authority.contains('@'), "the URL cannot hold a user or a password");
        let host = url.host().context(EXPECTED)?;
        let port = match authority[host.len()..].strip_prefix(':') {
            Some(port) => port.parse().context("the URL's port is not a number up to 65535")?,
            None => default_port,
        };
        let host = host.trim_matches(['[', ']']).to_owned().try_into().context(EXPECTED)?;
        Ok(Self { host_header: authority.try_into()?, url, host, port, tls })
    }

    pub(crate) fn url(&self) -> &Uri {
        &self.url
    }

    pub(crate) fn host_header(&self) -> &HeaderValue {
        &self.host_header
    }

    /// Whether the host is a name, which may come to mean another address.
    pub(crate) fn can_move(&self) -> bool {
        matches!(self.host, ServerName::DnsName(_))
    }

    /// Looks the host up afresh, so that a name that moves is followed.
    pub(crate) async fn connect(&self, protocol: Protocol) -> io::Result<Stream> {
        let connect = async {
            let host = self.host.to_str();
            let stream = dial(tokio::net::lookup_host((&*host, self.port)).await?).await?;
            stream.set_nodelay(true)?;
            super::detect_stalls(&SockRef::from(&stream))?;
            let Some(mut config) = self.tls.clone() else { return Ok(Either::Left(stream)) };
            config.alpn_protocols = vec![match protocol {
                Protocol::Http1 => b"http/1.1".to_vec(),
                Protocol::Http2 => b"h2".to_vec(),
            }];
            let handshake = TlsConnector::from(Arc::new(config)).connect(self.host.clone(), stream);
            handshake.await.map(|stream| Either::Right(Box::new(stream)))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await?.map(TokioIo::new)
    }

    /// One HTTP call, on a connection of its own.
    pub(crate) async fn fetch(
        &self,
        mut request: Request<String>,
        max_body_bytes: usize,
    ) -> Result<(StatusCode, Bytes)> {
        let stream = self.connect(Protocol::Http1).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        request.headers_mut().insert(HOST, self.host_header().clone());
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, max_body_bytes).collect().await.map_err(|it| anyhow!(it))?;
        Ok((head.status, body.to_bytes()))
    }
}

/// Stricter than a URI's authority, which may hold a user, commas and escapes.
pub(crate) fn is_host(host: &[u8]) -> bool {
    !host.is_empty()
        && host.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(byte))
}

/// Leaves out the path and the query, which may hold a secret.
impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let authority = self.url.authority().map_or("", Authority::as_str);
        write!(formatter, "{}://{authority}", self.url.scheme_str().unwrap_or_default())
    }
}
