//! Starts real Redis topologies and proxies for tests and benchmarks.
