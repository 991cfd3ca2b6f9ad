//! The PROXY protocol: a balancer names the client in a header, ahead of the client's own bytes.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

/// A header with a cloud balancer's extensions takes about 100 bytes.
pub(super) const MAX_HEADER_BYTES: usize = 4 * 1024;
/// The protocol's limit for a header in text. The parser enforces it only on one that comes in pieces.
const MAX_TEXT_BYTES: usize = 107;
const STEP_BYTES: usize = 256;
/// The client of a header that names none. With the balancer's own address, whoever sent the bytes
/// that follow would be trusted as a proxy.
const UNNAMED: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// Whether the first bytes of a connection are those of a header, of either version.
pub(super) fn is_start_of_header(start: [u8; 4]) -> bool {
    matches!(&start, b"PROX" | b"\r\n\r\n")
}

/// Takes one header from `stream`, and no byte more. `None` if it begins with anything else.
pub(super) async fn read_client(stream: &mut TcpStream) -> io::Result<Option<IpAddr>> {
    let config = ParseConfig { include_tlvs: false, allow_v1: true, allow_v2: true };
    let mut bytes = Vec::new();
    while bytes.len() < MAX_HEADER_BYTES {
        let taken = bytes.len();
        bytes.resize((taken + STEP_BYTES).min(MAX_HEADER_BYTES), 0);
        match stream.peek(&mut bytes[taken..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            seen => bytes.truncate(taken + seen),
        }
        let (client, end) = match ProxyHeader::parse(&bytes, config) {
            Ok((_, end)) if end > MAX_TEXT_BYTES && bytes.starts_with(b"PROXY") => break,
            Ok((header, end)) => {
                (Some(header.proxied_address().map_or(UNNAMED, |it| it.source.ip())), end)
            }
            Err(Error::BufferTooShort) => (None, bytes.len()),
            Err(_) => break,
        };
        let Some(rest) = bytes.get_mut(taken..end) else { break };
        stream.read_exact(rest).await?;
        if client.is_some() {
            return Ok(client);
        }
    }
    Ok(None)
}
