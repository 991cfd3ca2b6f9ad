//! Benchmarks of Dripgate beside its peers.

fn main() {}
