//! The conformance suite, on every store that ships.
#![cfg(all(feature = "conformance", feature = "redis"))]

use dripgate::MINUTE;
use dripgate::store::{MemoryStore, RedisStore, conformance};
use testkit::{Cluster, Redis, Sentinel};

async fn run_on(url: &str) {
    let store = RedisStore::builder(url).unwrap().deadline(MINUTE).connect().await;
    conformance::run(store.unwrap()).await;
}

#[tokio::test]
async fn memory_conforms() {
    conformance::run(MemoryStore::new()).await;
}

#[tokio::test]
async fn standalone_conforms() {
    run_on(&Redis::start().url()).await;
}

#[tokio::test]
async fn standalone_conforms_over_resp3() {
    let redis = Redis::start();
    run_on(&format!("{}?protocol=resp3", redis.url())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_conforms() {
    run_on(&Sentinel::start().url()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_of_six_conforms() {
    run_on(&Cluster::start().url()).await;
}
