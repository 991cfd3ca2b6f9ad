//! The suites that time Dripgate as a reverse proxy, and the proxies that it is held to.

pub(crate) mod in_memory;
mod nginx;
pub(crate) mod on_redis;
mod traefik;

const PATH: &str = "/api/orders/42?page=2";
