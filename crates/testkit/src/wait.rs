use std::net::{Ipv4Addr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a loaded machine: only a broken test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `holds` is true. Panics, naming `what`, after a minute.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until something accepts connections on this loopback port.
#[track_caller]
pub fn wait_for_port(port: u16) {
    wait_until(&format!("port {port} accepts connections"), || is_listening(port));
}

pub(crate) fn is_listening(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
}
