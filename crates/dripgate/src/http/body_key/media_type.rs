//! What a request's headers say that its body is.

use crate::http::Headers;

/// These agree with UTF-8 on ASCII, and a key that is not valid UTF-8 is refused. Java's clients
/// label every form as Latin-1.
const CHARSETS: [&str; 4] = ["utf-8", "utf8", "us-ascii", "iso-8859-1"];

#[derive(Clone, Copy, PartialEq)]
pub(in crate::http) enum MediaType {
    Json,
    FormOrJson,
}

impl MediaType {
    /// `None` if a backend could take the body for anything else, or would decode it first.
    pub(in crate::http) fn of(headers: &dyn Headers) -> Option<Self> {
        let is_plain = |line: &&[u8]| line.is_empty() || line.eq_ignore_ascii_case(b"identity");
        if !headers.lines_of_any_spelling("content-encoding").iter().all(is_plain) {
            return None;
        }
        let declared = match *headers.lines_of_any_spelling("content-type") {
            [] => return Some(Self::FormOrJson),
            [line] => Self::parse(&str::from_utf8(line).ok()?.to_ascii_lowercase())?,
            _ => return None,
        };
        // Rack takes a body with no type for a form. A proxy drops whatever `Connection` names.
        let connection = headers.lines("connection");
        let mut dropped = connection.iter().flat_map(|line| line.split(|byte| *byte == b','));
        let may_be_lost = headers.lines("content-type").is_empty()
            || dropped.any(|name| name.trim_ascii().eq_ignore_ascii_case(b"content-type"));
        (!may_be_lost).then_some(declared)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut pieces = line.split(';').map(str::trim_ascii);
        let essence = pieces.next()?;
        if !pieces.all(is_harmless_parameter) {
            return None;
        }
        let is_plain = |subtype: &str| {
            subtype.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
                && !subtype.contains("urlencoded")
        };
        match essence.split_once('/')? {
            ("application", "json") => Some(Self::Json),
            // `fetch` calls any string `text/plain`.
            ("application", "x-www-form-urlencoded") | ("text", "plain") => Some(Self::FormOrJson),
            ("application", subtype) => {
                subtype.strip_suffix("+json").is_some_and(is_plain).then_some(Self::Json)
            }
            _ => None,
        }
    }
}

/// Some backends search the whole line for a type or a charset, as in `; a=multipart/form-data`.
fn is_harmless_parameter(parameter: &str) -> bool {
    let lacks = |words: &[&str]| !words.iter().any(|it| parameter.contains(it));
    match parameter.split_once('=') {
        Some(("charset", charset)) => CHARSETS.contains(&charset.trim_matches('"')),
        _ if !lacks(&[",", "charset", "urlencoded"]) => false,
        // JSON-LD and JSON:API put URLs in these.
        Some(("profile" | "ext", _)) => lacks(&["multipart", "form-data", "xml", "yaml"]),
        _ => lacks(&["/"]),
    }
}
