//! On a real Redis, a damaged value fails only its own bucket, and only as unreadable.
//!
//! libFuzzer cannot see into the script. It is guided by the engine, which reads the same value.

#![no_main]

use std::sync::{LazyLock, Mutex};

use dripgate::store::RedisStore;
use dripgate::{MINUTE, RateLimiter};
use futures_util::future::join;
use fuzz::state::{Case, KEY};
use redis::{Connection, FromRedisValue, Pipeline};
use testkit::Redis;

struct Server {
    limiter: RateLimiter,
    connection: Connection,
    _redis: Redis,
}

static SERVER: LazyLock<Mutex<Server>> = LazyLock::new(|| {
    let redis = Redis::start();
    let store = RedisStore::builder(&redis.url()).unwrap().deadline(MINUTE).connect_blocking();
    let limiter = RateLimiter::new(store.unwrap());
    Mutex::new(Server { limiter, connection: redis.connection(), _redis: redis })
});

/// On a thread of its own, since libFuzzer's alarm interrupts a read on this one.
fn send<T: FromRedisValue + Send>(commands: &Pipeline, connection: &mut Connection) -> T {
    std::thread::scope(|scope| scope.spawn(|| commands.query(connection).unwrap()).join().unwrap())
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let Server { limiter, connection, .. } = &mut *SERVER.lock().unwrap();
    let (value, clock) = case.stored();
    let name = format!("rl:{{{KEY}}}:api");
    let () = send(redis::pipe().flushdb().ignore().set(&name, &value).ignore(), connection);

    let limiter = limiter.clone().with_clock(clock.clone());
    for (index, (step, policy)) in case.steps(&clock).enumerate() {
        // Sent together, the two most often share a script call.
        let neighbour = limiter.bucket(policy, index as u64);
        let both = join(step.run(limiter.bucket(policy, KEY)), neighbour.try_consume(1));
        let (damaged, neighbour) = pollster::block_on(both);
        assert!(neighbour.unwrap().allowed());
        if let Err(error) = damaged {
            assert!(error.is_unreadable() && error.to_string().contains(&name), "{error}");
        }
    }
    let (now, ttl): (Option<Vec<u8>>, i64) = send(redis::pipe().get(&name).pttl(&name), connection);
    assert!(now.is_none_or(|now| now == value || ttl > 0), "it was rewritten with no TTL");
});
