//! Reads a small body into memory.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;

use super::RequestBody;

/// Why a body was not read.
pub(crate) enum Unread {
    TooLarge,
    TooSlow,
    Broken,
}

impl RequestBody {
    pub(crate) async fn read_whole(
        mut self,
        max_bytes: usize,
        max_wait: Duration,
    ) -> Result<Bytes, Unread> {
        if self.size_hint().lower() > max_bytes as u64 {
            return Err(Unread::TooLarge);
        }
        tokio::select! {
            biased;
            whole = self.collect_up_to(max_bytes) => whole,
            // In a block, so that no timer is made for a body that came with its headers.
            () = async { tokio::time::sleep(max_wait).await } => Err(Unread::TooSlow),
        }
    }

    async fn collect_up_to(&mut self, max_bytes: usize) -> Result<Bytes, Unread> {
        let mut whole = Vec::new();
        while let Some(frame) = self.frame().await {
            let Ok(piece) = frame.or(Err(Unread::Broken))?.into_data() else { continue };
            if whole.len() + piece.len() > max_bytes {
                return Err(Unread::TooLarge);
            }
            if whole.is_empty() && self.is_end_stream() {
                return Ok(piece);
            }
            whole.extend_from_slice(&piece);
        }
        Ok(whole.into())
    }
}
