//! Where a response's body states its cost.

use super::{Result, RulesError};

const MODEL_USAGE: &str = "model-usage";
const MAX_STEPS: usize = 16;
pub(crate) const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CostBody {
    ModelUsage,
    /// Names and positions, joined by dots.
    Path(String),
}

impl CostBody {
    pub(super) fn parse(text: &str) -> Result<Self> {
        if !cfg!(feature = "metering") {
            return Err(RulesError::new("this build cannot read a cost from a body")
                .with_help("turn on the `metering` feature of dripgate"));
        }
        if text == MODEL_USAGE {
            return Ok(Self::ModelUsage);
        }
        let refuse = |help: String| {
            let message = format!("{text:?} is neither {MODEL_USAGE:?} nor the path of a number");
            Err(RulesError::new(message).with_help(help))
        };
        let is_step = |step: &str| {
            (1..=MAX_NAME_BYTES).contains(&step.len())
                && step.chars().all(|it| it.is_alphanumeric() || "-_@:".contains(it))
        };
        if text.split('.').count() > MAX_STEPS || !text.split('.').all(is_step) {
            return refuse(format!(
                "join up to {MAX_STEPS} names or positions with dots, as in \
                 \"usage.total_tokens\" or \"results.0.cost\""
            ));
        }
        // As a path, a slip would match nothing, and every call would get an estimate.
        if !text.contains('.') && strsim::levenshtein(&text.to_lowercase(), MODEL_USAGE) <= 2 {
            return refuse(format!("did you mean {MODEL_USAGE:?}?"));
        }
        Ok(Self::Path(text.to_owned()))
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::ModelUsage => MODEL_USAGE,
            Self::Path(path) => path,
        }
    }
}
