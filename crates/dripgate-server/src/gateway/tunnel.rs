//! A WebSocket, once both sides have agreed to it.

use std::pin::pin;
use std::time::Duration;

use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt, ReadHalf, WriteHalf};

/// How long one side may go on after the other has closed.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run(downstream: OnUpgrade, upstream: OnUpgrade) {
    let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) else { return };
    let (from_client, to_client) = io::split(TokioIo::new(downstream));
    let (from_upstream, to_upstream) = io::split(TokioIo::new(upstream));
    let mut inward = pin!(relay(from_client, to_upstream));
    let mut outward = pin!(relay(from_upstream, to_client));
    let remaining = tokio::select! {
        () = &mut inward => outward,
        () = &mut outward => inward,
    };
    let _ = tokio::time::timeout(HALF_CLOSE_TIMEOUT, remaining).await;
}

async fn relay(mut from: ReadHalf<TokioIo<Upgraded>>, mut to: WriteHalf<TokioIo<Upgraded>>) {
    // However one side ends, all that the other can be told is that it has.
    let _ = io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
}
