//! One log: its bytes cut into blocks of whole lines, which several threads parse.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use memchr::{memchr2_iter, memrchr};

use super::log_line::{Entry, KNOWN_FORMATS, Parser, SkipReason};
use super::skipped::Skipped;
use crate::commands::output::printable;

const BLOCK_BYTES: usize = 256 * 1024;
/// A file whose first lines hold no request is not a log, however long it goes on.
const MOST_BYTES_BEFORE_A_REQUEST: usize = 64 << 20;
const MOST_PARSERS: usize = 4;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// A request, and the number of its line.
pub(super) type Numbered = (u64, Entry);

/// What a block held. Its lines are numbered from 1.
struct Batch {
    entries: Vec<Numbered>,
    skipped: Skipped,
    unfinished: Vec<String>,
    lines: u64,
}

type Parsed = io::Result<Batch>;

struct Blocks {
    input: Box<dyn Read + Send>,
    /// The start of a line that the last block cut.
    rest: Vec<u8>,
    failure: Option<io::Error>,
    /// Ready for the first line of the next block.
    parser: Parser,
}

impl Blocks {
    /// Fills `block`, and returns the parser for it. `None` at the end of the input.
    fn next(&mut self, block: &mut Vec<u8>) -> Option<io::Result<Parser>> {
        let parser = self.fill(block).map(|is_filled| is_filled.then(|| self.parser.clone()));
        parser.transpose().inspect(|_| self.parser.pass_over(block))
    }

    /// Returns false at the end of the input. Lines before a failure come before the failure.
    fn fill(&mut self, block: &mut Vec<u8>) -> io::Result<bool> {
        block.clear();
        block.append(&mut self.rest);
        loop {
            if let Some(failure) = self.failure.take() {
                self.input = Box::new(io::empty());
                return Err(failure);
            }
            let old = block.len();
            self.failure = self.input.by_ref().take(BLOCK_BYTES as u64).read_to_end(block).err();
            let last = |ending| memrchr(ending, &block[old..]);
            if let Some(end) = last(b'\n').or_else(|| last(b'\r')) {
                self.rest.extend(block.drain(old + end + 1..));
                return Ok(true);
            }
            if block.len() == old && self.failure.is_none() {
                return Ok(old > 0);
            }
            if block.len() > MOST_BYTES_BEFORE_A_REQUEST {
                return Err(io::Error::other("it has a line with no end, so it is not a log"));
            }
        }
    }
}

fn parse(block: &[u8], mut parser: Parser) -> Batch {
    let (mut entries, mut skipped) = (Vec::with_capacity(block.len() / 128), Skipped::default());
    let (mut start, mut lines) = (0, 0);
    let endings = memchr2_iter(b'\n', b'\r', block).filter(|&at| !block[at..].starts_with(b"\r\n"));
    let unended = (!matches!(block.last(), Some(b'\n' | b'\r'))).then_some(block.len());
    for end in endings.chain(unended) {
        let line = &block[start..end];
        (start, lines) = (end + 1, lines + 1);
        match parser.parse(line) {
            Ok(Some(entry)) => entries.push((lines, entry)),
            Ok(None) => {}
            Err(reason) => {
                let text = || String::from_utf8_lossy(line.trim_ascii_end());
                skipped.add(reason, lines, text);
            }
        }
    }
    Batch { entries, skipped, unfinished: parser.into_unfinished(), lines }
}

/// Parses blocks until they end or nobody wants them. Each batch's place in `order` is taken while
/// its block is being read, so batches arrive in the order of the file.
fn keep_parsing(blocks: &Mutex<Blocks>, order: &SyncSender<Receiver<Parsed>>) {
    let mut block = Vec::new();
    while let Ok(mut blocks) = blocks.lock() {
        let (done, place) = sync_channel(1);
        let Some(parser) = blocks.next(&mut block) else { return };
        if order.send(place).is_err() {
            return;
        }
        drop(blocks);
        // If the reader has gone, the next pass of the loop returns.
        let _ = done.send(parser.map(|parser| parse(&block, parser)));
    }
}

pub(super) struct Source {
    pub(super) name: String,
    pub(super) skipped: Skipped,
    blocks: Arc<Mutex<Blocks>>,
    /// Started only once the first batch is used up, so a log that waits for its turn has no threads.
    parsers: Option<Receiver<Receiver<Parsed>>>,
    entries: std::vec::IntoIter<Numbered>,
    /// The split lines that the last batch left for the next to end.
    unfinished: Vec<String>,
    lines_before_batch: u64,
    lines_read: u64,
}

