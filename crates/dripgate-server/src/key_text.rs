//! Keys as people read and type them.
//!
//! A log escapes a key to ASCII: `jos%C3%A9 Ann%20Lee`. Its name is `josé "Ann Lee"`. Each form
//! stands for one key only, and [`words`] reads both.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::identity::{Identities, digest};
use crate::text::listed;

const MASK: &str = "(API-key:";
/// The name of a key whose text the memory store had no room for.
pub(crate) const LONG_KEY: &str = "(a long key)";

/// Whether a list shows this in place of a key. No key can be worked out from it.
pub(crate) fn is_stand_in(values: &[String]) -> bool {
    values.iter().any(|value| value.starts_with(MASK)) || values.join(" ") == LONG_KEY
}

/// As [`Key`](dripgate::Key) displays it, but with a mark in place of an API key. The decision API
/// takes any text as a key.
pub(crate) fn masked(logged: &str, identities: &Identities) -> String {
    let mask = |part: &str| match percent_decode_str(part).decode_utf8_lossy() {
        text if identities.is_api_key(&text) => {
            format!("{MASK}{})", hex::encode(&digest(text.as_bytes())[..6]))
        }
        _ => part.to_owned(),
    };
    listed(logged.split(' ').map(mask), " ")
}

/// The name of the key that a log shows so. Nothing in it is invisible, or steers a terminal.
pub(crate) fn name_of(logged: &str) -> String {
    let name = |part: &str| match &*percent_decode_str(part).decode_utf8_lossy() {
        "%" if part == "%" => "\"\"".to_owned(),
        text if text == part => part.to_owned(),
        text if text == "*" || text.starts_with('#') || text.contains(needs_quotes) => {
            format!("\"{}\"", String::from_iter(text.chars().map(escaped)))
        }
        text => text.to_owned(),
    };
    listed(logged.split(' ').map(name), " ")
}

fn needs_quotes(character: char) -> bool {
    matches!(character, '"' | '%') || character.is_whitespace() || !is_visible(character)
}

fn is_visible(character: char) -> bool {
    // A mark that combines is escaped only at the start of a string.
    let is_printed = || format!("a{character}").escape_debug().count() == 2;
    character.is_ascii_graphic() || character == '\u{3000}' || is_printed()
}

fn escaped(character: char) -> String {
    match character {
        '"' | '\\' => format!("\\{character}"),
        _ if is_visible(character) => character.into(),
        _ => character.escape_unicode().collect(),
    }
}

/// One value of a typed key.
pub(crate) struct Word {
    pub(crate) text: String,
    is_quoted: bool,
}

impl Word {
    pub(crate) fn bare(text: &str) -> Self {
        Self { text: text.to_owned(), is_quoted: false }
    }

    /// How a log would show it. Outside quotes it may already be an escape, a digest or `*`.
    pub(crate) fn logged(&self) -> String {
        match self.is_quoted {
            _ if self.text.is_empty() => "%".to_owned(),
            true => utf8_percent_encode(&self.text, NON_ALPHANUMERIC).to_string(),
            false => self.text.replace(' ', "%20"),
        }
    }
}

/// A space parts the values, unless it stands in quotes. A quote that is not closed is plain text.
pub(crate) fn words(typed: &str) -> Vec<Word> {
    let (mut words, mut rest) = (Vec::new(), typed.trim());
    while !rest.is_empty() {
        let (word, after) = quoted(rest).unwrap_or_else(|| {
            let (text, after) = rest.split_once(' ').unwrap_or((rest, ""));
            (Word::bare(text), after)
        });
        words.push(word);
        rest = after.trim_start_matches(' ');
    }
    words
}

fn quoted(typed: &str) -> Option<(Word, &str)> {
    let (mut text, mut rest) = (String::new(), typed.strip_prefix('"')?.chars());
    loop {
        match rest.next()? {
            '"' => break,
            '\\' if rest.as_str().starts_with(['"', '\\']) => text.extend(rest.next()),
            '\\' if rest.as_str().starts_with("u{") => {
                let digits = String::from_iter(rest.by_ref().skip(2).take_while(|it| *it != '}'));
                text.push(char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?);
            }
            character => text.push(character),
        }
    }
    let rest = rest.as_str();
    (rest.is_empty() || rest.starts_with(' ')).then_some((Word { text, is_quoted: true }, rest))
}

#[cfg(test)]
mod tests {
    use dripgate::Key;
    use dripgate::internal::key_shown_as;

    use super::*;

    #[test]
    fn a_key_is_read_back_from_its_name_and_from_a_log() {
        let mut secret = Key::global();
        secret.push_secret("abc");
        let digest = "#ba7816bf8f01cfea414140de5dae2223";
        for (key, name) in [
            (Key::from("山田太郎"), "山田太郎"),
            ("नमस्ते".into(), "नमस्ते"),
            (("::1", "anonymous").into(), "::1 anonymous"),
            (("Ann Lee", "").into(), r#""Ann Lee" """#),
            (r#"O"Neil\"#.into(), r#""O\"Neil\\""#),
            (r"CORP\o'neil".into(), r"CORP\o'neil"),
            ("\x1b[2J\u{202e}".into(), r#""\u{1b}[2J\u{202e}""#),
            (("%", "%41").into(), r#""%" "%41""#),
            (Key::global(), "*"),
            ("*".into(), "\"*\""),
            (secret, digest),
            (digest.into(), &format!("\"{digest}\"")),
        ] {
            assert_eq!(name_of(&key.to_string()), name);
            for typed in [name, &key.to_string()] {
                let logged = listed(words(typed).iter().map(Word::logged), " ");
                assert_eq!(key_shown_as(&logged).as_ref(), Some(&key), "{typed}");
            }
        }
    }
}
