//! Applies operations to the stored state of buckets. Every store decides through this module: even
//! on Redis, where a script makes the same changes, each answer is worked out here.

mod apply;
mod changed_limits;
pub(crate) mod claim;
pub(crate) mod codec;
mod holder;
mod limit_view;
mod operation;
mod outcome;
mod plain_take;
mod share;
mod state;
mod view;

pub(crate) use apply::{apply, apply_one};
pub(crate) use holder::new_holder;
pub(crate) use operation::{Operation, Step, Turn};
pub use outcome::Refusal;
pub(crate) use outcome::{Outcome, Outcomes, Reading, Source, all_pass};
pub(crate) use plain_take::PlainTake;
pub(crate) use state::BucketState;
pub(crate) use view::{Demand, estimate, forecast};
