//! A file of API-key digests, each with the identity that it proves.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow, ensure};
use dripgate::http::Identity;
use dripgate::internal::{Spanned, with_key_digest};
use http::HeaderName;
use http::header::AUTHORIZATION;

use super::{Digest, bearer, digest};
use crate::config::{ApiKeysSection, Document};
use crate::files::Files;

pub(crate) const DIGEST_PREFIX: &str = "sha256:";
/// A file that was cut to nothing must not revoke every key, so having none takes this setting.
const ALLOW_EMPTY: &str = "allow_empty";

pub(super) struct ApiKeys {
    /// The header that holds nothing but keys, if there is one.
    pub(super) own_header: Option<HeaderName>,
    pub(super) are_in_authorization: bool,
    owners: HashMap<Digest, Identity>,
}

impl ApiKeys {
    pub(super) fn load(
        section: &ApiKeysSection,
        document: &Document,
        files: &mut Files,
    ) -> Result<Self> {
        let header = match &section.header {
            Some(name) => name.get_ref().parse().map_err(|error| document.error(name, error))?,
            None => HeaderName::from_static("x-api-key"),
        };
        let are_in_authorization = section.header.is_none() || header == AUTHORIZATION;
        let own_header = Some(header).filter(|header| header != AUTHORIZATION);
        let path = document.resolve(&section.file);
        let text = files.read(&path).map_err(|error| match path.try_exists() {
            Ok(false) => {
                anyhow!("{error:#}; `dripgate api-key USER >> {}` makes it", path.display())
            }
            _ => error,
        })?;
        let owners = parse(&text).with_context(|| path.display().to_string())?;
        Ok(Self { own_header, are_in_authorization, owners })
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &Identity> {
        self.owners.values()
    }

    pub(super) fn owner_of(&self, key: &[u8]) -> Option<&Identity> {
        self.owners.get(&digest(key))
    }

    /// A file for that header alone may list its whole values, with the scheme.
    pub(super) fn owner_of_authorization(&self, value: &[u8]) -> Option<&Identity> {
        let Some(key) = bearer(value) else { return self.owner_of(value) };
        self.owner_of(key).or_else(|| self.own_header.is_none().then(|| self.owner_of(value))?)
    }
}

fn parse(text: &str) -> Result<HashMap<Digest, Identity>> {
    parse_in_batches(text, first_batch)
}

/// Errors give a line's number and never its text, in case someone pasted a key there.
fn parse_in_batches(
    text: &str,
    first_batch: fn(&str) -> &str,
) -> Result<HashMap<Digest, Identity>> {
    let bad_entry = |offset: usize| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        anyhow!(
            "line {line} repeats a key, or is not an entry such as \
             \"{DIGEST_PREFIX}<64 hex digits>\" = {{ user = \"alice\" }}; \
             `dripgate api-key` makes entries"
        )
    };
    let (mut owners, mut may_be_empty, mut start) = (HashMap::new(), false, 0);
    while start < text.len() {
        let batch = first_batch(&text[start..]);
        let mut entries: BTreeMap<Spanned<String>, toml::Value> = toml::from_str(batch)
            .map_err(|error| bad_entry(start + error.span().map_or(0, |span| span.start)))?;
        may_be_empty |= entries.remove(ALLOW_EMPTY).and_then(|it| it.as_bool()) == Some(true);
        for (name, fields) in entries {
            let bad_entry = || bad_entry(start + name.span().start);
            let (digest, owner) = read_entry(name.get_ref(), fields).ok_or_else(bad_entry)?;
            match owners.insert(digest, owner) {
                None => {}
                // An entry whose dotted keys lie far apart is whole only in the whole file.
                Some(_) if start > 0 => return parse_in_batches(text, |all| all),
                Some(_) => return Err(bad_entry()),
            }
        }
        start += batch.len();
    }
    ensure!(
        may_be_empty || !owners.is_empty(),
        "it holds no keys; if that is meant, write `{ALLOW_EMPTY} = true` in it"
    );
    Ok(owners)
}

/// Parsed TOML takes many times the size of its text, so a long file is cut where an entry begins.
fn first_batch(text: &str) -> &str {
    const BATCH_ENTRIES: usize = 1000;
    let lines = text.match_indices('\n').map(|(end, _)| end + 1);
    let mut entries = lines.filter_map(|start| {
        let name = text[start..].trim_start_matches('[').strip_prefix(['"', '\''])?;
        Some((start, name.strip_prefix(DIGEST_PREFIX)?.get(..64)?))
    });
    // An entry in dotted keys takes several lines.
    let cut = entries.nth(BATCH_ENTRIES).and_then(|(_, last)| entries.find(|it| it.1 != last));
    cut.map_or(text, |(start, _)| &text[..start])
}

fn read_entry(name: &str, fields: toml::Value) -> Option<(Digest, Identity)> {
    let digest = hex::FromHex::from_hex(name.strip_prefix(DIGEST_PREFIX)?).ok()?;
    let fields: BTreeMap<String, String> = fields.try_into().ok()?;
    let owner = fields.iter().fold(Identity::new(), |owner, (field, value)| match &**field {
        "tier" => owner.with_tier(value),
        _ => owner.with(field, value),
    });
    Some((digest, with_key_digest(owner, &digest)))
}
