//! Connects to whichever address of a name answers first, as RFC 8305 describes.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// How long an address has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) async fn dial(addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let (mut untried, mut attempts) = (addresses.peekable(), JoinSet::new());
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name has no address");
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if untried.peek().is_some() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;
    use crate::net::CONNECT_TIMEOUT;

    fn bound() -> (SocketAddr, TcpSocket) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        (socket.local_addr().unwrap(), socket)
    }

    #[tokio::test]
    async fn a_silent_or_closed_address_gives_way_to_the_next() {
        let ((silent, socket), (closed, _unused)) = (bound(), bound());
        // With its queue full, a listener ignores whoever else connects.
        let _full = (socket.listen(0).unwrap(), TcpStream::connect(silent).await.unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let live = listener.local_addr().unwrap();

        let dialled =
            tokio::time::timeout(CONNECT_TIMEOUT, dial([silent, closed, live].into_iter()));
        assert_eq!(dialled.await.unwrap().unwrap().peer_addr().unwrap(), live);
        let refusal = dial([closed].into_iter()).await.unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
    }
}
