//! One thread's cached reference to the configuration.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch::Receiver;

use super::{Config, Server};

/// A configuration, and what this thread has made for it. A request keeps one from start to end.
pub(crate) struct ThreadConfig<T> {
    pub(crate) config: Arc<Config>,
    pub(crate) local: T,
}

/// Hands the configuration to requests without touching a count that threads share.
pub(crate) struct ConfigCache<T> {
    latest: RefCell<Receiver<Arc<Config>>>,
    loaded: RefCell<Rc<ThreadConfig<T>>>,
    prepare: Box<dyn Fn(&Config) -> T>,
}

impl<T: 'static> ConfigCache<T> {
    pub(crate) fn new(server: &Server, prepare: impl Fn(&Config) -> T + 'static) -> Rc<Self> {
        // The task has its own receiver, or it would keep the cache's borrowed while it waits.
        let (mut latest, mut reloads) = (server.config.subscribe(), server.config.subscribe());
        let loaded = Self::load(&mut latest, &prepare).into();
        let cache = Rc::new(Self { latest: latest.into(), loaded, prepare: Box::new(prepare) });
        // Otherwise an idle thread would keep the old configuration, which polls its `jwks_url`.
        let refreshed = Rc::clone(&cache);
        tokio::task::spawn_local(async move {
            while reloads.changed().await.is_ok() {
                refreshed.get();
            }
        });
        cache
    }

    pub(crate) fn get(&self) -> Rc<ThreadConfig<T>> {
        if self.latest.borrow().has_changed().unwrap_or(false) {
            self.loaded.replace(Self::load(&mut self.latest.borrow_mut(), &self.prepare));
        }
        Rc::clone(&self.loaded.borrow())
    }

    fn load(
        latest: &mut Receiver<Arc<Config>>,
        prepare: impl Fn(&Config) -> T,
    ) -> Rc<ThreadConfig<T>> {
        let config = Arc::clone(&latest.borrow_and_update());
        Rc::new(ThreadConfig { local: prepare(&config), config })
    }
}
