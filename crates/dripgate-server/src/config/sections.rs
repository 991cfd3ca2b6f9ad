//! The sections of the rules file that only the server reads.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dripgate::internal::Spanned;
use jsonwebtoken::Algorithm;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::list::List;

#[derive(Deserialize)]
pub(crate) struct Sections {
    #[serde(default)]
    pub(crate) upstream: Vec<UpstreamSection>,
    pub(crate) jwt: Option<Spanned<JwtSection>>,
    pub(crate) api_keys: Option<ApiKeysSection>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct UpstreamSection {
    pub(crate) url: Spanned<String>,
    pub(crate) host: Option<Spanned<String>>,
    pub(crate) prefix: Option<Spanned<String>>,
    pub(crate) ca_file: Option<PathBuf>,
    #[serde(default)]
    pub(crate) http2: bool,
    #[serde(default)]
    pub(crate) rewrite_host: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ApiKeysSection {
    pub(crate) file: PathBuf,
    pub(crate) header: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JwtSection {
    pub(crate) algorithms: Spanned<List<Algorithm>>,
    /// Known only so that it can be refused without showing its line.
    pub(crate) secret: Option<Spanned<IgnoredAny>>,
    pub(crate) secret_env: Option<Spanned<String>>,
    pub(crate) secret_file: Option<Spanned<PathBuf>>,
    pub(crate) public_key_file: Option<Spanned<PathBuf>>,
    pub(crate) jwks_file: Option<Spanned<PathBuf>>,
    pub(crate) jwks_url: Option<Spanned<String>>,
    pub(crate) ca_file: Option<PathBuf>,
    #[serde(default)]
    pub(crate) issuer: List<String>,
    #[serde(default)]
    pub(crate) audience: List<String>,
    pub(crate) identity: Option<BTreeMap<String, String>>,
    pub(crate) tier: Option<String>,
}
