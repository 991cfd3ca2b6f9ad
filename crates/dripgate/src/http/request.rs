//! A request as the gate sees it, borrowed from whatever framework received it.

use std::fmt;
use std::net::IpAddr;

use http::{HeaderMap, Method, Uri};
use smallvec::SmallVec;

use super::supplied::Supplied;
use super::{Identity, is_same_header};

/// Where a request came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Client {
    /// The other end of the socket. It is the client, unless the rules list it as a trusted proxy.
    Peer(IpAddr),
    /// A proxy that is trusted whatever its address, such as one on a Unix socket. The client's
    /// address must be in the configured header.
    Proxy,
    /// The client's own address, as a trusted proxy or its log reported it.
    Known(IpAddr),
    /// Nothing is known. A rule that needs the address rejects the request.
    Unknown,
}

/// A request's body, for the rules that take a key from it.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub enum Content<'a> {
    /// It was not read. A rule that needs it rejects the request.
    #[default]
    Unread,
    /// All of it, as it was sent but for any chunked framing. It is empty if there is none.
    Whole(&'a [u8]),
    /// It is over [`ContentLimits::max_bytes`](super::ContentLimits::max_bytes).
    TooLarge,
    /// It took over [`ContentLimits::max_wait`](super::ContentLimits::max_wait).
    TooSlow,
    /// It ended in an error.
    Broken,
}

// The bytes are left out: they may hold a password.
impl fmt::Debug for Content<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unread => "Unread",
            Self::Whole(_) => "Whole(..)",
            Self::TooLarge => "TooLarge",
            Self::TooSlow => "TooSlow",
            Self::Broken => "Broken",
        })
    }
}

/// The header lines of a request or a response.
pub trait Headers: Sync {
    /// Calls `visit` with the value of each line called `name`, in order. `name` is in lower case.
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8]));

    /// As [`visit`](Self::visit), for every name that [a backend may take](is_same_header) for
    /// `name`. The default suits only a source that holds no such names.
    fn visit_any_spelling<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        self.visit(name, visit);
    }
}

impl dyn Headers + '_ {
    pub(super) fn lines(&self, name: &str) -> SmallVec<[&[u8]; 2]> {
        let mut lines = SmallVec::new();
        self.visit(name, &mut |line| lines.push(line));
        lines
    }

    pub(super) fn lines_of_any_spelling(&self, name: &str) -> SmallVec<[&[u8]; 2]> {
        let mut lines = SmallVec::new();
        self.visit_any_spelling(name, &mut |line| lines.push(line));
        lines
    }

    pub(super) fn last(&self, name: &str) -> Option<&str> {
        let mut last = None;
        self.visit(name, &mut |line| last = Some(line));
        str::from_utf8(last?).ok().map(str::trim)
    }
}

impl Headers for HeaderMap {
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        // A few names are compared in less time than one is checked and hashed.
        if self.keys_len() <= 8 {
            let named = self.iter().filter(|(field, _)| field.as_str() == name);
            return named.for_each(|(_, value)| visit(value.as_bytes()));
        }
        self.get_all(name).iter().for_each(|value| visit(value.as_bytes()));
    }

    fn visit_any_spelling<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        let alike = self.iter().filter(|(field, _)| is_same_header(field.as_str(), name));
        alike.for_each(|(_, value)| visit(value.as_bytes()));
    }
}

impl<K: AsRef<str> + Sync, V: AsRef<[u8]> + Sync> Headers for Vec<(K, V)> {
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        visit_pairs(self, |field| field.eq_ignore_ascii_case(name), visit);
    }

    fn visit_any_spelling<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        visit_pairs(self, |field| is_same_header(field, name), visit);
    }
}

impl<K: AsRef<str> + Sync, V: AsRef<[u8]> + Sync, const N: usize> Headers for [(K, V); N] {
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        visit_pairs(self, |field| field.eq_ignore_ascii_case(name), visit);
    }

    fn visit_any_spelling<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        visit_pairs(self, |field| is_same_header(field, name), visit);
    }
}

fn visit_pairs<'a>(
    pairs: &'a [(impl AsRef<str>, impl AsRef<[u8]>)],
    is_wanted: impl Fn(&str) -> bool,
    visit: &mut dyn FnMut(&'a [u8]),
) {
    let named = pairs.iter().filter(|(field, _)| is_wanted(field.as_ref()));
    named.for_each(|(_, value)| visit(value.as_ref()));
}

/// The parts of a request that rules can look at.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub(super) method: &'a str,
    pub(super) host: Option<&'a str>,
    pub(super) path: &'a str,
    pub(super) query: &'a str,
    pub(super) headers: &'a dyn Headers,
    pub(super) client: Client,
    pub(super) identity: Option<&'a Identity>,
    pub(super) supplied: Option<&'a Supplied>,
    pub(super) has_body: bool,
    pub(super) content: Content<'a>,
}

impl<'a> Request<'a> {
    /// A request for `target`, just as it was sent: a path and query, or a whole URL.
    pub fn new(method: &'a str, target: &'a str, client: Client) -> Self {
        let (target, query) = target.split_once('?').unwrap_or((target, ""));
        let url = if target.starts_with('/') { None } else { target.split_once("://") };
        let (host, path) = match url {
            Some((_, rest)) => {
                let (host, path) = rest.split_at(rest.find(['/', '\\']).unwrap_or(rest.len()));
                (Some(host), path)
            }
            None => (None, target),
        };
        Self { host, path, query, ..Self::bare(method, client) }
    }

    #[inline]
    fn bare(method: &'a str, client: Client) -> Self {
        const NO_HEADERS: &[(&str, &str); 0] = &[];
        Self {
            method,
            host: None,
            path: "",
            query: "",
            headers: NO_HEADERS,
            client,
            identity: None,
            supplied: None,
            has_body: false,
            content: Content::Unread,
        }
    }

    /// A request from the types of the `http` crate.
    #[inline]
    pub fn from_http(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        client: Client,
    ) -> Self {
        let host = uri.authority().map(|authority| authority.as_str());
        let (path, query) = (uri.path(), uri.query().unwrap_or_default());
        Self { host, path, query, headers, ..Self::bare(method.as_str(), client) }
    }

    /// Gives the request its headers.
    #[must_use]
    pub fn with_headers(self, headers: &'a impl Headers) -> Self {
        Self { headers, ..self }
    }

    /// Names the host that was asked for, where the headers do not.
    #[must_use]
    pub fn with_host(self, host: &'a str) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Says whether a body follows, which in HTTP/2 no header needs to. A request that has one is
    /// no CORS preflight.
    #[must_use]
    pub fn with_body(self, has_body: bool) -> Self {
        Self { has_body, ..self }
    }

    /// Gives the request its body, which it needs if it has
    /// [`content_limits`](super::Gate::content_limits).
    #[must_use]
    pub fn with_content(self, content: Content<'a>) -> Self {
        Self { content, ..self }
    }

    /// The query as each kind of backend reads it. Only some end it at a `#`.
    pub(super) fn queries(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.query.split_once('#').map(|(query, _)| query).into_iter().chain([self.query])
    }

    /// Says who the caller is. A caller with no identity is keyed by address.
    #[must_use]
    pub fn with_identity(self, identity: Option<&'a Identity>) -> Self {
        Self { identity, ..self }
    }
}

// The target and the headers are left out: they may hold credentials.
impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("method", &self.method)
            .field("client", &self.client)
            .finish_non_exhaustive()
    }
}
