//! One address takes all that it can, while another goes about its business.
//!
//! The quick tests run these small, against small limits, and the long ones against the defaults.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use testkit::wait_until;

use super::{Dripgate, Launch, Wire};

pub const NEIGHBOUR: [u8; 4] = [127, 0, 0, 2];
const STREAMS: u32 = 128;
const RULES: &str = "
[[rule]]
name = 'once'
match = ['/banned']
limits.main = '1/day'
ban = '1h'
";

/// Answers `/download` with a gigabyte, `/hold` never, and all else at once. It takes thousands of
/// connections.
fn start_upstream() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener).listen(65_535).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = |stream: TcpStream| {
        socket2::SockRef::from(&stream).set_send_buffer_size(64 << 10)?;
        let (mut size, mut is_held) = (0, false);
        for line in BufReader::new(&stream).lines() {
            match line? {
                line if line.starts_with("GET /download") => size = 1 << 30,
                line if line.starts_with("GET /hold") => is_held = true,
                line if line.is_empty() && !is_held => {
                    write!(&stream, "HTTP/1.1 200 OK\r\ncontent-length: {size}\r\n\r\n")?;
                    (0..size >> 16).try_for_each(|_| (&stream).write_all(&[0; 1 << 16]))?;
                }
                _ => {}
            }
        }
        std::io::Result::Ok(())
    };
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::Builder::new().stack_size(256 << 10).spawn(move || serve(stream)).unwrap();
        }
    });
    url
}

pub fn gateway() -> Launch {
    Launch::rules(RULES).listening().args(&["--upstream", &start_upstream()])
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The start of an HTTP/2 connection that has room for one byte of each response.
pub fn preface() -> Vec<u8> {
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(4, 0, 0, &[0, 4, 0, 0, 0, 1])].concat()
}

/// A GET in HPACK.
fn fields(path: &str) -> Vec<u8> {
    [&[0x82, 0x86, 1, 1, b'a', 4, path.len() as u8], path.as_bytes()].concat()
}

pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;

/// The head of an HTTP/2 POST that promises ten bytes.
pub fn unfinished_upload(stream: u32, path: &str) -> Vec<u8> {
    frame(HEADERS, 4, stream, &[&[0x83], &fields(path)[1..], b"\x0f\x0d\x0210"].concat())
}

/// The kind of the next HTTP/2 frame on this stream.
pub fn next_frame(wire: &mut Wire, stream: u32) -> u8 {
    loop {
        let mut head = [0; 9];
        wire.0.read_exact(&mut head).unwrap();
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        wire.0.read_exact(&mut vec![0; length as usize]).unwrap();
        if head[5..] == stream.to_be_bytes() {
            return head[3];
        }
    }
}

pub fn unread_streams(path: &str) -> Vec<u8> {
    let requests = (0..STREAMS).flat_map(|stream| frame(1, 5, 2 * stream + 1, &fields(path)));
    preface().into_iter().chain(requests).collect()
}

pub fn unread_download() -> Vec<u8> {
    b"GET /download HTTP/1.1\r\nHost: a\r\n\r\n".to_vec()
}

/// Its head is as large as one can be without counting against the memory budget.
pub fn unanswered_request() -> Vec<u8> {
    format!("GET /hold HTTP/1.1\r\nHost: a\r\nCookie: {}\r\n\r\n", "x".repeat(7500)).into_bytes()
}

pub fn unfinished_headers() -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nHost: a\r\nCookie: {}", "x".repeat(60_000)).into_bytes()
}

/// Each byte stands for a whole field.
pub fn unfinished_http2_headers() -> Vec<u8> {
    [preface(), frame(1, 0, 1, &[fields("/"), vec![0x90; 1000]].concat())].concat()
}

/// Opens connections that each send `bytes` and then do nothing, until the server has had to take
/// room back. The neighbour must get no error meanwhile. Returns the server's peak memory in MB.
pub fn withstands(server: &Dripgate, connections: usize, bytes: &[u8]) -> u64 {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let is_over = AtomicBool::new(false);
    let mut kept = Wire::from(NEIGHBOUR, server.gateway);
    let mut visit = || {
        assert_eq!(kept.exchange(&server.get("/")).status, 200);
        for (port, call) in
            [(server.gateway, server.get("/")), (server.control, server.control("/healthz"))]
        {
            assert_eq!(Wire::from(NEIGHBOUR, port).exchange(&call).status, 200);
        }
        thread::sleep(Duration::from_millis(10));
    };
    let flood = || {
        let open = |_| {
            let mut stream = TcpStream::connect(("127.0.0.1", server.gateway)).unwrap();
            // The server may close it at any moment.
            let _ = stream.write_all(bytes);
            stream
        };
        let held: Vec<_> = (0..connections).map(open).collect();
        wait_until("the server takes room back", || {
            let metrics = server.metrics();
            ["shed", "refused"].iter().any(|it| metrics.contains(&format!("_{it}_total{{listener")))
        });
        // For the server to work through what it was sent.
        thread::sleep(Duration::from_millis(connections as u64 * 5).min(Duration::from_secs(4)));
        is_over.store(true, Relaxed);
        held
    };
    thread::scope(|scope| {
        let flood = scope.spawn(flood);
        while !is_over.load(Relaxed) && !flood.is_finished() {
            visit();
        }
        let _held = flood.join().unwrap();
        visit();
        server.process.hang_up();
        server.wait_for_log("reloaded rules=", 1);
    });
    assert!(!server.output().contains("Too many open files"), "{}", server.output());
    server.peak_megabytes()
}
