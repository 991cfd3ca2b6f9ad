//! Exact rate limiting, in memory or shared through Redis.
