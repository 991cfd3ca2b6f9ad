//! Reads a TOML document into the builders that code uses too.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashSet;
use toml::Spanned;
use toml::de::DeTable;

use super::field::{Field, fields_of};
use super::variants::{Changes, Override, position_of_limit};
use super::{
    ErrorStyle, HeaderStyle, Preflights, Result, Rule, RuleBuilder, Rules, RulesBuilder,
    RulesError, read_limit, read_policy,
};
use crate::Limit;

pub(super) const SECTIONS: [&str; 3] = ["rule", "client_ip", "response"];

const RULE_FIELDS: [&str; 23] = [
    "name",
    "match",
    "except",
    "hosts",
    "key",
    "ipv6_prefix",
    "guard",
    "trusted_headers",
    "limits",
    "tiers",
    "tier_order",
    "overrides",
    "allow",
    "deny",
    "preflights",
    "cost",
    "cost_header",
    "cost_body",
    "refund_on",
    "ban",
    "on_outage",
    "instances",
    "shadow",
];

/// Also gives a reader for any further overrides of each rule.
pub(super) fn document(
    table: &DeTable<'_>,
    other_sections: &[&str],
) -> Result<(RulesBuilder, Vec<OverrideReader>)> {
    let (mut rules, mut readers) = (Rules::builder(), Vec::new());
    for section in fields_of(table) {
        match section.name {
            "rule" => {
                (rules.rules, readers) = section.items().iter().map(rule).collect::<Result<_>>()?
            }
            "client_ip" => client_ip(&section, &mut rules)?,
            "response" => response(&section, &mut rules)?,
            name if other_sections.contains(&name) => {}
            name if RULE_FIELDS.contains(&name) => {
                return Err(section.unknown(&[]).with_help("it belongs under a [[rule]] line"));
            }
            _ => return Err(section.unknown(&[&SECTIONS, other_sections].concat())),
        }
    }
    Ok((rules, readers))
}

fn client_ip(section: &Field<'_>, rules: &mut RulesBuilder) -> Result<()> {
    for field in section.fields("[client_ip]")? {
        match field.name {
            "trusted_proxies" => rules.trusted_proxies = field.texts()?,
            "header" => rules.client_ip_header = field.text()?,
            "ipv6_prefix" => rules.ipv6_prefix = field.number()?,
            _ => return Err(field.unknown(&["trusted_proxies", "header", "ipv6_prefix"])),
        }
    }
    Ok(())
}

fn response(section: &Field<'_>, rules: &mut RulesBuilder) -> Result<()> {
    for field in section.fields("[response]")? {
        match field.name {
            "headers" => {
                rules.header_style = field.choice(&[
                    ("ietf", HeaderStyle::Ietf),
                    ("legacy", HeaderStyle::Legacy),
                    ("both", HeaderStyle::Both),
                    ("none", HeaderStyle::None),
                ])?;
            }
            "errors" => {
                let choices = [("problem", ErrorStyle::Problem), ("openai", ErrorStyle::OpenAi)];
                rules.error_style = field.choice(&choices)?;
            }
            "cors_origins" => rules.cors_origins = field.texts()?,
            _ => return Err(field.unknown(&["headers", "errors", "cors_origins"])),
        }
    }
    Ok(())
}

fn rule(table: &Field<'_>) -> Result<(RuleBuilder, OverrideReader)> {
    let fields = table.fields("[[rule]]")?;
    let mut rule = Rule::builder("");
    for field in &fields {
        match field.name {
            "name" => rule.name = field.text()?,
            "match" if field.items().is_empty() => {
                return Err(RulesError::at(field.span(), "an empty `match` would limit nothing")
                    .with_help(
                        "write [\"/**\"] for every path, or leave it out to use the rule by name",
                    ));
            }
            "match" => rule.patterns = field.texts()?,
            "except" => rule.exceptions = field.texts()?,
            "hosts" => rule.hosts = field.texts()?,
            "key" => rule.key = field.texts()?,
            "ipv6_prefix" => rule.ipv6_prefix = Some(field.number()?),
            "guard" => rule.guard = Some(field.text()?),
            "trusted_headers" => rule.trusted_headers = field.texts()?,
            "tier_order" => rule.tier_order = field.texts()?,
            "allow" => rule.allow = field.texts()?,
            "deny" => rule.deny = field.texts()?,
            "preflights" => {
                let choices = [("separate", Preflights::Separate), ("shared", Preflights::Shared)];
                rule.preflights = field.choice(&choices)?;
            }
            "cost" => rule.cost = field.number()?,
            "cost_body" => rule.cost_body = Some(field.text()?),
            "cost_header" => rule.cost_header = Some(field.text()?),
            "refund_on" => rule.refund_on = field.texts()?,
            "ban" => rule.ban = Some(read_policy::ban(field)?),
            "on_outage" => rule.on_outage = field.choice(&read_policy::FALLBACKS)?,
            "shadow" => rule.is_shadow = field.flag()?,
            // These depend on other fields, which may come later.
            "limits" | "tiers" | "overrides" | "instances" => {}
            _ => return Err(field.unknown(&RULE_FIELDS)),
        }
    }
    let named = |name| fields.iter().find(|field| field.name == name);
    if named("name").is_none() {
        return Err(RulesError::at(table.span(), "the rule has no name")
            .with_help("add one, as in name = \"api\""));
    }
    if let Some(field) = named("instances") {
        rule.on_outage = read_policy::with_instances(rule.on_outage, field)?;
    }

    let inner = |name, example| named(name).map_or(Ok(Vec::new()), |field| field.fields(example));
    for field in inner("limits", "limits.minute = \"100/min\"")? {
        rule.limits.push(read_limit::read(&field, None)?);
    }
    // Each tier and override searches the limits, so too many of those are refused first.
    rule.base_policy()?;
    let base = rule.limits.clone();
    for tier in inner("tiers", "tiers.premium.minute = \"1000/min\"")? {
        rule.tiers.push((tier.name_text(), changes(&tier, &base)?));
    }
    let mut reader = OverrideReader { base, key_parts: rule.key.len(), seen: HashSet::default() };
    reader.read_rule(&fields, &mut rule.overrides)?;
    Ok((rule, reader))
}

