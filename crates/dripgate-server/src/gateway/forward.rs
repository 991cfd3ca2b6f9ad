//! Sends an allowed request to its upstream, and brings the response back.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use dripgate::http::{BufferedBody, Verdict};
use http::header::{CONNECTION, HOST};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode, Version};
use hyper::body::Body;
use hyper::upgrade::OnUpgrade;

use super::headers;
use super::interim::Interim;
use super::tunnel::Tunnel;
use crate::net::{Client, RequestBody};
use crate::state::Config;
use crate::upstream::{Consent, Download, Failure, Pool, Upload, Upstream};

/// A client, the upstream for its request, and this thread's connections to the upstream.
pub(super) struct Forwarder<'a> {
    pub(super) client: &'a Client,
    pub(super) upstream: &'a Upstream,
    pub(super) pool: &'a Rc<Pool>,
}

/// An allowed request, as the upstream is to get it.
pub(super) struct Outgoing {
    request: Request<Upload>,
    interim: Option<Arc<Interim>>,
    websocket: Option<OnUpgrade>,
    is_grpc: bool,
    uses_http2: bool,
}

impl Forwarder<'_> {
    pub(super) fn prepare(
        &self,
        mut head: Parts,
        body: BufferedBody<RequestBody>,
        config: &Config,
        verdict: &mut Verdict,
    ) -> Outgoing {
        let is_grpc = headers::is_native_grpc(&head);
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let websocket = upgrade.filter(|_| headers::upgrades_to_websocket(&head.headers));
        let takes_interim = head.version == Version::HTTP_11;
        let expects_continue = !body.is_end_stream() && headers::expects_continue(&head.headers);
        let has_host = headers::prepare_request(&mut head, self.client, config);
        verdict.narrow_request(&mut head.headers);
        if self.upstream.rewrite_host || !has_host {
            head.headers.insert(HOST, self.pool.host_header.clone());
        }
        if websocket.is_some() {
            headers::restore_websocket_upgrade(&mut head.headers);
        }

        let upload = Upload::new(body, self.client.timeouts.client, verdict.count_request());
        let uses_http2 = is_grpc || self.upstream.http2 && websocket.is_none();
        if !uses_http2 {
            headers::frame_for_http1(&mut head, upload.size_hint().exact());
            if verdict.needs_response()
                && websocket.is_none()
                && verdict.outcomes().any(|it| it.rule.cost_header().is_some())
            {
                headers::ask_for_trailers(&mut head.headers);
            }
        }
        let mut request = Request::from_parts(head, upload);
        let client = self.client.interim_sender().filter(|_| takes_interim && !uses_http2);
        let interim = client.map(|it| Interim::new(&mut request, it, expects_continue));
        Outgoing { request, interim, websocket, is_grpc, uses_http2 }
    }

    /// The response, and the WebSocket that it opens, if any.
    pub(super) async fn forward(
        &self,
        outgoing: &mut Outgoing,
    ) -> Result<(Response<Download>, Option<Tunnel>), Failure> {
        let Outgoing { request, interim, websocket, is_grpc, uses_http2 } = outgoing;
        let (progress, interim) = (request.body().progress.clone(), interim.take());
        let response = {
            let mut response = pin!(async {
                if *uses_http2 {
                    return Box::pin(self.send_http2(request)).await;
                }
                let listen = |request: &mut _| interim.iter().for_each(|it| it.listen(request));
                self.pool.send_http1(request, listen).await
            });
            let mut stalled = pin!(progress.stalled(self.client));
            poll_fn(|context| match response.as_mut().poll(context) {
                // A gRPC stream may rightly be quiet for hours, and a call has its own deadline.
                Poll::Pending if !*is_grpc => stalled.as_mut().poll(context).map(Err),
                response => response,
            })
            .await
        };
        let mut response =
            response.map_err(|it| if progress.is_broken() { Failure::BadRequest } else { it })?;
        let consent = interim.map_or(Consent::Given, |it| it.consent(response.status()));
        progress.set_consent(consent);

        if headers::has_transfer_coding(response.headers()) {
            return Err(Failure::UnwantedCoding);
        }
        headers::prepare_response(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let downstream = websocket.take().ok_or(Failure::UnwantedUpgrade)?;
            let upstream = hyper::upgrade::on(&mut response);
            headers::restore_websocket_upgrade(response.headers_mut());
            return Ok((response, Some(Tunnel { downstream, upstream })));
        }
        if consent != Consent::Given {
            // The client may or may not send its body now, so nothing can follow it.
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok((response, None))
    }

    async fn send_http2(
        &self,
        request: &mut Request<Upload>,
    ) -> Result<Response<Download>, Failure> {
        let (mut head, upload) = std::mem::take(request).into_parts();
        let url = self.upstream.origin.url();
        headers::frame_for_http2(&mut head, url).or(Err(Failure::BadRequest))?;
        self.pool.send_http2(Request::from_parts(head, upload)).await
    }
}
