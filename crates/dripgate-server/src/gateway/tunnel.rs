//! A WebSocket, once both sides have agreed to it.

use std::pin::pin;
use std::time::Duration;

use dripgate::http::Verdict;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

/// How long one side may go on after the other has closed.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Tunnel {
    pub(super) downstream: OnUpgrade,
    pub(super) upstream: OnUpgrade,
}

impl Tunnel {
    /// Relays both ways. The verdict ends when the upstream closes, before the client is told.
    pub(super) async fn run(self, mut verdict: Option<Verdict>) {
        let Ok((client, upstream)) = tokio::try_join!(self.downstream, self.upstream) else {
            return;
        };
        let (from_client, mut to_client) = io::split(TokioIo::new(client));
        let (from_upstream, mut to_upstream) = io::split(TokioIo::new(upstream));
        // Messages are not read, so the estimate goes by the bytes in both directions.
        let count = verdict.as_mut().and_then(Verdict::count_request);
        let add = |bytes: &[u8]| count.iter().for_each(|count| count.add(bytes.len()));
        let [mut from_client, mut from_upstream] =
            [from_client, from_upstream].map(|reader| InspectReader::new(reader, add));
        // However one side ends, all that the other can be told is that it has.
        let mut inward = pin!(async {
            let _ = io::copy(&mut from_client, &mut to_upstream).await;
            let _ = to_upstream.shutdown().await;
        });
        let mut outward = pin!(async {
            let _ = io::copy(&mut from_upstream, &mut to_client).await;
            if let Some(verdict) = verdict {
                verdict.end().await;
            }
            let _ = to_client.shutdown().await;
        });
        let _ = tokio::select! {
            () = &mut inward => timeout(HALF_CLOSE_TIMEOUT, outward).await,
            () = &mut outward => timeout(HALF_CLOSE_TIMEOUT, inward).await,
        };
    }
}
