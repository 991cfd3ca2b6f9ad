//! What a proxy removes from a message and adds to it (RFC 9110, section 7.6).

use dripgate::http::{Grpc, is_same_header};
use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE, VIA,
};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version};
use smallvec::SmallVec;

use crate::net::{Client, is_host};
use crate::problem::Problem;
use crate::state::Config;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Leaves a request with one `Host` and a path alone as its target, so that the rules and the
/// upstream cannot read it in two ways.
pub(super) fn normalize_target(head: &mut Parts) -> Result<(), Problem> {
    if head.method == Method::CONNECT {
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, "CONNECT is not forwarded"));
    }
    if has_transfer_coding(&head.headers) {
        let detail = "the only transfer coding is chunked: compress with Content-Encoding";
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, detail).at("Transfer-Encoding"));
    }
    let bad_host = || Problem::bad_request("a request needs one valid Host header").at("Host");
    if let Some(authority) = head.uri.authority() {
        head.headers.insert(HOST, authority.as_str().try_into().map_err(|_| bad_host())?);
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    }
    if !head.uri.path().starts_with('/') && (head.method != Method::OPTIONS || head.uri != "*") {
        return Err(Problem::bad_request("a request's path must begin with a slash"));
    }
    let mut hosts = head.headers.get_all(HOST).iter();
    match (hosts.next(), hosts.next()) {
        (Some(host), None) if is_host(host.as_bytes()) => Ok(()),
        (None, _) if head.version == Version::HTTP_10 => Ok(()),
        _ => Err(bad_host()),
    }
}

