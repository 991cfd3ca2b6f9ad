//! The services behind the gateway: which one serves a request, and the connections to it.

mod early_answer;
mod failure;
mod multiplex;
mod pool;
mod quota;
mod upload;

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dripgate::http::{canonical_path, host_name};
pub(crate) use failure::Failure;
pub(crate) use pool::{Download, Pool};
pub(crate) use quota::Quota;
pub(crate) use upload::{Consent, Upload};

use crate::config::{Document, UpstreamSection};
use crate::files::Files;
use crate::net::{Origin, is_host};

pub(crate) struct Upstream {
    pub(crate) origin: Arc<Origin>,
    pub(crate) http2: bool,
    pub(crate) rewrite_host: bool,
    host: Option<String>,
    /// Has no trailing slash, so the prefix of every path is empty.
    prefix: String,
}

impl Upstream {
    /// The most specific comes first: a host before none, then the longer prefix.
    pub(crate) fn load_all(
        default_url: Option<&str>,
        document: Option<&Document>,
        files: &mut Files,
    ) -> Result<Vec<Self>> {
        let mut upstreams = Vec::new();
        if let Some(url) = default_url {
            let origin = Origin::new(url, None, files);
            upstreams.push(origin.and_then(Self::for_everything).context("--upstream")?);
        }
        if let Some(document) = document {
            for section in &document.sections.upstream {
                let upstream = Self::load(section, document, files)?;
                if upstreams
                    .iter()
                    .any(|it| it.host == upstream.host && it.prefix == upstream.prefix)
                {
                    let message = "--upstream or another [[upstream]] serves the same requests: \
                                   give this one its own `host` or `prefix`";
                    return Err(document.error(&section.url, message));
                }
                upstreams.push(upstream);
            }
        }
        upstreams.sort_by_key(|it| Reverse((it.host.is_some(), it.prefix.len())));
        Ok(upstreams)
    }

    fn for_everything(origin: Origin) -> Result<Self> {
        ensure!(
            origin.url().path() == "/" && origin.url().query().is_none(),
            "the URL cannot have a path, since paths are forwarded as they came: use {origin}"
        );
        let origin = Arc::new(origin);
        Ok(Self { origin, http2: false, rewrite_host: false, host: None, prefix: String::new() })
    }

    fn load(section: &UpstreamSection, document: &Document, files: &mut Files) -> Result<Self> {
        let ca_file = section.ca_file.as_ref().map(|path| document.resolve(path));
        let mut upstream = Origin::new(section.url.get_ref(), ca_file.as_deref(), files)
            .and_then(Self::for_everything)
            .with_context(|| format!("the upstream on {}", document.line_of(&section.url)))?;
        upstream.http2 = section.http2;
        upstream.rewrite_host = section.rewrite_host;
        if let Some(host) = &section.host {
            let name = host.get_ref().trim_end_matches('.');
            if !is_host(name.as_bytes()) || host_name(name) != name {
                let message = "expected one name such as \"api.example.com\", with no port";
                return Err(document.error(host, message));
            }
            upstream.host = Some(name.to_ascii_lowercase());
        }
        if let Some(prefix) = &section.prefix {
            if !prefix.get_ref().starts_with('/') || prefix.get_ref().contains(['*', '{', '?']) {
                let message = "expected the start of a path such as \"/api\", with no wildcard";
                return Err(document.error(prefix, message));
            }
            upstream.prefix = canonical_path(prefix.get_ref()).trim_end_matches('/').to_owned();
        }
        Ok(upstream)
    }

    pub(crate) fn serves<'a>(
        &self,
        host: impl Fn() -> &'a str,
        path: impl Fn() -> &'a str,
    ) -> bool {
        let under_prefix = |rest: &str| rest.is_empty() || rest.starts_with('/');
        self.host.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(host()))
            && (self.prefix.is_empty()
                || path().strip_prefix(&self.prefix).is_some_and(under_prefix))
    }
}
