//! Reads a TOML document into the builders that code uses too.

use toml::Spanned;
use toml::de::DeTable;

use super::field::{Field, fields_of, parse};
use super::read_limit::{self, Written};
use super::variants::Changes;
use super::{HeaderStyle, Result, Rule, RuleBuilder, Rules, RulesBuilder, RulesError};
use crate::OnOutage;
use crate::limit::check_period;
use crate::rate::read_period;

pub(super) const SECTIONS: [&str; 3] = ["rule", "client_ip", "response"];

const RULE_FIELDS: [&str; 18] = [
    "name",
    "match",
    "except",
    "hosts",
    "key",
    "guard",
    "trusted_headers",
    "limits",
    "tiers",
    "overrides",
    "allow",
    "cost",
    "cost_header",
    "refund_on",
    "ban",
    "on_outage",
    "instances",
    "shadow",
];

pub(super) fn document(table: &DeTable<'_>, other_sections: &[&str]) -> Result<RulesBuilder> {
    let mut rules = Rules::builder();
    for section in fields_of(table) {
        match section.name {
            "rule" => rules.rules = section.items().iter().map(rule).collect::<Result<_>>()?,
            "client_ip" => client_ip(&section, &mut rules)?,
            "response" => response(&section, &mut rules)?,
            name if other_sections.contains(&name) => {}
            name if RULE_FIELDS.contains(&name) => {
                return Err(section.unknown(&[]).with_help("it belongs under a [[rule]] line"));
            }
            _ => return Err(section.unknown(&[&SECTIONS, other_sections].concat())),
        }
    }
    Ok(rules)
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
        if field.name != "headers" {
            return Err(field.unknown(&["headers"]));
        }
        rules.header_style = field.choice(&[
            ("ietf", HeaderStyle::Ietf),
            ("legacy", HeaderStyle::Legacy),
            ("both", HeaderStyle::Both),
            ("none", HeaderStyle::None),
        ])?;
    }
    Ok(())
}

fn rule(table: &Field<'_>) -> Result<RuleBuilder> {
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
            "guard" => rule.guard = Some(field.text()?),
            "trusted_headers" => rule.trusted_headers = field.texts()?,
            "allow" => rule.allow = field.texts()?,
            "cost" => rule.cost = field.number()?,
            "cost_header" => rule.cost_header = Some(field.text()?),
            "refund_on" => rule.refund_on = field.texts()?,
            "ban" => {
                let period = |text: &str| {
                    let period = read_period(text).map_err(RulesError::misread)?;
                    check_period("the ban", period).map(|()| period).map_err(RulesError::new)
                };
                rule.ban = Some(parse(&field.text()?, period)?);
            }
            "on_outage" => {
                let local = ("local", OnOutage::Local { instances: 1 });
                rule.on_outage =
                    field.choice(&[local, ("allow", OnOutage::Allow), ("deny", OnOutage::Deny)])?;
            }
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
        let OnOutage::Local { instances } = &mut rule.on_outage else {
            return Err(RulesError::at(field.span(), "`instances` needs on_outage = \"local\""));
        };
        *instances = field.number::<std::num::NonZero<u32>>()?.into_inner().get();
    }

    let inner = |name, example| named(name).map_or(Ok(Vec::new()), |field| field.fields(example));
    let mut base = Vec::new();
    for field in inner("limits", "limits.minute = \"100/min\"")? {
        let written = read_limit::read(&field, None)?;
        rule.limits.push(written.limit.clone());
        base.push(written);
    }
    if named("tiers").or(named("overrides")).is_some() {
        // Each change searches the limits, so too many of those are refused first.
        rule.base_policy()?;
    }
    for tier in inner("tiers", "tiers.premium.minute = \"1000/min\"")? {
        rule.tiers.push((tier.name_text(), changes(&tier, &base)?));
    }
    for first in inner("overrides", "overrides.alice.minute = \"1000/min\"")? {
        overrides(&first, Vec::new(), &base, &mut rule)?;
    }
    Ok(rule)
}

/// Descends through one table for each part of the rule's key.
fn overrides(
    field: &Field<'_>,
    mut values: Vec<String>,
    base: &[Written],
    rule: &mut RuleBuilder,
) -> Result<()> {
    values.push(field.name.to_owned());
    if values.len() >= rule.key.len() {
        let changes = changes(field, base)?;
        rule.overrides.push((Spanned::new(field.name_span.clone(), values), changes));
        return Ok(());
    }
    let next =
        field.fields("overrides.acme.alice.minute, with a value for each part of the key")?;
    next.iter().try_for_each(|next| overrides(next, values.clone(), base, rule))
}

fn changes(field: &Field<'_>, base: &[Written]) -> Result<Changes> {
    if is_unlimited(field) {
        return Ok(Changes::Unlimited);
    }
    let first = base.first().map_or("minute", |written| written.limit.name());
    let change = |limit: &Field<'_>| {
        let Some(replaced) = base.iter().find(|written| written.limit.name() == limit.name) else {
            let names: Vec<_> = base.iter().map(|written| written.limit.name()).collect();
            let error = RulesError::unknown("limit", limit.name, &names);
            // An unquoted address falls apart at its dots, and its second piece ends up here.
            let help =
                format!("{} (a key with dots in it needs quotes)", error.help().unwrap_or(""));
            let error = if limit.is_table() { error.with_help(help) } else { error };
            return Err(error.spanning(limit.name_span.clone()));
        };
        let written = (!is_unlimited(limit)).then(|| read_limit::read(limit, Some(replaced)));
        Ok((limit.name_text(), written.transpose()?.map(|written| written.limit)))
    };
    let limits = field.fields(&format!("{}.{first} = \"1000/min\"", field.name))?;
    limits.iter().map(change).collect::<Result<_>>().map(Changes::Limits)
}

fn is_unlimited(field: &Field<'_>) -> bool {
    field.choice(&[("unlimited", ())]).is_ok()
}
