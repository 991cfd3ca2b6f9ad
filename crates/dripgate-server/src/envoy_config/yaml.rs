//! One file of envoyproxy/ratelimit, as it is written.

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_saphyr::Spanned;

/// A mapping at any depth. That service knows one set of keys, and ignores those that are out of place.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Mapping {
    pub(super) domain: Option<String>,
    pub(super) descriptors: Option<Vec<Spanned<Mapping>>>,
    pub(super) key: Option<String>,
    pub(super) value: Option<String>,
    pub(super) rate_limit: Option<Box<Spanned<Mapping>>>,
    pub(super) shadow_mode: Option<bool>,
    pub(super) quota_mode: Option<bool>,
    pub(super) share_threshold: Option<bool>,
    pub(super) unit: Option<String>,
    pub(super) requests_per_unit: Option<u32>,
    pub(super) unlimited: Option<bool>,
    pub(super) name: Option<String>,
    pub(super) replaces: Option<Vec<Mapping>>,
    pub(super) detailed_metric: Option<bool>,
    pub(super) value_to_metric: Option<bool>,
    pub(super) metadata: Option<serde_json::Map<String, serde_json::Value>>,
}

/// What a mapping stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    File,
    Descriptor,
    RateLimit,
}

impl Mapping {
    pub(super) fn parse(file: &str, text: &str) -> Result<Self> {
        let options = serde_saphyr::options! {
            // That service reads YAML 1.1.
            legacy_octal_numbers: true,
            // The lines around an error may hold API keys.
            with_snippet: false,
            // A thousand customers may share one anchor. The other budgets bound what aliases expand to.
            budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_merge_keys: 50_000 },
        };
        // This passes over empty documents, such as the one after a last `---`.
        let mut documents = serde_saphyr::from_multiple_with_options::<Self>(text, options)
            .map_err(|error| anyhow!("{file}: {error}"))?;
        ensure!(documents.len() <= 1, "{file} has several YAML documents: give each a file");
        documents.pop().ok_or_else(|| anyhow!("{file} has no `domain`"))
    }

    /// The settings that it has, and that belong in another place.
    pub(super) fn misplaced(&self, place: Place) -> impl Iterator<Item = &'static str> {
        use Place::{Descriptor, File, RateLimit};
        let settings = [
            ("domain", self.domain.is_some(), place == File),
            ("descriptors", self.descriptors.is_some(), place != RateLimit),
            ("key", self.key.is_some(), place == Descriptor),
            ("value", self.value.is_some(), place == Descriptor),
            ("rate_limit", self.rate_limit.is_some(), place == Descriptor),
            ("shadow_mode", self.shadow_mode == Some(true), place == Descriptor),
            ("quota_mode", self.quota_mode == Some(true), place == Descriptor),
            ("share_threshold", self.share_threshold == Some(true), place == Descriptor),
            ("detailed_metric", self.detailed_metric == Some(true), place == Descriptor),
            ("value_to_metric", self.value_to_metric == Some(true), place == Descriptor),
            ("metadata", self.metadata.is_some(), place == Descriptor),
            ("unit", self.unit.is_some(), place == RateLimit),
            ("requests_per_unit", self.requests_per_unit.is_some(), place == RateLimit),
            ("unlimited", self.unlimited == Some(true), place == RateLimit),
            // Envoy Gateway names each file's configuration.
            ("name", self.name.is_some(), place != Descriptor),
            ("replaces", self.replaces.is_some(), place == RateLimit),
        ];
        settings.into_iter().filter(|&(_, is_set, fits)| is_set && !fits).map(|(name, ..)| name)
    }
}
