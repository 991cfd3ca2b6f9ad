//! Splits the overrides of a large file into small TOML documents.
//!
//! A parsed document takes about a hundred times the size of its text, so half a million overrides
//! are parsed a batch at a time. All that is said of one key goes into one batch, where the parser
//! merges it and finds any repeats.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::FixedState;
use smallvec::SmallVec;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

const BATCH_SIZE: usize = 2048;

type Path<'a> = SmallVec<[Cow<'a, str>; 4]>;

/// A table's header or a `key = value`, with its place in the text.
struct Statement<'a> {
    span: Range<usize>,
    path: Path<'a>,
    /// 0 for a value, 1 for `[table]`, 2 for `[[table]]`.
    brackets: usize,
}

/// Finds only where statements begin and end. Whether they are valid is for the parser to say.
fn statements(text: &str) -> impl Iterator<Item = Statement<'_>> {
    let source = Source::new(text);
    let mut tokens = source.lex();
    std::iter::from_fn(move || {
        use TokenKind::{Comment, Dot, Eof, Equals, Newline, Whitespace};
        let first = tokens.find(|it| !matches!(it.kind(), Whitespace | Comment | Newline | Eof))?;
        let span = first.span().start()..text.len();
        let mut statement = Statement { span, path: Path::new(), brackets: 0 };
        let (mut depth, mut is_in_key) = (0_usize, true);
        for token in std::iter::once(first).chain(&mut tokens) {
            match token.kind() {
                Newline if depth == 0 => {
                    statement.span.end = token.span().end();
                    break;
                }
                TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                    depth += 1;
                    statement.brackets += usize::from(is_in_key);
                }
                TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket | Equals => {
                    depth = depth.saturating_sub(usize::from(token.kind() != Equals));
                    is_in_key = false;
                }
                Whitespace | Dot => {}
                _ if is_in_key => {
                    let mut name = Cow::Borrowed("");
                    source.get(token)?.decode_key(&mut name, &mut ());
                    statement.path.push(name);
                }
                _ => {}
            }
        }
        // One that is never closed stays in the file, where the parser reports it.
        (depth == 0).then_some(statement)
    })
}

/// A statement about an override.
struct Entry<'a> {
    /// The position of its rule.
    rule: usize,
    /// The header that it stands under, which may be itself.
    header: Range<usize>,
    span: Range<usize>,
    /// What follows `rule.overrides` in its name.
    path: Path<'a>,
}

fn entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    let (mut rules, mut header, mut table) = (0_usize, 0..0, Path::new());
    statements(text).filter_map(move |Statement { span, mut path, brackets }| {
        if brackets > 0 {
            rules += usize::from(matches!(&*path, [only] if only == "rule"));
            (header, table) = (span.clone(), std::mem::take(&mut path));
        }
        let mut names = table.iter().cloned().chain(path);
        let is_override = names.next()? == "rule" && names.next()? == "overrides";
        let (rule, path) = (rules.checked_sub(1)?, Path::from_iter(names));
        (is_override && !path.is_empty()).then(|| Entry {
            rule,
            header: header.clone(),
            span,
            path,
        })
    })
}

/// A file with many overrides, apart from them.
pub(super) struct Split {
    /// The text with spaces in their place, so that all else stays where it was.
    pub(super) rest: String,
    /// How many statements were taken from each rule.
    counts: Vec<usize>,
}

impl Split {
    /// `None` if the overrides are few enough to be parsed with the rest.
    pub(super) fn of(text: &str) -> Option<Self> {
        entries(text).nth(BATCH_SIZE)?;
        let (mut rest, mut counts) = (String::with_capacity(text.len()), Vec::new());
        for Entry { rule, span, .. } in entries(text) {
            rest.push_str(&text[rest.len()..span.start]);
            rest.push_str(&" ".repeat(span.len()));
            counts.resize(rule + 1, 0);
            counts[rule] += 1;
        }
        rest.push_str(&text[rest.len()..]);
        Some(Self { rest, counts })
    }

    /// The batches of each rule, given how many parts its key has.
    pub(super) fn into_batches(self, text: &str, key_parts: &[usize]) -> Vec<Vec<Batch>> {
        let empty = |count: &usize| vec![Batch::default(); count.div_ceil(BATCH_SIZE)];
        let mut rules: Vec<_> = self.counts.iter().map(empty).collect();
        for Entry { rule, header, span, mut path } in entries(text) {
            path.truncate(key_parts.get(rule).map_or(1, |parts| *parts));
            let position = FixedState::default().hash_one(&path) as usize % rules[rule].len();
            let batch = &mut rules[rule][position];
            if batch.header != header {
                batch.pieces.push(header.clone());
            }
            if span != header {
                batch.pieces.push(span);
            }
            batch.header = header;
        }
        rules
    }
}

/// Pieces of a file that make up a document with one rule, which has only overrides.
#[derive(Clone, Default)]
pub(super) struct Batch {
    pieces: Vec<Range<usize>>,
    /// The last header among them.
    header: Range<usize>,
}

impl Batch {
    pub(super) fn statements(&self) -> usize {
        self.pieces.len()
    }

    /// The document, and a function from a span of it to the same span of the file.
    pub(super) fn document(&self, file: &str) -> (String, impl Fn(Range<usize>) -> Range<usize>) {
        let (mut text, mut starts) = (String::new(), Vec::new());
        for piece in &self.pieces {
            starts.push((text.len(), piece.start));
            text.push_str(&file[piece.clone()]);
        }
        let place = move |span: Range<usize>| {
            let before = &starts[..starts.partition_point(|(start, _)| *start <= span.start)];
            let shift = before.last().map_or(0, |(here, in_file)| in_file - here);
            span.start + shift..span.end + shift
        };
        (text, place)
    }
}
