//! An HTTP/1.1 client that sends exactly the bytes that it is given.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;
use socket2::{Domain, Socket, Type};

#[derive(Clone)]
pub struct Call {
    source: Option<[u8; 4]>,
    port: u16,
    method: String,
    target: String,
    headers: Vec<(String, String)>,
    body: String,
}

impl Call {
    pub fn get(port: u16, target: &str) -> Self {
        let (method, target) = ("GET".into(), target.into());
        Self { source: None, port, method, target, headers: vec![], body: "".into() }
    }

    /// Sends it as another client, from another loopback address.
    pub fn from(self, address: [u8; 4]) -> Self {
        Self { source: Some(address), ..self }
    }

    pub fn method(self, method: &str) -> Self {
        Self { method: method.into(), ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn bearer(self, token: &str) -> Self {
        self.header("Authorization", &format!("Bearer {token}"))
    }

    pub fn body(self, body: impl Into<String>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub fn to_text(&self) -> String {
        let has = |wanted| self.headers.iter().any(|(name, _)| name == wanted);
        let mut text = format!("{} {} HTTP/1.1\r\n", self.method, self.target);
        if !has("Host") {
            text += &format!("Host: 127.0.0.1:{}\r\n", self.port);
        }
        if !self.body.is_empty() && !has("Content-Length") && !has("Transfer-Encoding") {
            text += &format!("Content-Length: {}\r\n", self.body.len());
        }
        for (name, value) in &self.headers {
            text += &format!("{name}: {value}\r\n");
        }
        text + "\r\n" + &self.body
    }

    /// Sends the request on a new connection, and leaves the reply unread.
    pub fn begin(&self) -> Wire {
        let mut wire =
            self.source.map_or_else(|| Wire::to(self.port), |it| Wire::from(it, self.port));
        wire.write(self.to_text());
        wire
    }

    pub fn send(&self) -> Reply {
        self.begin().reply()
    }

    pub fn statuses<const N: usize>(&self) -> [u16; N] {
        std::array::from_fn(|_| self.send().status)
    }
}

pub struct Wire(pub BufReader<TcpStream>);

impl Wire {
    pub fn to(port: u16) -> Self {
        Self::over(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    /// Connects as another client, from another loopback address.
    pub fn from(address: [u8; 4], port: u16) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((address, 0)).into()).unwrap();
        socket.connect(&SocketAddr::from(([127, 0, 0, 1], port)).into()).unwrap();
        Self::over(socket.into())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn exchange(&mut self, call: &Call) -> Reply {
        self.write(call.to_text());
        self.reply()
    }

    fn line(&mut self) -> String {
        let mut line = Vec::new();
        assert!(self.0.read_until(b'\n', &mut line).unwrap() > 0, "the connection closed");
        // The test upstream writes a header's text in Latin-1.
        String::from_utf8_lossy(&line).trim_end().to_owned()
    }

    fn text(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    pub fn head(&mut self) -> Reply {
        let status = self.line()[9..12].parse().unwrap();
        let headers = std::iter::from_fn(|| {
            let line = self.line();
            let (name, value) = line.split_once(':')?;
            Some((name.to_lowercase(), value.trim().to_owned()))
        });
        Reply { status, headers: headers.collect(), text: String::new() }
    }

    /// For a test that plays the upstream.
    pub fn skip_request_head(&mut self) {
        while !self.line().is_empty() {}
    }

    /// The next piece of a chunked body; the last is empty.
    pub fn chunk(&mut self) -> String {
        let length = usize::from_str_radix(&self.line(), 16).unwrap();
        let chunk = self.text(length);
        self.line();
        chunk
    }

    pub fn reply(&mut self) -> Reply {
        let head = self.head();
        let text = match (head.header("content-length"), head.header("transfer-encoding")) {
            (Some(length), _) => self.text(length.parse().unwrap()),
            (_, Some(_)) => {
                std::iter::repeat_with(|| self.chunk()).take_while(|it| !it.is_empty()).collect()
            }
            _ => String::new(),
        };
        Reply { text, ..head }
    }

    /// Reads until the server closes the connection, and counts the bytes.
    pub fn bytes_until_closed(&mut self) -> u64 {
        std::io::copy(&mut self.0, &mut std::io::sink()).unwrap()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub text: String,
}

impl Reply {
    pub fn header(&self, wanted: &str) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Asserts that this is a problem document with this status, and returns it.
    #[track_caller]
    pub fn problem(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"), "{self:?}");
        assert_eq!(self.json()["status"], status);
        self.json()
    }
}
