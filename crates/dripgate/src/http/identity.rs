//! Who a caller is, as the application has verified it.

use std::fmt;

use smallvec::SmallVec;
use smol_str::SmolStr;

/// Verified facts about a caller: fields for `identity.*` keys, and a tier.
///
/// Build one only from credentials that you have checked. Whatever it says is believed.
///
/// ```
/// use dripgate::http::Identity;
///
/// let identity = Identity::new().with("user", "alice").with_tier("premium");
/// assert_eq!(identity.get("user"), Some("alice"));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Identity {
    fields: SmallVec<[(SmolStr, SmolStr); 2]>,
    tier: Option<SmolStr>,
}

impl Identity {
    /// An identity with no fields and no tier.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the field that rules call `identity.<field>`. An empty value is no value.
    #[must_use]
    pub fn with(mut self, field: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        let (field, value) = (field.as_ref(), value.as_ref());
        self.fields.retain(|(name, _)| name != field);
        if !value.is_empty() {
            self.fields.push((field.into(), value.into()));
        }
        self
    }

    /// Sets the tier. A rule that does not list it applies its base limits.
    #[must_use]
    pub fn with_tier(mut self, tier: impl AsRef<str>) -> Self {
        self.tier = Some(tier.as_ref().into());
        self
    }

    /// A field's value.
    pub fn get(&self, field: &str) -> Option<&str> {
        self.fields.iter().find(|(name, _)| name == field).map(|(_, value)| value.as_str())
    }

    /// Each field with its value.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fields.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The caller's tier.
    pub fn tier(&self) -> Option<&str> {
        self.tier.as_deref()
    }
}

// Values are left out: a field may hold a credential.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields: Vec<_> = self.fields.iter().map(|(name, _)| name).collect();
        f.debug_struct("Identity").field("fields", &fields).field("tier", &self.tier).finish()
    }
}
