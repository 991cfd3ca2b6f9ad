//! Sets, removes, lists and imports exceptions, for the API, the commands and the status page.

mod caller;
mod change;
mod list;
mod record;

pub(crate) use change::{Change, ChangeReport, Verb};
use dripgate::exceptions::Exceptions;
use dripgate::rules::Rules;
pub(crate) use list::{IMPORT_PATH, Import, ImportReport, LIST_PATH, Listing, Query};
pub(crate) use record::{Limits, Record, Values, in_words};

use crate::config::OpenStore;
use crate::identity::Identities;

/// What a call on exceptions, buckets or usage is judged by, and where it goes.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) rules: &'a Rules,
    pub(crate) identities: &'a Identities,
    pub(crate) store: &'a OpenStore,
}

impl Context<'_> {
    fn exceptions(&self) -> &Exceptions {
        self.store.limiter.exceptions()
    }

    fn note_on_store(&self) -> Option<String> {
        let note = "exceptions are in this server's memory, so a restart loses them; \
                    --redis keeps them, and shares them";
        (!self.exceptions().are_shared()).then(|| note.to_owned())
    }
}
