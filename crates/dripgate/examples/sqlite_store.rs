//! A custom store on SQLite. It locks, reads and writes; the library does all the arithmetic.
//!
//! `cargo run -p dripgate --features conformance --example sqlite_store`

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use dripgate::store::{Call, Reply, Store, Write, conformance};
use dripgate::{Error, Result};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

struct SqliteStore(Mutex<Connection>);

impl SqliteStore {
    fn new(database: Connection) -> rusqlite::Result<Self> {
        database.execute_batch(
            "CREATE TABLE IF NOT EXISTS buckets (key TEXT PRIMARY KEY, value BLOB, expires INTEGER);
             CREATE INDEX IF NOT EXISTS by_expiry ON buckets (expires);",
        )?;
        Ok(Self(Mutex::new(database)))
    }

    fn transact(&self, call: Call<'_>) -> rusqlite::Result<Result<Reply>> {
        let mut database = self.0.lock().expect("no call panics while it holds the lock");
        // Immediate, so that other processes on the same file wait until the writes are made.
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute("DELETE FROM buckets WHERE expires < unixepoch()", ())?;

        let select = "SELECT value FROM buckets WHERE key = ?";
        let read = |key| transaction.query_row(select, [key], |row| row.get(0)).optional();
        let stored: Vec<Option<Vec<u8>>> = call.keys().map(read).collect::<Result<_, _>>()?;
        let (reply, writes) = match call.evaluate(SystemTime::now(), stored) {
            Ok(evaluated) => evaluated,
            Err(unreadable) => return Ok(Err(unreadable)),
        };

        for write in writes {
            match write {
                Write::Put { key, value, ttl } => transaction.execute(
                    "REPLACE INTO buckets VALUES (?, ?, unixepoch() + ?)",
                    (key, value, ttl.as_secs_f64()),
                ),
                Write::Delete { key } => {
                    transaction.execute("DELETE FROM buckets WHERE key = ?", [key])
                }
            }?;
        }
        transaction.commit()?;
        Ok(Ok(reply))
    }
}

impl Store for SqliteStore {
    async fn apply(&self, call: Call<'_>) -> Result<Reply> {
        self.transact(call)
            .map_err(|cause| Error::unavailable("SQLite failed").with_source(cause))?
    }

    fn deadline(&self) -> Duration {
        Duration::from_secs(5)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> rusqlite::Result<()> {
    conformance::run(SqliteStore::new(Connection::open_in_memory()?)?).await;
    println!("The SQLite store passes the conformance suite.");
    Ok(())
}

#[test]
fn the_sqlite_store_conforms() {
    main().unwrap();
}
