use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};

use super::{Outgoing, Pacer, asked_wait, hold_off_if_asked, wait_for_turn};

#[async_trait::async_trait]
impl Middleware for Pacer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let bucket = self.bucket(&Outgoing {
            method: request.method(),
            host: request.url().host_str().unwrap_or_default(),
            path: request.url().path(),
            headers: request.headers(),
        });
        wait_for_turn(&bucket, self.max_wait).await.map_err(Error::middleware)?;
        let response = next.run(request, extensions).await?;
        hold_off_if_asked(&bucket, asked_wait(response.status(), response.headers())).await;
        Ok(response)
    }
}
