//! The flags of the address for Envoy.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use dripgate::OnOutage;

use crate::envoy_config::EnvoyFiles;
use crate::net::parse_address;

#[derive(clap::Args)]
#[command(next_help_heading = "Envoy")]
pub(crate) struct EnvoyOptions {
    /// Serve Envoy's rate limit service, over gRPC, on this address
    #[arg(long, env = "DRIPGATE_ENVOY_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(crate) envoy_listen: Option<SocketAddr>,

    #[command(flatten)]
    pub(crate) files: EnvoyFiles,

    /// Ask no token on that address, for a mesh that lets only its proxies reach it
    #[arg(long, env = "DRIPGATE_ENVOY_NO_TOKEN")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) envoy_no_token: bool,

    /// What requests get under the YAML files' limits while Redis is down
    #[arg(long, env = "DRIPGATE_ENVOY_ON_OUTAGE", value_name = "POLICY", default_value = "local")]
    envoy_on_outage: OutagePolicy,

    /// Under `local`, among how many instances each of those limits is divided
    #[arg(long, env = "DRIPGATE_ENVOY_INSTANCES", value_name = "N", default_value = "1")]
    envoy_instances: NonZeroU32,

    /// Which hits_addend may report usage after a response, and so is charged even over the limit
    #[arg(
        long,
        env = "DRIPGATE_ENVOY_USAGE_IN",
        value_name = "WHICH",
        default_value = "descriptor"
    )]
    pub(crate) envoy_usage_in: UsageIn,

    /// Give Envoy the limits' `metadata` with each answer, as RESPONSE_DYNAMIC_METADATA does
    #[arg(long, env = "DRIPGATE_ENVOY_DYNAMIC_METADATA")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) envoy_dynamic_metadata: bool,

    /// How long a caller that states no timeout is taken to wait
    #[arg(long, env = "DRIPGATE_ENVOY_TIMEOUT", value_name = "TIME", default_value = "20ms")]
    #[arg(value_parser = dripgate::parse_period)]
    pub(crate) envoy_timeout: Duration,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OutagePolicy {
    Local,
    Allow,
    Deny,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum UsageIn {
    Descriptor,
    Both,
    Neither,
}

impl EnvoyOptions {
    pub(crate) fn on_outage(&self) -> OnOutage {
        match self.envoy_on_outage {
            OutagePolicy::Local => OnOutage::Local { instances: self.envoy_instances.get() },
            OutagePolicy::Allow => OnOutage::Allow,
            OutagePolicy::Deny => OnOutage::Deny,
        }
    }
}
