//! Without the `metering` feature no rule with a `cost_body` can be built, so there is never a meter.

use std::convert::Infallible;

use super::{ByteCount, Cost};
use crate::http::Headers;
use crate::rules::Rule;

pub(crate) struct Meter(Infallible);

impl Meter {
    pub(crate) fn new(_: &dyn Headers) -> Self {
        unreachable!("no rule has a cost_body")
    }

    pub(crate) fn count_request(&mut self) -> ByteCount {
        match self.0 {}
    }

    pub(crate) fn begin<'a>(&mut self, _: impl Iterator<Item = &'a Rule>, _: &dyn Headers) {}

    pub(crate) fn read(&mut self, _: &[u8]) {}

    pub(crate) fn is_done(&mut self) -> bool {
        match self.0 {}
    }

    pub(crate) fn cost(&mut self, _: &Rule, _: bool) -> Cost {
        match self.0 {}
    }
}
