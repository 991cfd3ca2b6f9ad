//! Headers and responses in actix-web's types.

use actix_web::HttpResponse;
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;

use crate::http::Headers;
use crate::http::fields::Fields;

impl Headers for HeaderMap {
    fn visit<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        self.get_all(name).for_each(|value| visit(value.as_bytes()));
    }

    fn visit_any_spelling<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        let alike =
            self.iter().filter(|(field, _)| crate::http::is_same_header(field.as_str(), name));
        alike.for_each(|(_, value)| visit(value.as_bytes()));
    }
}

/// actix-web is on an older release of the `http` crate, with the same rules for what is valid.
pub(super) fn converted(response: http::Response<Bytes>) -> HttpResponse {
    let (parts, body) = response.into_parts();
    let mut response = HttpResponse::with_body(converted_status(parts.status), body);
    for (name, value) in &parts.headers {
        add_header(response.headers_mut(), name, value, true);
    }
    response.map_into_boxed_body()
}

pub(super) fn converted_status(status: http::StatusCode) -> StatusCode {
    StatusCode::from_u16(status.as_u16()).unwrap_or(StatusCode::TOO_MANY_REQUESTS)
}

pub(super) fn write_fields(fields: Fields, headers: &mut HeaderMap) {
    let lines = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let fields = fields.beside(headers, lines);
    fields.for_each(|name, value, is_list| add_header(headers, &name, &value, is_list));
}

fn add_header(
    headers: &mut HeaderMap,
    name: &http::HeaderName,
    value: &http::HeaderValue,
    keeps_others: bool,
) {
    match (HeaderName::from_bytes(name.as_ref()), HeaderValue::from_bytes(value.as_bytes())) {
        (Ok(name), Ok(value)) if keeps_others => headers.append(name, value),
        (Ok(name), Ok(value)) => drop(headers.insert(name, value)),
        _ => {}
    }
}