/// Reads the overrides of one rule, and keeps equal changes once.
pub(super) struct OverrideReader {
    base: Vec<Limit>,
    pub(super) key_parts: usize,
    seen: HashSet<Arc<Changes>>,
}

impl OverrideReader {
    /// Reads a document of only overrides. `place` tells where a span of it lies in the file.
    pub(super) fn read_batch(
        &mut self,
        batch: &DeTable<'_>,
        place: impl Fn(Range<usize>) -> Range<usize>,
    ) -> Result<impl Iterator<Item = Override>> {
        let mut found = Vec::new();
        for rule in fields_of(batch).iter().flat_map(Field::items) {
            let read = rule.fields("[[rule]]").and_then(|it| self.read_rule(&it, &mut found));
            read.map_err(|error| error.moved(&place))?;
        }
        let placed = move |(key, changes): Override| {
            (Spanned::new(place(key.span()), key.into_inner()), changes)
        };
        Ok(found.into_iter().map(placed))
    }

    fn read_rule(&mut self, fields: &[Field<'_>], found: &mut Vec<Override>) -> Result<()> {
        let Some(table) = fields.iter().find(|it| it.name == "overrides") else { return Ok(()) };
        let firsts = table.fields("overrides.alice.minute = \"1000/min\"")?;
        firsts.iter().try_for_each(|first| self.descend(first, &[], found))
    }

    /// Goes through one table for each part of the rule's key.
    fn descend(
        &mut self,
        field: &Field<'_>,
        outer: &[String],
        found: &mut Vec<Override>,
    ) -> Result<()> {
        let values = [outer, &[field.name.to_owned()]].concat();
        if values.len() < self.key_parts {
            let example = "overrides.acme.alice.minute, with a value for each part of the key";
            return field
                .fields(example)?
                .iter()
                .try_for_each(|it| self.descend(it, &values, found));
        }
        let changes = changes(field, &self.base)?;
        let shared = self.seen.get(&changes).cloned().unwrap_or_else(|| changes.into());
        self.seen.insert(Arc::clone(&shared));
        found.push((Spanned::new(field.name_span.clone(), values), shared));
        Ok(())
    }
}

fn changes(field: &Field<'_>, base: &[Limit]) -> Result<Changes> {
    if is_unlimited(field) {
        return Ok(Changes::Unlimited);
    }
    if field.choice(&[("blocked", ())]).is_ok() {
        return Ok(Changes::Blocked);
    }
    let first = base.first().map_or("minute", Limit::name);
    let change = |limit: &Field<'_>| {
        let position = position_of_limit(base, limit.name).map_err(|error| {
            // An unquoted address falls apart at its dots, and its second piece ends up here.
            let help =
                format!("{} (a key with dots in it needs quotes)", error.help().unwrap_or(""));
            let error = if limit.is_table() { error.with_help(help) } else { error };
            error.spanning(limit.name_span.clone())
        })?;
        let read = (!is_unlimited(limit)).then(|| read_limit::read(limit, Some(&base[position])));
        Ok((limit.name_text(), read.transpose()?))
    };
    let example = format!("{}.{first} = \"1000/min\", or \"unlimited\" or \"blocked\"", field.name);
    let limits = field.fields(&example)?;
    limits.iter().map(change).collect::<Result<_>>().map(Changes::Limits)
}

pub(super) fn is_unlimited(field: &Field<'_>) -> bool {
    field.choice(&[("unlimited", ())]).is_ok()
}
