//! Reads the JSON body of a call.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;

use crate::net::{RequestBody, Unread};
use crate::problem::Problem;

pub(super) const MAX_BYTES: usize = 64 * 1024;
/// An id holds up to 32 keys of 16 parts of 128 bytes, in hexadecimal: 132 KB, and their names.
pub(super) const MAX_BYTES_WITH_ID: usize = 256 * 1024;
pub(super) const MAX_BYTES_OF_IMPORT: usize = 256 * 1024;

const JSON: &[u8] = b"application/json";

pub(super) async fn read(
    headers: &HeaderMap,
    body: RequestBody,
    max_bytes: usize,
    max_wait: Duration,
) -> Result<Bytes, Problem> {
    // A browser sends this type to another origin only with that origin's consent.
    let kind = headers.get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
    let essence = || kind.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
    if kind != JSON && !essence().eq_ignore_ascii_case(JSON) {
        let detail = "send `Content-Type: application/json`";
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail).at("Content-Type"));
    }
    body.read_whole(max_bytes, max_wait).await.map_err(|why| match why {
        Unread::TooLarge => {
            let detail = format!("the body is over {} KiB", max_bytes / 1024);
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
        }
        Unread::TooSlow => {
            Problem::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive")
        }
        Unread::Broken => Problem::bad_request("the body is cut short or malformed"),
    })
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // Serde would also read an array, field by field.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::bad_request("the body must be a JSON object"));
    }
    // Checked whole, or each of its strings would be.
    let parsed =
        str::from_utf8(json).map_or_else(|_| serde_json::from_slice(json), serde_json::from_str);
    parsed.map_err(|error| {
        let problem = Problem::bad_request(error.to_string());
        // Tracking the field is slow, so only a body that has failed is read that way.
        let mut again = serde_json::Deserializer::from_slice(json);
        match serde_path_to_error::deserialize::<_, T>(&mut again) {
            Err(located) if error.is_data() && located.path().iter().len() > 0 => {
                problem.at(located.path().to_string())
            }
            _ => problem,
        }
    })
}
