//! Decodes a response's body, and gives it to the reader of its format.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flate2::write::{MultiGzDecoder, ZlibDecoder};

use super::document::Document;
use super::events::Events;
use super::tally::{BYTES_PER_TOKEN, Tally};
use super::{ByteCount, Cost};
use crate::charge::telemetry;
use crate::http::Headers;
use crate::rules::Rule;
use crate::rules::cost_body::CostBody;

/// About how many bytes of text a compressed byte stands for.
const COMPRESSION_RATIO: u64 = 4;
/// About the most that a model reads. A larger request is an upload, or mostly images.
const MAX_PROMPT_TOKENS: u64 = 1_000_000;

/// One request's meter, for all its rules that have a `cost_body`.
pub(crate) struct Meter {
    sent: ByteCount,
    is_request_compressed: bool,
    decoder: Decoder,
    /// The bytes of the response that could not be decoded.
    undecoded: u64,
}

enum Decoder {
    Plain(Readers),
    Gzip(Box<MultiGzDecoder<Readers>>),
    Deflate(Box<ZlibDecoder<Readers>>),
    Failed(Readers),
}

/// One for each different `cost_body`.
#[derive(Default)]
struct Readers(Vec<Reader>);

struct Reader {
    source: CostBody,
    format: Format,
    tally: Tally,
}

enum Format {
    Events(Events),
    Whole(Box<Document>),
    /// Not declared as JSON, so it may be the model's own words, and state whatever it was asked to.
    Text(Box<Document>),
    /// Sound or pictures, whose size says nothing of tokens.
    Media,
}

/// The message's content codings in lower case, with commas between them.
fn coding(headers: &dyn Headers) -> String {
    let lines =
        String::from_utf8_lossy(&headers.lines("content-encoding").join(&b',')).to_lowercase();
    let codings = lines.split(',').map(str::trim).filter(|it| !matches!(*it, "" | "identity"));
    codings.collect::<Vec<_>>().join(",")
}

impl Meter {
    pub(crate) fn new(request: &dyn Headers) -> Self {
        let declared = request.last("content-length").and_then(|it| it.parse().ok());
        Self {
            sent: ByteCount(Arc::new(AtomicU64::new(declared.unwrap_or(0)))),
            is_request_compressed: !coding(request).is_empty(),
            decoder: Decoder::Plain(Readers::default()),
            undecoded: 0,
        }
    }

    /// From now on the request's size is what is counted here, and not what it declared.
    pub(crate) fn count_request(&mut self) -> ByteCount {
        self.sent.0.store(0, Relaxed);
        self.sent.clone()
    }

    /// Gets ready for the body of a response with these headers.
    pub(crate) fn begin<'a>(
        &mut self,
        rules: impl Iterator<Item = &'a Rule>,
        response: &dyn Headers,
    ) {
        let kind = response.last("content-type").unwrap_or_default().to_ascii_lowercase();
        let (coding, mut readers) = (coding(response), Readers::default());
        let is_readable = matches!(&*coding, "" | "gzip" | "x-gzip" | "deflate");
        for (rule, source) in rules.filter_map(|rule| Some((rule, rule.0.cost_body.as_ref()?))) {
            if !is_readable {
                telemetry::report_unreadable(rule, "content-encoding", &coding);
            }
            if readers.0.iter().all(|reader| reader.source != *source) {
                let format = match kind.split_once('/') {
                    _ if kind.starts_with("text/event-stream") => Format::Events(Events::default()),
                    Some(("audio" | "image" | "video", _)) => Format::Media,
                    _ if kind.contains("json") => Format::Whole(Box::new(Document::new(source))),
                    _ => Format::Text(Box::new(Document::new(source))),
                };
                readers.0.push(Reader { source: source.clone(), format, tally: Tally::default() });
            }
        }
        self.decoder = match &*coding {
            _ if !is_readable => Decoder::Failed(readers),
            "" => Decoder::Plain(readers),
            "deflate" => Decoder::Deflate(Box::new(ZlibDecoder::new(readers))),
            _ => Decoder::Gzip(Box::new(MultiGzDecoder::new(readers))),
        };
    }

    pub(crate) fn read(&mut self, bytes: &[u8]) {
        let decode = |it: &mut dyn Write| it.write_all(bytes).and_then(|()| it.flush()).is_ok();
        let is_decoded = match &mut self.decoder {
            Decoder::Plain(readers) => return readers.read(bytes),
            Decoder::Gzip(decoder) => decode(decoder),
            Decoder::Deflate(decoder) => decode(decoder),
            Decoder::Failed(_) => false,
        };
        if !is_decoded {
            self.undecoded += bytes.len() as u64;
            self.decoder = Decoder::Failed(std::mem::take(self.readers()));
        }
    }

    fn readers(&mut self) -> &mut Readers {
        match &mut self.decoder {
            Decoder::Plain(readers) | Decoder::Failed(readers) => readers,
            Decoder::Gzip(decoder) => decoder.get_mut(),
            Decoder::Deflate(decoder) => decoder.get_mut(),
        }
    }

    /// Whether the stream has said that it is over, so that a client may not wait for its end.
    pub(crate) fn is_done(&mut self) -> bool {
        matches!(self.readers().0.first(), Some(Reader { format: Format::Events(it), .. }) if it.is_done)
    }

    /// The cost under `rule`, once the body is over. `is_complete` if it reached its end.
    pub(crate) fn cost(&mut self, rule: &Rule, is_complete: bool) -> Cost {
        let ratio = if self.is_request_compressed { COMPRESSION_RATIO } else { 1 };
        let sent = self.sent.0.load(Relaxed).saturating_mul(ratio);
        let prompt = sent.div_ceil(BYTES_PER_TOKEN).min(MAX_PROMPT_TOKENS);
        let undecoded = self.undecoded * COMPRESSION_RATIO;
        let mut readers = self.readers().0.iter_mut();
        let Some(Reader { source, format, tally }) =
            readers.find(|it| Some(&it.source) == rule.0.cost_body.as_ref())
        else {
            return Cost::Estimate(prompt);
        };
        let other_bytes = match format {
            Format::Events(events) => {
                // The last event may lack its blank line.
                events.end_event(source, tally);
                0
            }
            // The figure covers the text before it, as in Gemini's array of responses.
            Format::Whole(_) if tally.exact(true).is_some() => 0,
            Format::Whole(document) => document.text_bytes(),
            Format::Text(document) => {
                let stated = tally.exact(true);
                if stated.is_some() {
                    telemetry::report_unreadable(rule, "content-type", "not JSON");
                }
                let by_size = Tally::default().estimate(prompt, document.length + undecoded);
                return Cost::Estimate(by_size.max(stated.unwrap_or(0)));
            }
            Format::Media => 0,
        };
        if let Some(cost) = tally.exact(is_complete && undecoded == 0) {
            return Cost::Exact(cost);
        } else if tally.has_seen_other_value {
            telemetry::report_unreadable(rule, source.as_str(), "not a number of 0 or more");
        }
        Cost::Estimate(tally.estimate(prompt, other_bytes + undecoded))
    }
}

impl Readers {
    fn read(&mut self, bytes: &[u8]) {
        for Reader { source, format, tally } in &mut self.0 {
            match format {
                Format::Events(events) => events.read(bytes, source, tally),
                Format::Whole(document) | Format::Text(document) => {
                    document.read(bytes, source, tally)
                }
                Format::Media => {}
            }
        }
    }
}

impl Write for Readers {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.read(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
