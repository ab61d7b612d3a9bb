//! Starting and stopping the thread that runs a rendezvous.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::service::{Lifetime, STOP_KEY, Service};
use crate::bootstrap::config::Config;
use crate::bootstrap::connector::Connector;
use crate::bootstrap::listener::Listeners;
use crate::bootstrap::secret::Secret;
use crate::os::{self, Waker};
use crate::types::error::{Error, Result};

/// A running rendezvous. Dropping this ends it.
pub(crate) struct RendezvousServer {
    thread: Option<JoinHandle<()>>,
    stop: Arc<Waker>,
    process: u64,
}

impl RendezvousServer {
    /// A rendezvous for one join. If no rank ever comes, it ends after `timeout` or the default one,
    /// whichever is longer.
    pub fn start(listeners: Listeners, secret: Secret, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout.max(Config::default().timeout);
        Self::spawn(listeners, secret, Lifetime::OneJoin(deadline))
    }

    /// A rendezvous for any number of joins.
    pub fn start_reusable(listeners: Listeners, secret: Secret) -> Result<Self> {
        Self::spawn(listeners, secret, Lifetime::Unlimited)
    }

    fn spawn(listeners: Listeners, secret: Secret, lifetime: Lifetime) -> Result<Self> {
        let connector = Connector::new(listeners, secret)?;
        let watch = |waker: Waker| {
            connector.poller.watch(waker.handle(), STOP_KEY)?;
            Ok(Arc::new(waker))
        };
        let stop = Waker::new().and_then(watch);
        let stop = stop.map_err(Error::system("create a waker"))?;
        let service = Service::new(connector, Arc::clone(&stop), lifetime);
        let thread = std::thread::Builder::new().name("ringfold-meet".into());
        let thread = thread.spawn(|| service.run());
        Ok(Self {
            thread: Some(thread.map_err(Error::system("start a thread"))?),
            stop,
            process: os::process_tag(),
        })
    }

    /// Lets it run until its lifetime ends.
    pub fn detach(mut self) {
        self.thread = None;
    }
}

impl Drop for RendezvousServer {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if os::is_this_process(self.process) => {
                self.stop.wake();
                _ = thread.join();
            }
            // A forked child has the handle, but no thread behind it.
            thread => std::mem::forget(thread),
        }
    }
}
