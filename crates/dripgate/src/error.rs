use std::borrow::Cow;
use std::fmt;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call has no answer. A refusal is an answer, and never an error.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: Kind,
    message: Cow<'static, str>,
    /// The store is known not to have applied the call.
    is_unapplied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Invalid,
    Unavailable,
    Denied,
    Unreadable,
}

impl Error {
    fn new(kind: Kind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into(), is_unapplied: false }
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

/// As `Display`, since this is what a `main` that fails prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Quotes a user's text for a message: escaped, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    const LONGEST: usize = 80;
    let shown = &text[..text.floor_char_boundary(LONGEST)];
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}
