//! A key, and limits, that a function of the application's gives for one request.

#![cfg_attr(not(any(feature = "tower", feature = "actix")), allow(dead_code))]

use std::error::Error;

use crate::{Key, Policy};

pub(super) type BoxError = Box<dyn Error + Send + Sync>;

/// What the function has made of a request.
pub(crate) enum Supplied {
    /// The rule's own limits apply to it.
    Key(Key),
    Policy(Key, Policy),
    /// Its quota is 0.
    Zero(Key),
    Unlimited(Key),
    Failed(BoxError),
}

impl Supplied {
    pub(super) fn key(&self) -> Option<&Key> {
        match self {
            Self::Key(key) | Self::Policy(key, _) | Self::Zero(key) | Self::Unlimited(key) => {
                Some(key)
            }
            Self::Failed(_) => None,
        }
    }

    pub(super) fn failure(&self) -> Option<&dyn Error> {
        let Self::Failed(error) = self else { return None };
        Some(&**error)
    }
}
