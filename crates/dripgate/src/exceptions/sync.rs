//! Keeps this instance's table and the journal in Redis the same.
//!
//! An instance reads on from where it stopped. If the journal no longer has that place, it was
//! compacted or has lost entries. The instance then reads all of it, and writes back what it lacks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use tokio::sync::{Mutex, oneshot};
use tokio::task::{AbortHandle, yield_now};

use super::Exception;
use super::codec::{Reader, put_batch, put_header};
use super::replica::Replica;
use super::table::{Change, Entry, Table};
use crate::store::RedisStore;
use crate::store::journal::{Journal, Place, Write};
use crate::time::Micros;
use crate::{Error, Result, runtime};

/// How long a change goes on trying while other instances keep writing first.
const PATIENCE: Duration = Duration::from_secs(20);
/// The journal is compacted once it has this many entries more than twice the table's.
const SPARE_ENTRIES: usize = 1000;
/// The library's thread also carries decisions, so it is let go after this many entries.
const ENTRIES_AT_ONCE: usize = 500;

/// Stops following when it is dropped.
pub(super) struct Follower {
    state: Arc<Mutex<State>>,
    task: AbortHandle,
}

struct State {
    replica: Arc<Replica>,
    journal: Arc<Journal>,
    place: Place,
    /// The journal's horizon, and how many entries it has up to that place.
    horizon: Micros,
    length: usize,
    /// What the table has and the journal lacks.
    missing: HashSet<Entry>,
    has_loaded: bool,
}

/// What the journal holds from some place on.
#[derive(Default)]
struct Reading {
    /// Present if that place was its start.
    horizon: Option<Micros>,
    entries: Vec<Entry>,
    end: Place,
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Follower {
    /// Returns once the journal has been read, or Redis has failed to answer.
    pub(super) fn start(store: &RedisStore, replica: &Arc<Replica>) -> Self {
        let journal = Arc::new(Journal::new(store, "exceptions"));
        let state = Arc::new(Mutex::new(State {
            replica: Arc::clone(replica),
            journal: Arc::clone(&journal),
            place: Place::default(),
            horizon: 0,
            length: 0,
            missing: HashSet::default(),
            has_loaded: false,
        }));
        let (tried, first_try) = oneshot::channel::<()>();
        let task = runtime::background().spawn(follow(Arc::clone(&state), journal, tried));
        let _ = runtime::block_on(first_try);
        Self { state, task: task.abort_handle() }
    }

    pub(super) async fn change(&self, change: Change) -> Result<Vec<Arc<Exception>>> {
        let state = Arc::clone(&self.state);
        to_its_end(async move { state.lock().await.change(&change).await }).await
    }

    pub(super) async fn refresh(&self) -> Result<()> {
        let state = Arc::clone(&self.state);
        to_its_end(async move { state.lock().await.refresh().await }).await
    }
}

/// A caller that hangs up must not leave the table half merged.
async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    runtime::background().spawn(work).await.map_err(Error::unavailable)?
}

async fn follow(state: Arc<Mutex<State>>, journal: Arc<Journal>, tried: oneshot::Sender<()>) {
    let (mut tried, mut was_logged) = (Some(tried), false);
    loop {
        let result = state.lock().await.refresh().await;
        match &result {
            // The limiter reports an outage itself.
            Err(error) if error.is_unavailable() && !error.is_access_denied() => {}
            Err(error) if !std::mem::replace(&mut was_logged, true) => {
                tracing::warn!(%error, "exceptions cannot be kept up to date");
            }
            Err(_) => {}
            Ok(()) => was_logged = false,
        }
        drop(tried.take());
        journal.wait(result.is_ok()).await;
    }
}

impl State {
    async fn refresh(&mut self) -> Result<()> {
        let replica = Arc::clone(&self.replica);
        self.catch_up(&mut *replica.table.lock().await).await
    }

    async fn change(&mut self, change: &Change) -> Result<Vec<Arc<Exception>>> {
        let (replica, began) = (Arc::clone(&self.replica), Instant::now());
        let table = &mut *replica.table.lock().await;
        let entries = loop {
            // Having seen every earlier change, this one gets a greater version whatever the clocks say.
            self.catch_up(table).await?;
            let entries = table.entries_for(change, replica.now())?;
            if entries.is_empty() || self.write(Write::Append, table.horizon, &entries).await? {
                break entries;
            }
            check_patience(began)?;
        };
        self.merge(table, &entries).await;
        table.sweep(replica.now());
        replica.publish(table);
        replica.log(&entries);
        Ok(entries.into_iter().map(|entry| entry.exception).collect())
    }

