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
    prepare: Box<dyn Fn(&Config) -> T>,
}

impl<T: 'static> ConfigCache<T> {
    pub(crate) fn new(server: &Arc<Server>, prepare: impl Fn(&Config) -> T + 'static) -> Rc<Self> {
        let mut reloads = server.reloaded.subscribe();
        let cache = Rc::new(Self {
            loaded: Self::load(server, &prepare).into(),
            prepare: Box::new(prepare),
        });
        // Otherwise an idle thread would keep the old configuration, which polls its `jwks_url`.
        let (refreshed, server) = (Rc::clone(&cache), Arc::clone(server));
        tokio::task::spawn_local(async move {
            while reloads.changed().await.is_ok() {
                refreshed.get(&server);
            }
        });
        cache
    }

    pub(crate) fn get(&self, server: &Server) -> Rc<ThreadConfig<T>> {
        if !Arc::ptr_eq(&self.loaded.borrow().config, &server.config.load()) {
            self.loaded.replace(Self::load(server, &self.prepare));
        }
        Rc::clone(&self.loaded.borrow())
    }

    fn load(server: &Server, prepare: impl Fn(&Config) -> T) -> Rc<ThreadConfig<T>> {
        let config = server.config.load_full();
        Rc::new(ThreadConfig { local: prepare(&config), config })
    }
}
