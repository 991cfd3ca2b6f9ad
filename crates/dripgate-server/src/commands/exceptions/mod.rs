//! The commands that change and list exceptions.

mod change;
mod list;

pub(super) use change::{Block, Override, Removal, SetTier};
pub(super) use list::{List, fetch};
