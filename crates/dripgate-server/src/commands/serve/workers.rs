//! The threads that serve connections.

use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::control::Control;
use crate::envoy::Envoy;
use crate::gateway::Gateway;
use crate::net::{self, Accepted};
use crate::state::Server;
use crate::upstream::Quota;

/// A request takes several tasks, and each poll of the sockets is a system call.
const TASKS_BETWEEN_POLLS: u32 = 512;
/// A burst of new connections must not start a thread for each lookup of a name.
const MAX_LOOKUP_THREADS: usize = 16;

/// The address that a connection came in by.
#[derive(Clone, Copy)]
pub(super) enum ListenerKind {
    Control,
    Gateway,
    Envoy,
}

pub(super) struct Workers {
    /// They need no bound of their own: each connection in one holds a slot of its listener.
    queues: Vec<UnboundedSender<(ListenerKind, Accepted)>>,
    threads: TaskTracker,
}

impl Workers {
    pub(super) fn start(
        server: &Arc<Server>,
        quota: &Quota,
        draining: &CancellationToken,
    ) -> Result<Self> {
        let threads = TaskTracker::new();
        let start = |number| {
            let running = threads.token();
            let (queue, connections) = unbounded_channel();
            let (server, quota, draining) =
                (Arc::clone(server), quota.clone(), draining.child_token());
            let (report, started) = std::sync::mpsc::channel();
            thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                match Builder::new_current_thread()
                    .enable_all()
                    .event_interval(TASKS_BETWEEN_POLLS)
                    .max_blocking_threads(MAX_LOOKUP_THREADS)
                    .build_local(LocalOptions::default())
                {
                    Ok(runtime) => {
                        let _ = report.send(Ok(()));
                        runtime.block_on(work(server, quota, connections, draining));
                        // This drops every task, and waits for no lookup of a name.
                        runtime.shutdown_background();
                        drop(running);
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
            started.recv()??;
            Ok(queue)
        };
        let queues = (0..server.options.threads()).map(start).collect::<Result<_>>();
        Ok(Self { queues: queues.context("cannot start a thread")?, threads })
    }

    /// Cuts off the connections that are still open, as if their clients had hung up.
    pub(super) async fn stop(self) {
        drop(self.queues);
        self.threads.close();
        self.threads.wait().await;
    }

    /// Hands connections to the threads in turn. That spreads even a handful evenly, which the
    /// hash behind SO_REUSEPORT does not.
    pub(super) fn dispatcher(&self, kind: ListenerKind) -> impl FnMut(Accepted) {
        let mut queues = self.queues.iter().cycle();
        move |connection| {
            if let Some(queue) = queues.next() {
                // A worker outlives its queue's sender.
                let _ = queue.send((kind, connection));
            }
        }
    }
}

async fn work(
    server: Arc<Server>,
    quota: Quota,
    mut connections: UnboundedReceiver<(ListenerKind, Accepted)>,
    draining: CancellationToken,
) {
    let control = Rc::new(Control::new(Arc::clone(&server)));
    let gateway = Rc::new(Gateway::new(&server, quota));
    let envoy = Rc::new(Envoy::new(Arc::clone(&server)));
    let timeouts = server.options.timeouts;
    while let Some((kind, connection)) = connections.recv().await {
        let draining = draining.clone();
        match kind {
            ListenerKind::Control => {
                net::serve(connection, None, Rc::clone(&control), timeouts, draining);
            }
            ListenerKind::Envoy => {
                net::serve(connection, None, Rc::clone(&envoy), timeouts, draining);
            }
            ListenerKind::Gateway => {
                let config = server.config();
                let (tls, gateway) = (config.tls.clone(), Rc::clone(&gateway));
                // Were the header optional, a client of a balancer that sends none could write it.
                if server.options.gateway.proxy_protocol && config.rules.trusts(connection.peer) {
                    net::read_proxy_header(connection, timeouts, draining.clone(), move |named| {
                        net::serve(named, tls, gateway, timeouts, draining);
                    });
                } else {
                    net::serve(connection, tls, gateway, timeouts, draining);
                }
            }
        }
    }
}
