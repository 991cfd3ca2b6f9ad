//! Turns a request's descriptors into claims on buckets, and those into the answer.

use dripgate::internal;

use super::claims::{Claims, may_be_usage};
use super::descriptor::Found;
use super::grpc::{Code, Failure};
use super::messages::{Entry, OK, OVER_LIMIT, Request, Response};
use super::{metadata, status, value_metric};
use crate::config::{EnvoyOptions, UsageIn};
use crate::envoy_config::{ADDRESS_KEY, NodeLimit};
use crate::state::Config;

const MAX_DESCRIPTORS: usize = 256;

/// Whether a request may need several calls to the store, of which the last must not be left out.
pub(super) fn takes_steps(request: &Request, usage_in: UsageIn) -> bool {
    request.descriptors.iter().any(|it| it.is_negative_hits || may_be_usage(request, it, usage_in))
}

pub(super) async fn decide(
    config: &Config,
    request: &Request,
    options: &EnvoyOptions,
) -> Result<Response, Failure> {
    let (mut found, fault) = find_all(config, request)?;
    let mut claims = Claims::of(request, &mut found, options.envoy_usage_in);
    // A value that is unlimited, unmatched or has a limit of its own is in no bucket's key.
    let entries = request.descriptors.iter().flat_map(|it| &it.entries);
    let entries = entries.map(|it| (&*it.key, &*it.value));
    let is_blocked = internal::blocks_any(&config.gate, entries, ADDRESS_KEY);
    let is_refused = claims.charge(config, is_blocked).await?;
    if is_blocked {
        count_values(config, request, &found, |_| "blocked");
        let statuses = found.iter().map(|_| status::unknown(OVER_LIMIT)).collect();
        return Ok(Response { overall_code: OVER_LIMIT, statuses, ..Response::default() });
    }
    count_values(config, request, &found, |position| claims.outcome(position));
    // The other descriptors have been enforced, so that one fault does not lift every limit.
    if let Some(fault) = fault.filter(|_| !is_refused) {
        return Err(fault);
    }

    let status = |(position, found): (usize, &Found)| {
        let name = found.listed.map_or("", |it| &it.name);
        let uncounted =
            || if found.is_unlimited() { status::unlimited() } else { status::unknown(OK) };
        claims.status(position, name).unwrap_or_else(uncounted)
    };
    let retry_after = is_refused.then(|| claims.retry_after()).flatten();
    let header =
        |seconds: u64| Entry { key: "retry-after".into(), value: seconds.to_string().into() };
    let dynamic_metadata = options.envoy_dynamic_metadata.then(|| {
        let all = request.descriptors.iter().zip(&found).enumerate();
        let open =
            all.filter(|(position, (_, found))| claims.is_open(*position) && !found.is_unlimited());
        metadata::of(request, open.map(|(_, it)| it), claims.has_quotas())
    });
    Ok(Response {
        overall_code: if is_refused { OVER_LIMIT } else { OK },
        statuses: found.iter().enumerate().map(status).collect(),
        response_headers_to_add: retry_after.map(header).into_iter().collect(),
        dynamic_metadata,
    })
}

/// What each descriptor names, and why one of them names nothing, if that is a fault.
fn find_all<'a>(
    config: &'a Config,
    request: &Request,
) -> Result<(Vec<Found<'a>>, Option<Failure>), Failure> {
    let envoy = config.envoy.as_ref().expect("it is loaded whenever its address is served");
    if request.domain.is_empty() {
        return Err(Code::InvalidArgument.because("the domain is empty"));
    }
    if !(1..=MAX_DESCRIPTORS).contains(&request.descriptors.len()) {
        return Err(
            Code::InvalidArgument.because(format!("give 1 to {MAX_DESCRIPTORS} descriptors"))
        );
    }
    let domain = String::from_utf8_lossy(&request.domain);
    let (tree, mut fault) = (envoy.domain(&domain), None);
    let mut found = Vec::from_iter(request.descriptors.iter().map(|_| Found::default()));
    for (descriptor, found) in request.descriptors.iter().zip(&mut found) {
        fault = found.fill(config, envoy, (&domain, tree), descriptor).err().or(fault);
    }
    let replaced: Vec<_> =
        found.iter().filter_map(|it| it.listed).flat_map(|it| &it.replaces).collect();
    let is_replaced = |it: &NodeLimit| it.counted.is_some() && replaced.contains(&&it.name);
    for found in found.iter_mut().filter(|it| it.listed.is_some_and(is_replaced)) {
        *found = Found::default();
    }
    Ok((found, fault))
}

/// `outcome` gives that of the descriptor at a position.
fn count_values(
    config: &Config,
    request: &Request,
    found: &[Found],
    outcome: impl Fn(usize) -> &'static str,
) {
    for (position, (descriptor, found)) in request.descriptors.iter().zip(found).enumerate() {
        if let Some(metric) = found.listed.and_then(|it| it.value_metric.as_ref())
            && !descriptor.is_negative_hits
        {
            value_metric::count(metric, descriptor, outcome(position), &config.identities);
        }
    }
}
