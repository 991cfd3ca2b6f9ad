//! The informational responses of an HTTP/1 upstream (RFC 9110, section 15.2).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::{HeaderMap, Request, StatusCode};
use tokio::sync::Notify;

use super::headers;
use crate::net::InterimSender;
use crate::upstream::{Consent, Upload};

/// An upstream need not know of `Expect`. This is how long curl waits for one, too.
const MAX_WAIT_FOR_CONTINUE: Duration = Duration::from_secs(1);

/// Passes them on for as long as it lives, so that none can follow the final response.
pub(super) struct Interim {
    client: InterimSender,
    may_continue: Option<Arc<Notify>>,
    awaits_continue: AtomicBool,
}

impl Interim {
    pub(super) fn new(
        request: &mut Request<Upload>,
        client: InterimSender,
        expects_continue: bool,
    ) -> Arc<Self> {
        let may_continue = expects_continue.then(Arc::<Notify>::default);
        if let Some(may_continue) = may_continue.clone() {
            headers::restore_expect(request.headers_mut());
            // hyper tells the client to continue when its body is first read.
            request.body_mut().hold_until(async move {
                let _ = tokio::time::timeout(MAX_WAIT_FOR_CONTINUE, may_continue.notified()).await;
            });
        }
        Arc::new(Self { client, may_continue, awaits_continue: expects_continue.into() })
    }

    pub(super) fn listen(self: &Arc<Self>, request: &mut Request<Upload>) {
        let listening = Arc::downgrade(self);
        hyper::ext::on_informational(request, move |response| {
            if let Some(interim) = listening.upgrade() {
                interim.receive(response.status(), response.headers());
            }
        });
    }

    /// What a final response with this status says of the request's body.
    pub(super) fn consent(&self, status: StatusCode) -> Consent {
        if !self.awaits_continue.load(Relaxed) {
            Consent::Given
        } else if status.is_success() {
            // It may know nothing of `Expect`, and answer while it reads.
            Consent::Unclear
        } else {
            Consent::Refused
        }
    }

    fn receive(&self, status: StatusCode, fields: &HeaderMap) {
        if status == StatusCode::CONTINUE {
            self.awaits_continue.store(false, Relaxed);
            return self.may_continue.iter().for_each(|it| it.notify_one());
        }
        let mut fields = fields.clone();
        headers::prepare_response(&mut fields);
        let reason = status.canonical_reason().unwrap_or_default();
        let mut message = format!("HTTP/1.1 {} {reason}\r\n", status.as_u16()).into_bytes();
        for (name, value) in &fields {
            message.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        message.extend(b"\r\n");
        self.client.send(&message);
    }
}
