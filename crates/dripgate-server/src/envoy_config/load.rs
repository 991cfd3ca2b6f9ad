//! Checks the files as envoyproxy/ratelimit does, and makes a tree of each domain.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dripgate::OnOutage;
use foldhash::HashMap;
use serde_saphyr::Spanned;

use super::rule::{self, Level};
use super::tree::{Counted, Node, NodeLimit};
use super::yaml::{Mapping, Place};
use super::{Listed, Unit, ValueMetric};
use crate::files::Files;

/// A link to a parent directory ends here.
const MAX_DIRECTORY_DEPTH: usize = 8;
const MAX_ERROR_LINE_BYTES: usize = 600;

#[derive(Default)]
pub(super) struct Loader {
    pub(super) on_outage: OnOutage,
    pub(super) merges_domains: bool,
    pub(super) domains: HashMap<String, Node>,
    pub(super) listed: Vec<Listed>,
    pub(super) warnings: Vec<String>,
    /// Where each domain was first found.
    origins: HashMap<String, String>,
}

/// Where in which file a descriptor stands.
struct Position<'a> {
    file: &'a str,
    domain: &'a str,
    path: Vec<Level>,
}

impl Loader {
    pub(super) fn new(on_outage: OnOutage, merges_domains: bool) -> Self {
        Self { on_outage, merges_domains, ..Self::default() }
    }

    /// Reads a file, or all that a directory holds.
    pub(super) fn read(&mut self, path: &Path, depth: usize, files: &mut Files) -> Result<()> {
        if !path.is_dir() {
            return self.add_file(&path.display().to_string(), &files.read(path)?).map_err(clipped);
        }
        let shown = path.display();
        ensure!(
            depth < MAX_DIRECTORY_DEPTH,
            "{shown} is over {MAX_DIRECTORY_DEPTH} directories deep"
        );
        files.list(path)?.iter().try_for_each(|child| self.read(child, depth + 1, files))
    }

    fn add_file(&mut self, file: &str, text: &str) -> Result<()> {
        let root = Mapping::parse(file, text)?;
        let domain = root.domain.as_deref().unwrap_or_default();
        ensure!(!domain.is_empty(), "{file} has no `domain`");
        if let Some(first) = self.origins.insert(domain.to_owned(), file.to_owned()) {
            ensure!(
                self.merges_domains,
                "{first} and {file} both have the domain {domain:?}; --envoy-merge-domains joins them"
            );
        }
        self.warn(&root, Place::File, file);
        let mut tree = self.domains.remove(domain).unwrap_or_default();
        self.add_children(&mut tree, &root, &mut Position { file, domain, path: Vec::new() })?;
        self.domains.insert(domain.to_owned(), tree);
        Ok(())
    }

    fn add_children(&mut self, parent: &mut Node, of: &Mapping, at: &mut Position) -> Result<()> {
        for Spanned { value: descriptor, referenced, .. } in of.descriptors.iter().flatten() {
            let line = format!("{}:{}", at.file, referenced.line());
            let (key, value) = (descriptor.key.clone(), descriptor.value.clone());
            let (key, value) = (key.unwrap_or_default(), value.unwrap_or_default());
            ensure!(!key.is_empty(), "{line}: the descriptor has no `key`");
            let (is_wildcard, is_shared) =
                (value.contains('*'), descriptor.share_threshold == Some(true));
            ensure!(
                is_wildcard || !is_shared,
                "{line}: `share_threshold` needs a `value` with a *"
            );
            self.warn(descriptor, Place::Descriptor, &line);

            let counts_each_value = value.is_empty() || is_wildcard && !is_shared;
            let value_to_metric = descriptor.value_to_metric == Some(true);
            at.path.push(Level {
                key: key.clone(),
                value: value.clone(),
                counts_each_value,
                value_to_metric,
            });
            let mut node = Node { counts_each_value, ..Node::default() };
            if let Some(Spanned { value: limit, referenced, .. }) = descriptor.rate_limit.as_deref()
            {
                let line = format!("{}:{}", at.file, referenced.line());
                self.warn(limit, Place::RateLimit, &line);
                node.limit = Some(self.limit(descriptor, limit, at).context(line)?);
            }
            self.add_children(&mut node, descriptor, at)?;

            let siblings = parent.children.entry(key).or_default();
            let is_repeated = if is_wildcard {
                let is_repeated = siblings.wildcards.iter().any(|(pattern, _)| *pattern == value);
                siblings.wildcards.push((value, node));
                is_repeated
            } else if value.is_empty() {
                siblings.any.replace(node).is_some()
            } else {
                siblings.exact.insert(value, node).is_some()
            };
            let described = || rule::describe(at.domain, &at.path);
            ensure!(!is_repeated, "{line}: duplicate descriptor ({})", described());
            at.path.pop();
        }
        Ok(())
    }

    fn limit(&mut self, descriptor: &Mapping, limit: &Mapping, at: &Position) -> Result<NodeLimit> {
        let name = limit.name.clone().unwrap_or_default();
        let replaced = |it: &Mapping| match it.name.as_deref().unwrap_or_default() {
            "" => bail!("an entry of `replaces` has no `name`"),
            other if other == name => bail!("{name:?} `replaces` itself"),
            other => Ok(other.to_owned()),
        };
        let replaces = limit.replaces.iter().flatten().map(replaced).collect::<Result<_>>()?;
        let written = limit.unit.as_deref().unwrap_or_default();
        let counted = match (limit.unlimited == Some(true), Unit::named(written)) {
            (true, Some(_)) => bail!("an `unlimited` rate limit takes no `unit`"),
            (true, None) => None,
            (false, None) => {
                let written = &written[..written.floor_char_boundary(40)];
                bail!("the `unit` is {written:?}, but must be one of {}", Unit::names().join(", "))
            }
            (false, Some(unit)) => {
                let count = limit.requests_per_unit.unwrap_or(0);
                let builder = rule::builder(at.domain, &at.path, self.on_outage);
                let builder = builder.limit(rule::window(count, unit));
                let is_shadow = descriptor.shadow_mode == Some(true);
                let rule = rule::build(if is_shadow { builder.shadow() } else { builder })?;
                Some(Counted { rule, count, unit })
            }
        };
        let described = rule::describe(at.domain, &at.path);
        self.listed.push(Listed { descriptor: described, counted: counted.clone() });
        let is_detailed = descriptor.detailed_metric == Some(true);
        Ok(NodeLimit {
            name,
            replaces,
            is_quota: descriptor.quota_mode == Some(true),
            counted,
            value_metric: ValueMetric::of(at.domain, &at.path, is_detailed).map(Box::new),
            metadata: descriptor.metadata.clone().unwrap_or_default(),
        })
    }

    fn warn(&mut self, mapping: &Mapping, place: Place, line: &str) {
        for setting in mapping.misplaced(place) {
            self.warnings.push(format!("{line}: `{setting}` has no effect at this depth"));
        }
    }
}

/// An error quotes the file, in which one word may be megabytes long.
fn clipped(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    let lines = text.lines().map(|line| &line[..line.floor_char_boundary(MAX_ERROR_LINE_BYTES)]);
    anyhow!(Vec::from_iter(lines).join("\n"))
}
