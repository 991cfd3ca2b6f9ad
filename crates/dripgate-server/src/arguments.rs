//! Forms of argument that several commands take.

/// `NAME=VALUE`, or the like with another divider.
pub(crate) fn parse_pair(text: &str, divider: char) -> Result<(String, String), String> {
    let (name, value) = text.split_once(divider).ok_or(format!("expected NAME{divider}VALUE"))?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
