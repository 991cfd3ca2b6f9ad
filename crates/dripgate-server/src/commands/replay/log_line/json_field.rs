//! What a value in a JSON line means.

use super::Kind;

#[derive(Clone, Copy)]
pub(super) enum Field {
    Line,
    /// nginx's request line, or Caddy's object.
    Request,
    Headers(Kind),
    Detail(usize),
    /// A detail under a looser name, which counts only if the line has no better one.
    Alias(usize),
    Logger,
    /// Who made the request, in Cloudflare's words.
    Source,
    Method,
    Status,
    Query,
    /// A log may have several fields for each of these. The highest rank is the truest.
    Time(u8),
    Address(u8),
    Uri(u8),
}

/// The rank of a target that has its query.
pub(super) const WHOLE_TARGET: u8 = 3;