impl Source {
    pub(super) fn name_of(path: &Path) -> String {
        if path == "-" { "standard input".into() } else { printable(path.display()) }
    }

    /// Reads as far as the first request. `None` for an empty file, as log rotation leaves them.
    pub(super) fn open(
        path: &Path,
        parser: Parser,
        progress: &ProgressBar,
    ) -> Result<Option<Self>> {
        let name = Self::name_of(path);
        let input = decompressed(path, progress).with_context(|| format!("cannot read {name}"))?;
        let mut source = Self {
            name,
            skipped: Skipped::default(),
            blocks: Arc::new(Mutex::new(Blocks { input, rest: Vec::new(), failure: None, parser })),
            parsers: None,
            entries: Vec::new().into_iter(),
            unfinished: Vec::new(),
            lines_before_batch: 0,
            lines_read: 0,
        };
        let (mut block, mut bytes) = (Vec::new(), 0);
        while source.entries.len() == 0 && bytes <= MOST_BYTES_BEFORE_A_REQUEST {
            let next = source.blocks.lock().expect("no parser has started").next(&mut block);
            let Some(parser) = next else {
                source.end();
                break;
            };
            source.accept(parser.map(|parser| parse(&block, parser)))?;
            bytes += block.len();
        }
        // On a quiet day, a site may log only connections that sent no request.
        let is_log = source.skipped.0.keys().eq([&SkipReason::NoRequest]);
        match source.skipped.most_telling() {
            _ if source.entries.len() > 0 || is_log => Ok(Some(source)),
            None => Ok(None),
            Some(lines) => {
                let sample = &lines.samples[0];
                let hint = match lines.reason {
                    SkipReason::UnknownFormat if sample.text.contains('\0') => {
                        "\nA log must be UTF-8 text, plain or gzipped.".into()
                    }
                    SkipReason::AmbiguousClient => String::new(),
                    _ => format!("\nDripgate reads {KNOWN_FORMATS}."),
                };
                bail!("{}{hint}", lines.complaint(&source.name))
            }
        }
    }

    /// The earliest time among the lines that are parsed and yet to be taken.
    pub(super) fn earliest_ahead(&self) -> u64 {
        self.entries.as_slice().iter().map(|(_, entry)| entry.time).min().unwrap_or_default()
    }

    pub(super) fn next(&mut self) -> Result<Option<Numbered>> {
        loop {
            if let Some((line, entry)) = self.entries.next() {
                return Ok(Some((self.lines_before_batch + line, entry)));
            }
            let parsers = self.parsers.get_or_insert_with(|| start_parsers(&self.blocks));
            let Ok(place) = parsers.recv() else {
                self.end();
                return Ok(None);
            };
            self.accept(place.recv().context("a parser failed")?)?;
        }
    }

    fn end(&mut self) {
        self.entries = Vec::new().into_iter();
        for start in self.unfinished.drain(..) {
            self.skipped.add(SkipReason::Unfinished, self.lines_read, || start.into());
        }
    }

    fn accept(&mut self, parsed: Parsed) -> Result<()> {
        let batch = parsed.with_context(|| match self.lines_read {
            0 => format!("cannot read {}", self.name),
            lines => format!("cannot read {} past line {lines}", self.name),
        })?;
        self.lines_before_batch = self.lines_read;
        self.lines_read += batch.lines;
        self.skipped.absorb(batch.skipped, |sample| sample.line += self.lines_before_batch);
        (self.entries, self.unfinished) = (batch.entries.into_iter(), batch.unfinished);
        Ok(())
    }
}

fn start_parsers(blocks: &Arc<Mutex<Blocks>>) -> Receiver<Receiver<Parsed>> {
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_PARSERS);
    let (order, places) = sync_channel(4 * count);
    for _ in 0..count {
        let (blocks, order) = (Arc::clone(blocks), order.clone());
        std::thread::spawn(move || keep_parsing(&blocks, &order));
    }
    places
}

fn decompressed(path: &Path, progress: &ProgressBar) -> io::Result<Box<dyn Read + Send>> {
    let input: Box<dyn Read + Send> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut input = progress.wrap_read(input);
    let mut magic = Vec::new();
    input.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let is_gzip = magic == GZIP_MAGIC;
    let input = Cursor::new(magic).chain(input);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) })
}
