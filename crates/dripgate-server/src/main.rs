//! The `dripgate` command.

fn main() {}
