//! A PROXY header names the same client however it is cut, and none of the bytes after it is lost.

#![no_main]

#[path = "../../crates/dripgate-server/src/net/proxy_protocol.rs"]
mod proxy_protocol;

use std::net::IpAddr;
use std::sync::{LazyLock, Mutex};

use fuzz::cut;
use proxy_protocol::{MAX_HEADER_BYTES, is_start_of_header, read_client};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

/// Follows each input, so that no header waits for more. Its last half is never taken for a header's.
static FILLER: LazyLock<Vec<u8>> =
    LazyLock::new(|| [&[b'x'; 2 * MAX_HEADER_BYTES][..], b"$"].concat());

/// One connection serves every input, since a new one for each would use up the ports.
static CONNECTION: LazyLock<Mutex<(Runtime, TcpStream, TcpStream)>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let balancer = runtime.block_on(TcpStream::connect(listener.local_addr().unwrap())).unwrap();
    balancer.set_nodelay(true).unwrap();
    let server = runtime.block_on(listener.accept()).unwrap().0;
    Mutex::new((runtime, balancer, server))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = read(&[bytes]);
    assert_eq!(read(&cut(bytes)), whole);
    assert!(whole.is_none() || bytes.first_chunk().is_some_and(|it| is_start_of_header(*it)));

    // What a client sends after the balancer's header, or puts in an extension of it.
    let client = IpAddr::from([203, 0, 113, 7]);
    let first = b"PROXY TCP4 203.0.113.7 10.0.0.9 4711 443\r\n".to_vec();
    let mut second = b"\r\n\r\n\0\r\nQUIT\n\x21\x11".to_vec();
    second.extend((15 + bytes.len() as u16).to_be_bytes());
    second.extend([203, 0, 113, 7, 10, 0, 0, 9, 0x12, 0x67, 1, 0xBB, 2]);
    second.extend((bytes.len() as u16).to_be_bytes().iter().chain(bytes));
    for header in [first, second] {
        assert_eq!(read(&[&[&header, bytes].concat()]), Some((client, header.len())));
    }
});

/// The client, and how many bytes were taken for the header.
fn read(pieces: &[&[u8]]) -> Option<(IpAddr, usize)> {
    let (runtime, balancer, server) = &mut *CONNECTION.lock().unwrap();
    let send = async {
        for piece in pieces.iter().chain([&&FILLER[..]]) {
            balancer.write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
    };
    let receive = async {
        let (client, mut rest) = (read_client(server).await.unwrap(), Vec::new());
        while !rest.ends_with(&FILLER[MAX_HEADER_BYTES..]) {
            server.read_buf(&mut rest).await.unwrap();
        }
        let sent = [&pieces.concat()[..], &FILLER].concat();
        Some((client?, sent.strip_suffix(&rest[..]).unwrap().len()))
    };
    runtime.block_on(async { tokio::join!(send, receive).1 })
}
