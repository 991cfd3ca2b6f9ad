//! A charge that the response's head has left open, and what it comes to when the body is over.

use crate::Reservation;
use crate::charge::telemetry;
use crate::http::correction::header_cost;
use crate::http::meter::{Cost, Meter};
use crate::http::{Headers, TrueCost, grpc};
use crate::rules::Rule;

pub(super) struct OpenCharge {
    pub(super) rule: Rule,
    hold: Reservation,
    /// `None` if no response came, or none of a gRPC call's trailers.
    status: Option<u16>,
    stated_cost: Option<u64>,
}

impl OpenCharge {
    pub(super) fn new(rule: &Rule, hold: Reservation, status: Option<u16>) -> Self {
        Self { rule: rule.clone(), hold, status, stated_cost: None }
    }

    pub(super) fn is_metered(&self) -> bool {
        self.rule.cost_body().is_some()
    }

    pub(super) fn awaits_trailers(&self) -> bool {
        self.status.is_none() || self.rule.cost_header().is_some()
    }

    pub(super) fn read_fields(&mut self, fields: &dyn Headers) {
        self.stated_cost = header_cost(&self.rule, fields).or(self.stated_cost);
        self.status = self.status.or_else(|| grpc::status_of(fields));
    }

    /// The charge with its true cost, or with none if it is refunded. `None` if it stays as it is.
    pub(super) fn close(
        self,
        meter: Option<&mut Meter>,
        reported: Option<&TrueCost>,
        is_complete: bool,
    ) -> Option<(Reservation, Option<u64>)> {
        if let Some(reported) = reported.filter(|_| self.rule.0.is_cost_reported) {
            return match (reported.get(), self.status) {
                (Some(cost), _) if is_complete => Some((self.hold, Some(cost))),
                (None, Some(status)) if self.rule.refunds(status) => Some((self.hold, None)),
                // The work may go on in a task, and a caller must gain nothing by hanging up.
                _ => {
                    reported.settle_when_dropped(self.hold);
                    None
                }
            };
        }
        let Some(meter) = meter.filter(|_| self.is_metered()) else {
            let is_refunded = self.status.is_some_and(|status| self.rule.refunds(status));
            return Some((self.hold, if is_refunded { None } else { Some(self.stated_cost?) }));
        };
        let cost = match (meter.cost(&self.rule, is_complete), self.status) {
            (Cost::Exact(cost), _) => Some(cost),
            (_, Some(status)) if self.rule.refunds(status) => None,
            (_, Some(300..)) => return None,
            // Nothing went either way, as with a preflight.
            (Cost::Estimate(0), _) if is_complete => return None,
            (Cost::Estimate(cost), _) => {
                telemetry::count_estimate(&self.rule, is_complete);
                return (cost > self.rule.cost()).then_some((self.hold, Some(cost)));
            }
        };
        Some((self.hold, cost))
    }
}
