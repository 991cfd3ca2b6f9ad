//! The gate and its adapters, over real sockets wherever a framework could make a difference.

mod adapters;
mod addresses;
mod audit;
mod bodies;
mod body_keys;
mod browsers;
mod client;
mod exceptions;
mod gate;
mod grpc;
mod handlers;
mod keys;
mod log;
mod meter;
mod multi_tenant;
mod openai;
mod outcomes;
mod paths;
mod responses;
mod route_limits;
mod servers;
mod telemetry;
mod true_cost;