    async fn catch_up(&mut self, table: &mut Table) -> Result<()> {
        let began = Instant::now();
        loop {
            let reading = self.read().await?;
            self.take_in(table, reading).await;
            // Entries that a horizon speaks for must arrive together with it.
            let is_whole = table.horizon > self.horizon
                || self.length > 2 * table.entries.len() + SPARE_ENTRIES;
            let (write, entries) = match is_whole {
                true => (Write::Replace, &table.entries),
                false if self.missing.is_empty() => return Ok(()),
                false => (Write::Restore, &self.missing),
            };
            if self.write(write, table.horizon, &Vec::from_iter(entries.iter().cloned())).await? {
                if let count @ 1.. = std::mem::take(&mut self.missing).len() {
                    tracing::warn!(count, "Redis had lost exceptions, which are now written back");
                }
                return Ok(());
            }
            check_patience(began)?;
        }
    }

    async fn read(&mut self) -> Result<Reading> {
        let mut reading = Reading { end: self.place, ..Reading::default() };
        loop {
            // Others may have what a flushed Redis has lost, and no cause to look.
            let asks_others = !self.has_loaded;
            let (piece, time) = self.journal.read(reading.end, asks_others).await?;
            self.replica.set_clock(time);
            let Some((bytes, is_last)) = piece else {
                reading = Reading::default();
                continue;
            };
            let (mut rest, unreadable) = (Reader(&bytes), || self.journal.unreadable());
            if reading.end.is_start() {
                let horizon = if bytes.is_empty() { Some(0) } else { rest.header() };
                reading.horizon = Some(horizon.ok_or_else(unreadable)?);
            }
            let before = rest.0.len();
            while let Some(mut batch) = rest.batch() {
                while !batch.0.is_empty() {
                    reading.entries.push(batch.entry().ok_or_else(unreadable)?);
                }
                yield_now().await;
            }
            if !bytes.is_empty() && (rest.0.len() == before || (is_last && !rest.0.is_empty())) {
                return Err(unreadable());
            }
            reading.end = reading.end.after(&bytes[..bytes.len() - rest.0.len()]);
            if is_last {
                return Ok(reading);
            }
        }
    }

    async fn take_in(&mut self, table: &mut Table, Reading { horizon, entries, end }: Reading) {
        let known = table.entries.len();
        let news = self.merge(table, &entries).await;
        let mut has_forgotten = false;
        if let Some(horizon) = horizon {
            let stored = HashSet::from_iter(entries.iter().filter(|_| known > 0));
            table.forget(|it| known > 0 && it.version <= horizon && !stored.contains(it));
            (has_forgotten, table.horizon) = (known > 0, table.horizon.max(horizon));
            self.missing = table.entries.iter().filter(|_| known > 0).cloned().collect();
            (self.horizon, self.length) = (horizon, 0);
        }
        for entry in &entries {
            if self.missing.get(entry).is_some_and(|own| !own.supersedes(entry)) {
                self.missing.remove(entry);
            }
        }
        (self.place, self.length) = (end, self.length + entries.len());
        if has_forgotten || !news.is_empty() {
            self.replica.publish(table);
        }
        if std::mem::replace(&mut self.has_loaded, true) {
            self.replica.log(&news);
        } else if table.index.last_end() > 0 {
            tracing::info!(count = table.index.all().count(), "exceptions loaded");
        }
    }

    /// Returns those that were news.
    async fn merge(&self, table: &mut Table, entries: &[Entry]) -> Vec<Entry> {
        let (mut news, now) = (Vec::new(), self.replica.now());
        for some in entries.chunks(ENTRIES_AT_ONCE) {
            news.extend(some.iter().filter(|entry| table.merge(entry, now)).cloned());
            yield_now().await;
        }
        news
    }

    /// False if another instance has written first.
    async fn write(&mut self, write: Write, horizon: Micros, entries: &[Entry]) -> Result<bool> {
        let from = if write == Write::Replace { Place::default() } else { self.place };
        let (mut bytes, mut rest) = (Vec::new(), entries.iter());
        if from.is_start() {
            put_header(&mut bytes, horizon);
        }
        put_batch(&mut bytes, &mut rest)?;
        while rest.len() > 0 {
            yield_now().await;
            put_batch(&mut bytes, &mut rest)?;
        }
        let is_written = self.journal.write(write, self.place, &bytes).await?;
        if is_written {
            if from.is_start() {
                (self.horizon, self.length) = (horizon, 0);
            }
            (self.place, self.length) = (from.after(&bytes), self.length + entries.len());
        }
        Ok(is_written)
    }
}

fn check_patience(began: Instant) -> Result<()> {
    match began.elapsed() < PATIENCE {
        true => Ok(()),
        false => Err(Error::unavailable("other instances keep changing the exceptions; try again")),
    }
}
