//! Who is calling, from a verified JWT or a known API key. Anyone else is anonymous.

mod api_keys;
mod jwt;
mod key_set;
mod new_key;

use std::borrow::Cow;

use anyhow::Result;
use api_keys::ApiKeys;
pub(crate) use api_keys::ApiKeysSection;
use dripgate::http::Identity;
use http::HeaderMap;
use http::header::{AUTHORIZATION, AsHeaderName};
use jwt::Jwt;
pub(crate) use jwt::JwtSection;
pub(crate) use new_key::NewKey;
use sha2::{Digest as _, Sha256};

use crate::config::{Document, Files};

#[derive(Default)]
pub(crate) struct Identities {
    jwt: Option<Jwt>,
    api_keys: Option<ApiKeys>,
}

impl Identities {
    pub(crate) async fn load(
        document: &Document,
        previous: Option<&Self>,
        files: &mut Files,
    ) -> Result<Self> {
        let mut identities = Self::default();
        if let Some(section) = &document.sections.api_keys {
            identities.api_keys = Some(ApiKeys::load(section, document, files)?);
        }
        if let Some(section) = &document.sections.jwt {
            let previous = previous.and_then(|previous| previous.jwt.as_ref());
            identities.jwt = Some(Jwt::load(section, document, previous, files).await?);
        }
        Ok(identities)
    }

    pub(crate) fn are_unset(&self) -> bool {
        self.jwt.is_none() && self.api_keys.is_none()
    }

    /// A valid token wins. Credentials never mix, so one cannot lend its tier to another.
    pub(crate) fn of(&self, headers: &HeaderMap) -> Option<Cow<'_, Identity>> {
        let from_token = self.jwt.as_ref().and_then(|jwt| jwt.identify(bearer_token(headers)?));
        from_token
            .map(Cow::Owned)
            .or_else(|| self.api_keys.as_ref()?.identify(headers).map(Cow::Borrowed))
    }
}

/// A header's value, unless it has two: then there is no telling which the backend will read.
pub(crate) fn only_value(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&[u8]> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none()).map(|value| value.as_bytes().trim_ascii())
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = only_value(headers, AUTHORIZATION)?.split_at_checked("bearer".len())?;
    (scheme.eq_ignore_ascii_case(b"bearer") && token.first()?.is_ascii_whitespace())
        .then(|| token.trim_ascii())
}

pub(crate) type Digest = [u8; 32];

pub(crate) fn digest(secret: &[u8]) -> Digest {
    Sha256::digest(secret).into()
}

fn count_rejected(kind: &'static str) {
    metrics::counter!("dripgate_credentials_rejected_total", "kind" => kind).increment(1);
}
