//! A file of envoyproxy/ratelimit is refused in words that are fit to print, or each of its limits
//! is found at its descriptor, under a rule of its own.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../crates/dripgate-server/src/envoy_config/mod.rs"]
mod envoy_config;
#[path = "../../crates/dripgate-server/src/files.rs"]
mod files;
#[path = "../../crates/dripgate-server/src/text.rs"]
mod text;

use std::collections::HashSet;
use std::sync::LazyLock;

use clap::Parser;
use envoy_config::{EnvoyConfig, EnvoyFiles, Node};
use fuzz::assert_fit_to_print;
use serde::Deserialize;
use tempfile::NamedTempFile;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    files: EnvoyFiles,
}

/// What is needed of a file or a descriptor, read apart from the loader.
#[derive(Deserialize)]
struct Written {
    domain: Option<String>,
    key: Option<String>,
    value: Option<String>,
    rate_limit: Option<Limit>,
    descriptors: Option<Vec<Written>>,
}

#[derive(Deserialize)]
struct Limit {
    requests_per_unit: Option<u32>,
    unlimited: Option<bool>,
}

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());
static OPTIONS: LazyLock<Options> =
    LazyLock::new(|| Options::parse_from(["-", "--envoy-config", FILE.path().to_str().unwrap()]));

libfuzzer_sys::fuzz_target!(|text: &str| {
    let config = match load(text) {
        Ok(config) => config,
        Err(error) => return assert_fit_to_print(&format!("{error:#}")),
    };
    config.warnings.iter().for_each(assert_fit_to_print);
    config.listed.iter().for_each(|it| assert!(!it.descriptor.contains(char::is_control)));
    let names = config.listed.iter().filter_map(|it| Some(it.counted.as_ref()?.rule.name()));
    assert_eq!(names.clone().count(), HashSet::<_>::from_iter(names).len());

    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    let Ok(file) = serde_saphyr::from_str_with_options::<Written>(text, options) else { return };
    check(config.domain(file.domain.as_deref().unwrap()).unwrap(), &file, &[]);
    if !text.contains(['\r', '\u{feff}']) {
        let from_windows = load(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        check(from_windows.domain(file.domain.as_deref().unwrap()).unwrap(), &file, &[]);
    }
});

fn load(text: &str) -> anyhow::Result<EnvoyConfig> {
    std::fs::write(FILE.path(), text).unwrap();
    OPTIONS.files.load_if_given().map(Option::unwrap)
}

fn check(tree: &Node, parent: &Written, path: &[(&str, &str)]) {
    let siblings = parent.descriptors.as_deref().unwrap_or_default();
    let is_wildcard = |it: &Written| it.value.as_ref().is_some_and(|value| value.contains('*'));
    for descriptor in siblings {
        let value = descriptor.value.as_deref().unwrap_or_default();
        // A wildcard may take the values of any sibling but an exact one.
        let is_exact = !value.is_empty() && !is_wildcard(descriptor);
        let others = siblings.iter().filter(|it| !std::ptr::eq(*it, descriptor));
        if !is_exact && others.filter(|it| it.key == descriptor.key).any(is_wildcard) {
            continue;
        }
        let path = [path, &[(descriptor.key.as_deref().unwrap(), value)]].concat();
        let found = tree.find(path.iter().copied());
        let found = found.map(|(limit, _)| limit.counted.as_ref().map(|it| it.count));
        let count =
            |it: &Limit| (it.unlimited != Some(true)).then_some(it.requests_per_unit.unwrap_or(0));
        assert_eq!(found, descriptor.rate_limit.as_ref().map(count), "{path:?}");
        check(tree, descriptor, &path);
    }
}
