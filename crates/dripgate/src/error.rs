use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call has no answer, or has not [paid](crate::Bucket::pay). To every other verb a refusal is
/// an answer.
///
/// The message is complete by itself. A `source`, such as the `io::Error` of a lost connection, adds
/// to it and does not repeat it. Errors are equal whatever their sources.
#[derive(Clone)]
pub struct Error {
    kind: Kind,
    message: Cow<'static, str>,
    /// The store is known not to have applied the call.
    is_unapplied: bool,
    /// It is only ever read, so a panic cannot leave it broken.
    detail: Option<Arc<AssertUnwindSafe<Detail>>>,
}

enum Detail {
    Source(Box<dyn std::error::Error + Send + Sync>),
    /// A `Decision`, whose type belongs to a layer above this one.
    Refusal(Box<dyn Any + Send + Sync>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Invalid,
    Unavailable,
    Denied,
    Unreadable,
    Refused,
}

impl Error {
    fn new(kind: Kind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), is_unapplied: false, detail: None }
    }

    /// For a [`Store`](crate::store::Store) that cannot answer now. The policy's
    /// [`OnOutage`](crate::OnOutage) then decides the call.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(Kind::Unavailable, cause.to_string())
    }

    /// Says that the store certainly did not apply the call, as when it could not be reached. If a
    /// local fallback then admits the call, it is charged to the store after the outage.
    #[must_use]
    pub fn unapplied(self) -> Self {
        Self { is_unapplied: true, ..self }
    }

    /// Gives it a cause for `source` to return. Leave the cause's words out of the message, or a
    /// report of the whole chain has them twice.
    #[must_use]
    pub fn with_source(self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.with(Detail::Source(cause.into()))
    }

    fn with(self, detail: Detail) -> Self {
        Self { detail: Some(Arc::new(AssertUnwindSafe(detail))), ..self }
    }

    pub(crate) fn refused(decision: impl Any + fmt::Display + Send + Sync) -> Self {
        Self::new(Kind::Refused, decision.to_string()).with(Detail::Refusal(Box::new(decision)))
    }

    pub(crate) fn refused_by<T: Any>(&self) -> Option<&T> {
        let Detail::Refusal(decision) = &self.detail.as_ref()?.0 else { return None };
        decision.downcast_ref()
    }

    pub(crate) fn is_unapplied(&self) -> bool {
        self.is_unapplied
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    #[cfg(feature = "redis")]
    pub(crate) fn denied(message: String) -> Self {
        Self::new(Kind::Denied, message)
    }

    pub(crate) fn unreadable(message: String) -> Self {
        Self::new(Kind::Unreadable, message)
    }

    /// A limit, a policy, a URL or an argument is wrong. Trying again cannot help.
    pub fn is_invalid(&self) -> bool {
        self.kind == Kind::Invalid
    }

    /// The store did not decide the call: it is down, too slow, out of memory, or
    /// [denies access](Self::is_access_denied). A call that timed out may have been charged, once.
    pub fn is_unavailable(&self) -> bool {
        matches!(self.kind, Kind::Unavailable | Kind::Denied)
    }

    /// The store rejects the password, or the user lacks a permission.
    pub fn is_access_denied(&self) -> bool {
        self.kind == Kind::Denied
    }

    /// The bucket's key holds a value from another program or a newer release. It is left as it is.
    pub fn is_unreadable(&self) -> bool {
        self.kind == Kind::Unreadable
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message and its source, since this is what a `main` that fails prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        std::error::Error::source(self).map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, self.is_unapplied)
            == (other.kind, &other.message, other.is_unapplied)
    }
}

impl Eq for Error {}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let Detail::Source(cause) = &self.detail.as_ref()?.0 else { return None };
        Some(&**cause)
    }
}

/// Quotes a user's text for a message: escaped, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    const LONGEST: usize = 80;
    let shown = &text[..text.floor_char_boundary(LONGEST)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}
