//! A request's cost, as its handler reports it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Reservation;
use crate::charge::telemetry;

/// Where a handler reports what its request really cost, under a limit that has an `estimate`.
///
/// It is an extractor in axum and actix-web, and is in the request's extensions for any other
/// service. Move it into a stream or a task to report from there.
///
/// The charge is settled as the response ends. If nothing has been reported by then, or the caller
/// has hung up, it is settled once every clone is dropped. With no report the estimate stands.
#[derive(Clone, Debug)]
pub struct TrueCost(Arc<Mutex<Report>>);

#[derive(Debug, Default)]
struct Report {
    tokens: Option<u64>,
    /// The charges whose responses are over.
    unsettled: Vec<Reservation>,
}

impl TrueCost {
    #[cfg(any(feature = "tower", feature = "actix"))]
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Reports the whole cost so far, in place of any earlier report.
    pub fn set(&self, tokens: u64) {
        self.0.lock().tokens = Some(tokens);
    }

    pub(super) fn get(&self) -> Option<u64> {
        self.0.lock().tokens
    }

    pub(super) fn settle_when_dropped(&self, hold: Reservation) {
        self.0.lock().unsettled.push(hold);
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let Some(tokens) = self.tokens else { return };
        for hold in self.unsettled.drain(..) {
            hold.limiter.clone().detach(async move {
                hold.settle(tokens).await.unwrap_or_else(|error| telemetry::report_lost(&error));
            });
        }
    }
}
