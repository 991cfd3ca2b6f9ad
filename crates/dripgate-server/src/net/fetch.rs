//! One HTTP call, on a connection of its own.

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::header::HOST;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio_util::task::AbortOnDropHandle;

use super::{Origin, Protocol};

impl Origin {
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
