//! The dynamic metadata of an answer, with the fields that envoyproxy/ratelimit gives it.

use prost_types::value::Kind;
use prost_types::{Struct, Value};
use serde_json::{Map, Value as Json, json};

use super::descriptor::{Found, MODEL_KEYS, model_of};
use super::messages::{Descriptor, Request};
use crate::envoy_config::Unit;

type Object = Map<String, Json>;

/// `open` has the descriptors that passed, but for those of a model whose quota is spent.
pub(super) fn of<'a>(
    request: &Request,
    open: impl Iterator<Item = (&'a Descriptor, &'a Found<'a>)>,
    has_quotas: bool,
) -> Struct {
    let (mut merged, mut backends) = (Object::new(), Vec::new());
    for (descriptor, found) in open {
        if let Some(listed) = found.listed {
            merge(&mut merged, &listed.metadata);
        }
        if let Some(model) = model_of(descriptor).filter(|_| has_quotas) {
            let names = MODEL_KEYS.into_iter().zip(model.map(String::from_utf8_lossy));
            let backend = Json::from_iter(names);
            backends.extend((!backends.contains(&backend)).then_some(backend));
        }
    }
    to_struct(present([
        ("domain", Some(String::from_utf8_lossy(&request.domain).into())),
        ("descriptors", Some(request.descriptors.iter().map(describe).collect())),
        ("hitsAddend", (request.hits_addend > 0).then(|| request.hits_addend.into())),
        ("metadata", (!merged.is_empty()).then_some(merged.into())),
        ("passedBackends", (!backends.is_empty()).then_some(backends.into())),
    ]))
}

fn describe(descriptor: &Descriptor) -> Json {
    let text = String::from_utf8_lossy;
    let entries =
        descriptor.entries.iter().map(|it| format!("{}={}", text(&it.key), text(&it.value)));
    let limit = descriptor.limit.as_ref().map(|limit| {
        let unit = Unit::numbered(limit.unit).map_or("unknown", |it| it.name).to_ascii_uppercase();
        json!(format!("requests_per_unit:{} unit:{unit}", limit.requests_per_unit))
    });
    let hits = descriptor.hits_addend.map(Json::from);
    present([("entries", Some(entries.collect())), ("limit", limit), ("hitsAddend", hits)]).into()
}

fn present<const N: usize>(fields: [(&str, Option<Json>); N]) -> Object {
    fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Mappings are joined, and of other values the earlier one stays.
fn merge(earlier: &mut Object, later: &Object) {
    for (name, value) in later {
        match (earlier.get_mut(name), value) {
            (Some(Json::Object(earlier)), Json::Object(later)) => merge(earlier, later),
            (Some(_), _) => {}
            (None, _) => drop(earlier.insert(name.clone(), value.clone())),
        }
    }
}

fn to_struct(object: Object) -> Struct {
    Struct { fields: object.into_iter().map(|(name, value)| (name, to_value(value))).collect() }
}

fn to_value(json: Json) -> Value {
    match json {
        Json::Null => Kind::NullValue(0).into(),
        Json::Bool(value) => value.into(),
        Json::Number(value) => value.as_f64().unwrap_or_default().into(),
        Json::String(value) => value.into(),
        Json::Array(values) => Vec::from_iter(values.into_iter().map(to_value)).into(),
        Json::Object(object) => Kind::StructValue(to_struct(object)).into(),
    }
}