/// Whether a body is still encoded once hyper has undone `chunked`. HTTP/2 could not carry it on,
/// and servers disagree on where such a body ends.
pub(super) fn has_transfer_coding(headers: &HeaderMap) -> bool {
    // A message has few fields, and to compare a standard name is quicker than to hash it.
    if !headers.keys().any(|name| name == TRANSFER_ENCODING) {
        return false;
    }
    let mut codings = items(headers, TRANSFER_ENCODING).filter(|coding| !coding.is_empty());
    codings.next().is_some_and(|it| !it.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

pub(super) fn expects_continue(headers: &HeaderMap) -> bool {
    lists(headers, EXPECT, "100-continue")
}

pub(super) fn restore_expect(headers: &mut HeaderMap) {
    headers.insert(EXPECT, HeaderValue::from_static("100-continue"));
}

/// WebSocket is the only upgrade passed on. After one to `h2c`, a client could send the upstream
/// any number of requests that no rule sees.
pub(super) fn upgrades_to_websocket(headers: &HeaderMap) -> bool {
    lists(headers, UPGRADE, "websocket") && lists(headers, CONNECTION, "upgrade")
}

pub(super) fn restore_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Whether the call can only go on over HTTP/2.
pub(super) fn is_native_grpc(head: &Parts) -> bool {
    head.version == Version::HTTP_2 && Grpc::of(&head.headers) == Some(Grpc::Native)
}

fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

fn lists(headers: &HeaderMap, name: HeaderName, item: &str) -> bool {
    items(headers, name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
}

/// Removes the fields that describe one connection, and any others that are `unwanted`.
fn strip(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let mut names = SmallVec::<[HeaderName; 4]>::new();
    for name in headers.keys() {
        match name.as_str() {
            "connection" => {
                let named = items(headers, CONNECTION).filter(|item| item != b"keep-alive");
                let named = named.filter_map(|item| HeaderName::from_bytes(item).ok());
                // The rules have judged the request by its `Host`.
                names.extend(named.filter(|name| name != HOST));
            }
            // The encoding framed the body, so a length beside it is not to be believed.
            "transfer-encoding" => names.push(CONTENT_LENGTH),
            "keep-alive" | "proxy-connection" | "te" | "upgrade" => {}
            "proxy-authenticate" | "proxy-authorization" => {}
            other if unwanted(other) => {}
            _ => continue,
        }
        names.push(name.clone());
    }
    for name in names {
        headers.remove(name);
    }
}

pub(super) fn prepare_response(headers: &mut HeaderMap) {
    strip(headers, |_| false);
}

/// Whether a backend may trust this field for the client's address or the original URL.
fn is_proxy_header(name: &str, configured: &[String]) -> bool {
    const PREFIX: &str = "x-forwarded-";
    const COMMON: [&str; 5] =
        ["forwarded", "x-real-ip", "x-original-uri", "x-original-url", "x-rewrite-url"];
    let mut known = COMMON.into_iter().chain(configured.iter().map(String::as_str));
    known.any(|known| is_same_header(name, known))
        || name.get(..PREFIX.len()).is_some_and(|start| is_same_header(start, PREFIX))
}

/// Strips before it adds, or `Connection: x-forwarded-for` would remove what was added.
/// Returns whether the request has a `Host`.
pub(super) fn prepare_request(head: &mut Parts, client: &Client, config: &Config) -> bool {
    let is_trusted_proxy = config.rules.trusts(client.address);
    let headers = &mut head.headers;
    strip(headers, |name| {
        // `Expect` is restored where the upstream's answer to it can be passed on.
        name == "expect" || !is_trusted_proxy && is_proxy_header(name, &config.proxy_headers)
    });
    headers.append(X_FORWARDED_FOR, client.address_header().clone());
    if is_trusted_proxy {
        join_lines(headers, X_FORWARDED_FOR, b", ");
    }
    let scheme = match client.uses_tls {
        true => const { HeaderValue::from_static("https") },
        false => const { HeaderValue::from_static("http") },
    };
    headers.entry(X_FORWARDED_PROTO).or_insert(scheme);
    let host = headers.get(HOST).cloned().map(|it| headers.entry(X_FORWARDED_HOST).or_insert(it));
    let has_host = host.is_some();
    let via = match head.version {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 dripgate") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 dripgate") },
        _ => const { HeaderValue::from_static("1.1 dripgate") },
    };
    headers.append(VIA, via);
    has_host
}

/// Without this, an HTTP/1 server such as hyper drops its response's trailers.
pub(super) fn ask_for_trailers(headers: &mut HeaderMap) {
    headers.insert(TE, HeaderValue::from_static("trailers"));
    headers.append(CONNECTION, HeaderValue::from_static("te"));
}

/// Uses the body's real `length`. With a wrong `Content-Length` from the client, the upstream would
/// mix up this request and the next one on the connection.
pub(super) fn frame_for_http1(head: &mut Parts, length: Option<u64>) {
    let headers = &mut head.headers;
    if head.version == Version::HTTP_2 {
        join_lines(headers, COOKIE, b"; ");
        if let (Some(_), Some(length)) = (headers.remove(CONTENT_LENGTH), length) {
            headers.insert(CONTENT_LENGTH, length.into());
        }
    }
    // Left to itself, hyper would drop a GET's body of unknown length.
    if length.is_none() {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    head.version = Version::HTTP_11;
}

pub(super) fn frame_for_http2(head: &mut Parts, upstream: &Uri) -> Result<(), http::Error> {
    let mut target = std::mem::take(&mut head.uri).into_parts();
    target.scheme = upstream.scheme().cloned();
    let host = head.headers.remove(HOST).map(Authority::from_maybe_shared);
    target.authority = host.transpose()?;
    head.uri = Uri::from_parts(target)?;
    head.headers.insert(TE, HeaderValue::from_static("trailers"));
    head.version = Version::HTTP_2;
    Ok(())
}

/// Many backends read only the first line of a field.
fn join_lines(headers: &mut HeaderMap, name: HeaderName, separator: &[u8]) {
    let lines: SmallVec<[_; 4]> = headers.get_all(&name).iter().map(|it| it.as_bytes()).collect();
    let joined = (lines.len() > 1).then(|| HeaderValue::try_from(lines.join(separator)));
    drop(lines);
    if let Some(Ok(joined)) = joined {
        headers.insert(name, joined);
    }
}
