//! The `dripgate` binary, as its users run it.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod access_log;
mod api;
mod body_keys;
mod browsers;
mod client_limits;
mod conformance;
mod envoy;
mod envoy_files;
mod envoy_outages;
mod envoy_reports;
mod ext_authz;
mod floods;
mod forward_auth;
mod gateway;
mod hosted_redis;
mod identity;
mod in_flight;
mod ingress_nginx;
mod kubernetes;
mod lifecycle;
mod matching;
mod meter;
mod openai_errors;
mod openapi;
mod protocols;
mod proxy_protocol;
mod reload;
mod shared;
mod start;
mod streams;
mod trusted_proxies;
