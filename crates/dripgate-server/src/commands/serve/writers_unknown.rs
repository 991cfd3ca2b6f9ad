//! Only Linux tells who is writing a file. Elsewhere a file counts as finished once it is at rest.

use std::path::PathBuf;

use crate::files::Files;

pub(super) struct Writers;

impl Writers {
    pub(super) fn new() -> Self {
        Self
    }

    pub(super) fn watch(&mut self, _: &Files) {}

    pub(super) fn find(&mut self, _: &Files) -> Option<PathBuf> {
        None
    }
}
