//! A body is charged to the value that a backend's parser finds in it, or is refused.

#![no_main]

use std::sync::LazyLock;

use dripgate::http::{Client, Content, Finding, Gate, Reason, Request};
use dripgate::{Key, RateLimiter};
use serde_json::{Value, json};
use url::form_urlencoded;

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

static FLAT: LazyLock<Field> = LazyLock::new(|| Field::new("email", "/email", "email"));
static NESTED: LazyLock<Field> =
    LazyLock::new(|| Field::new("user.email", "/user/email", "user[email]"));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    // The first line also serves as a content type, with the rest as its body.
    let own = text.split_once('\n').map(|(kind, body)| (kind, body.as_bytes()));
    for field in [&*FLAT, &*NESTED] {
        for (kind, body) in [(JSON, bytes), (FORM, bytes)].into_iter().chain(own) {
            let Ok(charged) = field.key(kind, body) else { continue };
            for value in field.backend_readings(kind, body) {
                let alone = field.key(FORM, form(&[(field.in_form, &value)]).as_bytes());
                // A blank value is nobody's.
                if let Some(alone) = alone.ok().filter(|it| Ok(it) != field.key(JSON, b"").as_ref())
                {
                    assert_eq!(charged, alone, "{kind}: {value:?}");
                }
            }
        }
    }

    // No password changes whose attempt it is.
    let als = FLAT.key(FORM, b"email=al");
    assert_eq!(FLAT.key(FORM, form(&[("password", &text), ("email", "al")]).as_bytes()), als);
    let found = FLAT.key(JSON, json!({"email": "al", "password": text}).to_string().as_bytes());
    assert!(
        found == als || (text.contains('&') && found == Err(Reason::AmbiguousKey)),
        "{found:?}"
    );
});

fn form(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// A gate that is keyed by one field, and that field's names.
struct Field {
    gate: Gate,
    in_json: &'static str,
    in_form: &'static str,
}

impl Field {
    fn new(name: &str, in_json: &'static str, in_form: &'static str) -> Self {
        let rules = format!(
            "rule = [
                {{ name = 'who', match = '/', key = 'body.{name}', guard = 'ip', limits.a = '1/s' }},
                {{ name = 'ip', limits.a = '1/s' }},
            ]"
        );
        Self { gate: Gate::new(RateLimiter::in_memory(), rules.parse().unwrap()), in_json, in_form }
    }

    fn key(&self, kind: &str, body: &[u8]) -> Result<Key, Reason> {
        let headers = [("content-type", kind)];
        let request = Request::new("POST", "/", Client::Peer([192, 0, 2, 7].into()));
        let request = request.with_headers(&headers).with_content(Content::Whole(body));
        match self.gate.explain(&request).remove(0).finding {
            Finding::Applies { key, .. } => Ok(key),
            Finding::Rejects(rejection) => Err(rejection.reason()),
            Finding::Skipped(why) => panic!("{why}"),
        }
    }

    /// What serde_json finds whatever the type says, and a parser of forms unless it says JSON.
    fn backend_readings(&self, kind: &str, body: &[u8]) -> Vec<String> {
        let document: Value = serde_json::from_slice(body).unwrap_or_default();
        let in_json = document.pointer(self.in_json).and_then(|value| match value {
            Value::Null => None,
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        });
        let is_form = !kind.to_ascii_lowercase().contains("json") && !document.is_object();
        let pairs =
            form_urlencoded::parse(body).filter(|(name, _)| is_form && name == self.in_form);
        pairs.map(|(_, value)| value.into_owned()).chain(in_json).collect()
    }
}
