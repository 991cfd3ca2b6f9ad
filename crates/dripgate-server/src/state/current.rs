//! One thread's hold on the configuration.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Config, Server};

/// A configuration, and what this thread has made for it. A request keeps one from start to end.
pub(crate) struct Loaded<T> {
    pub(crate) config: Arc<Config>,
    pub(crate) local: T,
}

/// Hands the configuration to requests without touching a count that threads share.
pub(crate) struct Current<T> {
    loaded: RefCell<Rc<Loaded<T>>>,
    prepare: fn(&Config) -> T,
}

impl<T> Current<T> {
    pub(crate) fn new(server: &Server, prepare: fn(&Config) -> T) -> Self {
        let config = server.config.load_full();
        Self { loaded: Rc::new(Loaded { local: prepare(&config), config }).into(), prepare }
    }

    pub(crate) fn get(&self, server: &Server) -> Rc<Loaded<T>> {
        if !Arc::ptr_eq(&self.loaded.borrow().config, &server.config.load()) {
            self.loaded.swap(&Self::new(server, self.prepare).loaded);
        }
        Rc::clone(&self.loaded.borrow())
    }
}
