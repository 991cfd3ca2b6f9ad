//! The W3C extended format, in which a `#Fields:` line names the columns of the lines below it.
//! IIS parts them with spaces, and CloudFront with tabs. Times are in UTC.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::Kind;
use super::fields::{FORWARDED_FOR, Fields, is_given, parse_address};
use super::time::Written;
use super::words::{after_shape, decode_hex, values};

pub(super) const FIELDS: &str = "#Fields:";

pub(super) fn is_directive(line: &str) -> bool {
    [FIELDS, "#Version:", "#Software:", "#Date:", "#Start-Date:", "#End-Date:", "#Remark:"]
        .iter()
        .any(|name| line.starts_with(name))
}

/// Their names, in lower case.
pub(super) struct Columns(Vec<String>);

impl Columns {
    pub(super) fn new(names: &str) -> Self {
        Self(names.split_ascii_whitespace().map(str::to_ascii_lowercase).collect())
    }

    pub(super) fn read(&self, line: &str, fields: &mut Fields<'_>) -> Option<()> {
        let (count, is_cloudfront) = (self.0.len(), line.contains('\t'));
        let separator = if is_cloudfront { '\t' } else { ' ' };
        let mut row = Vec::from_iter(line.split(separator).take(count + 1));
        // The format allows spaces within quotes, though IIS writes none.
        if row.len() > count && !is_cloudfront {
            row = values(line).take(count + 1).collect();
        }
        if row.len() != count {
            return None;
        }
        let cells = self.0.iter().map(String::as_str).zip(row.iter().copied());
        read_cells(cells, is_cloudfront, fields)
    }
}

/// CloudFront's JSON, which has a member for each column.
pub(super) fn read_json(line: &str, fields: &mut Fields<'_>) -> Option<()> {
    let members: Map<String, Value> = serde_json::from_str(line).ok()?;
    members.get("cs-uri-stem")?;
    let cells = Vec::from_iter(members.into_iter().filter_map(|(name, value)| match value {
        Value::String(text) => Some((name.to_ascii_lowercase(), text)),
        Value::Number(number) => Some((name.to_ascii_lowercase(), number.to_string())),
        _ => None,
    }));
    read_cells(cells.iter().map(|(name, value)| (&**name, &**value)), true, fields)
}

/// Each cell is a column's name and its value.
fn read_cells<'c>(
    cells: impl Iterator<Item = (&'c str, &'c str)> + Clone,
    is_cloudfront: bool,
    fields: &mut Fields<'_>,
) -> Option<()> {
    let cell = |name| cells.clone().find(|it| it.0 == name && is_given(it.1)).map(|it| it.1);
    fields.time = match (cell("date"), cell("time")) {
        // A line of another format may happen to have as many words.
        (_, Some(time)) if after_shape(time, "00:00").is_none() => return None,
        (Some(date), Some(time)) => Some(Written::Text(format!("{date}T{time}Z").into())),
        _ => cell("timestamp(ms)")
            .or(cell("timestamp"))
            .map(|it| Written::Text(it.to_owned().into())),
    };
    // CloudFront encodes every value, and so a URL twice.
    let decode = |value| if is_cloudfront { decode_hex(value, b'%') } else { Cow::from(value) };
    fields.address = cell("c-ip").and_then(parse_address);
    fields.method = cell("cs-method").map(|it| it.to_owned().into());
    fields.status = cell("sc-status").and_then(|it| it.parse().ok()).unwrap_or_default();
    fields.target = match (cell("cs-uri-stem"), cell("cs-uri-query")) {
        (Some(path), Some(query)) => Some(format!("{}?{}", decode(path), decode(query)).into()),
        (path, _) => path.or(cell("cs-uri")).map(|it| decode(it).into_owned().into()),
    };
    // In CloudFront's log, `cs(Host)` is the distribution's own name.
    let host = ["x-host-header", "cs-host", "cs(host)"].into_iter().find_map(cell);
    fields.keep_header("host", host.unwrap_or_default());

    for (column, value) in cells {
        let within = |start| column.strip_prefix(start)?.strip_suffix(')');
        let (kind, name) = match (within("cs("), within("sc(")) {
            _ if column == "cs-username" => (Kind::Identity, "user"),
            (Some("host"), _) => continue,
            (_, Some(name)) => (Kind::ResponseHeader, name),
            // IIS's custom fields are most often named after their headers.
            (name, _) => (Kind::Header, name.unwrap_or(column)),
        };
        let Some(position) = fields.position(kind, name) else { continue };
        // IIS writes a plus for a space. In other headers, a plus may well be one.
        if !is_cloudfront && matches!(name, FORWARDED_FOR | "user-agent") {
            fields.keep(position, &value.replace('+', " "));
        } else {
            fields.keep(position, &decode(value));
        }
    }
    Some(())
}
