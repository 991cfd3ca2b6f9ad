//! On a real Redis, a damaged journal of exceptions is refused and left as it is, or all that it
//! holds can be written anew. No caller or reason that can be set makes one unreadable.

#![no_main]

use std::sync::{Arc, LazyLock, Mutex};

use dripgate::exceptions::{Caller, Exception, Exceptions};
use dripgate::store::RedisStore;
use dripgate::{MINUTE, ManualClock, RateLimiter};
use pollster::block_on;
use redis::{Connection, TypedCommands};
use testkit::Redis;

const KEY: &str = "rl:{exceptions}";
const HEADER: &[u8] = b"\xD7\x78\x01\0\0\0\0\0\0\0\0";

static SERVER: LazyLock<(RedisStore, Mutex<Connection>, Redis)> = LazyLock::new(|| {
    let redis = Redis::start();
    // Each instance connects anew, which over TCP would use up the ports.
    let store = RedisStore::builder(&redis.unix_url()).unwrap().deadline(MINUTE);
    (store.connect_blocking().unwrap(), Mutex::new(redis.connection()), redis)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => check_text(text),
        _ if bytes.starts_with(&HEADER[..2]) => check_journal(bytes),
        // As the entries of one batch, whose length few mutations would get right.
        _ => check_journal(&[HEADER, &(bytes.len() as u32).to_le_bytes(), bytes, &[7; 8]].concat()),
    }
});

fn new_instance() -> Exceptions {
    RateLimiter::new(SERVER.0.clone()).with_clock(ManualClock::new()).exceptions().clone()
}

fn check_journal(journal: &[u8]) {
    let connection = &mut *SERVER.1.lock().unwrap();
    connection.set(KEY, journal).unwrap();
    let reader = new_instance();
    let Err(error) = block_on(reader.refresh()) else {
        let all = reader.list();
        drop(reader);
        return assert_read_back(&all, connection);
    };
    assert!(error.is_unreadable() && error.to_string().contains(KEY), "{error}");
    assert!(reader.list().is_empty());
    assert!(block_on(reader.set(Exception::block(Caller::name("al")))).is_err());
    assert_eq!(redis::cmd("GET").arg(KEY).query::<Vec<u8>>(connection).unwrap(), journal);
}

/// Its lines are a caller's values, and the last of them is a reason too.
fn check_text(text: &str) {
    let values = Vec::from_iter(text.split('\n'));
    let Ok(caller) = Caller::from_values(&values) else { return };
    let exception = Exception::block(caller).under("api").because(values[values.len() - 1]);
    let in_memory = RateLimiter::in_memory().with_clock(ManualClock::new());
    if let Ok(exception) = block_on(in_memory.exceptions().set(exception)) {
        assert_read_back(&[exception], &mut SERVER.1.lock().unwrap());
    }
}

/// One instance writes them to an empty Redis, and another reads them.
fn assert_read_back(all: &[Arc<Exception>], connection: &mut Connection) {
    connection.del(KEY).unwrap();
    let copies = all.iter().map(|it| Exception::clone(it));
    assert_eq!(block_on(new_instance().import(copies)).unwrap(), all.len());
    let reader = new_instance();
    block_on(reader.refresh()).unwrap();
    assert_eq!(reader.list(), all);
    all.iter().for_each(|it| assert!(!it.to_string().contains(char::is_control), "{it:?}"));
}
