//! One thread's cached reference to the configuration.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Config, Server};

/// A configuration, and what this thread has made for it. A request keeps one from start to end.
pub(crate) struct ThreadConfig<T> {
    pub(crate) config: Arc<Config>,
    pub(crate) local: T,
}

/// Hands the configuration to requests without touching a count that threads share.
pub(crate) struct ConfigCache<T> {
    loaded: RefCell<Rc<ThreadConfig<T>>>,
    prepare: fn(&Config) -> T,
}

impl<T> ConfigCache<T> {
    pub(crate) fn new(server: &Server, prepare: fn(&Config) -> T) -> Self {
        let config = server.config.load_full();
        Self { loaded: Rc::new(ThreadConfig { local: prepare(&config), config }).into(), prepare }
    }

    pub(crate) fn get(&self, server: &Server) -> Rc<ThreadConfig<T>> {
        if !Arc::ptr_eq(&self.loaded.borrow().config, &server.config.load()) {
            self.loaded.swap(&Self::new(server, self.prepare).loaded);
        }
        Rc::clone(&self.loaded.borrow())
    }
}
