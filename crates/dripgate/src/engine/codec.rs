//! A state as bytes: the value of a Redis key, or of a row in a custom store.
//!
//! Integers are little-endian. The format is described in `docs/design.md`, and the Redis script
//! reads and writes it too.

use std::collections::VecDeque;

use super::claim::Claim;
use super::state::{BucketState, Entry};
use crate::algorithm::{Kind, Log, MAX_SIZE, MAX_USED, Record, Shape, Usage};
use crate::error::{Error, Result};
use crate::time::HORIZON;

const MAGIC: &[u8] = b"\xD7g";
const VERSION: u8 = 1;
const RECORD_SIZE: usize = 14;

// An entry's flags.
const STARTS_LOW: u64 = 1;
const HAS_NOTES: u64 = 2;

/// The size of a value up to its records, with this many entries and logs among them, and no notes.
#[cfg(feature = "redis")]
pub(crate) fn plain_size(entries: usize, logs: usize) -> usize {
    11 + 52 * entries + 12 * logs
}

/// The size of the records in a value that has just these limits, with one log at most, and no notes.
#[cfg(feature = "redis")]
pub(crate) fn records_size(value: &[u8], specs: &[crate::algorithm::Spec]) -> Option<usize> {
    let Some(log) = specs.iter().position(|spec| spec.shape.kind == Kind::Log) else {
        return Some(0);
    };
    Some(Reader(value.get(plain_size(log + 1, 0)..)?).ring()?.slots * RECORD_SIZE)
}

/// Appends the low `width` bytes of `value`.
#[inline]
pub(crate) fn put(out: &mut Vec<u8>, value: u64, width: usize) {
    out.extend_from_slice(&value.to_le_bytes()[..width]);
}

/// `has_notes` says that the entry ends with what is unseen and a claim, which few have.
pub(crate) fn put_shape(out: &mut Vec<u8>, shape: Shape, has_notes: bool) {
    put(out, shape.kind as u64, 1);
    put(out, u64::from(shape.starts_low) * STARTS_LOW + u64::from(has_notes) * HAS_NOTES, 1);
    put(out, shape.id, 6);
    put_sizes(out, shape);
}

pub(crate) fn put_sizes(out: &mut Vec<u8>, shape: Shape) {
    put(out, shape.capacity, 5);
    put(out, shape.tokens, 5);
    put(out, shape.period, 6);
}

pub(crate) fn put_header(out: &mut Vec<u8>, entries: usize, banned_until: u64) {
    out.extend_from_slice(MAGIC);
    out.extend([VERSION, entries as u8]);
    put(out, banned_until, 7);
}

pub(crate) fn encode(state: &BucketState) -> Vec<u8> {
    let mut out = Vec::new();
    put_header(&mut out, state.entries.len(), state.banned_until);
    for Entry { shape, unseen, expires, usage, claim, log } in &state.entries {
        let notes = [*unseen as u64, claim.until, claim.rank];
        let notes = Some(notes).filter(|notes| *notes != [0; 3]);
        put_shape(&mut out, *shape, notes.is_some());
        let fields = [*expires, usage.at, usage.used, usage.extra];
        fields.iter().chain(notes.iter().flatten()).for_each(|field| put(&mut out, *field, 7));
        if shape.kind == Kind::Log {
            let count = log.0.len() as u64;
            [0, count, count].into_iter().for_each(|field| put(&mut out, field, 4));
        } else {
            put_records(&mut out, log);
        }
    }
    let logs = state.entries.iter().filter(|entry| entry.shape.kind == Kind::Log);
    logs.for_each(|entry| put_records(&mut out, &entry.log));
    out
}

fn put_records(out: &mut Vec<u8>, log: &Log) {
    for record in &log.0 {
        put(out, record.at, 7);
        put(out, record.total, 7);
    }
}

/// Reads the value that is stored under `key`.
pub(crate) fn decode(key: &str, value: &[u8]) -> Result<BucketState> {
    match value.strip_prefix(MAGIC) {
        Some([VERSION, rest @ ..]) => Reader(rest).state().ok_or_else(|| foreign(key)),
        Some([version, ..]) if *version > VERSION => Err(Error::unreadable(format!(
            "the key {key} holds format {version} from a newer release of Dripgate, \
             and this one reads format {VERSION}; upgrade this instance"
        ))),
        _ => Err(foreign(key)),
    }
}

/// Whether a value that begins so could be a bucket's.
#[cfg(all(feature = "redis", feature = "http"))]
pub(crate) fn is_ours(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

pub(crate) fn foreign(key: &str) -> Error {
    Error::unreadable(format!(
        "the key {key} holds a value that Dripgate did not write; delete it, or use another prefix"
    ))
}

/// Reads what [`put`] wrote.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

/// Where a log's records lie in its region: `count` of them from `first`, wrapping at `slots`.
#[derive(Clone, Copy, Default)]
struct Ring {
    first: usize,
    count: usize,
    slots: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    #[inline]
    pub(crate) fn number(&mut self, width: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.bytes(width)?);
        Some(u64::from_le_bytes(bytes))
    }

    fn state(mut self) -> Option<BucketState> {
        let count = self.number(1)?;
        let mut state = BucketState { banned_until: self.number(7)?, ..BucketState::default() };
        state.entries.reserve(count as usize);
        let mut rings = Vec::new();
        for index in 0..count as usize {
            let entry = self.entry()?;
            if entry.shape.kind == Kind::Log {
                rings.push((index, self.ring()?));
            }
            state.entries.push(entry);
        }
        for (index, ring) in rings {
            let entry = &mut state.entries[index];
            entry.log = self.log(ring, entry.usage)?;
        }
        (self.0.is_empty() && state.banned_until <= HORIZON).then_some(state)
    }

    fn entry(&mut self) -> Option<Entry> {
        use Kind::{Calendar, Counter, Fixed, Greedy, Interval, Leaky};
        let tag = self.number(1)?;
        let kinds = [Greedy, Interval, Leaky, Fixed, Calendar, Counter, Kind::Log, Kind::Slots];
        let kind = kinds.into_iter().find(|kind| *kind as u64 == tag)?;
        let (flags, id) = (self.number(1)?, self.number(6)?);
        let (capacity, tokens, period) = (self.number(5)?, self.number(5)?, self.number(6)?);
        let shape =
            Shape { kind, id, capacity, tokens, period, starts_low: flags & STARTS_LOW > 0 };
        let mut entry = Entry { expires: self.number(7)?, ..Entry::absent(shape) };
        entry.usage = Usage { at: self.number(7)?, used: self.number(7)?, extra: self.number(7)? };
        if flags & HAS_NOTES > 0 {
            entry.unseen = (self.number(7)? << 8) as i64 >> 8;
            entry.claim = Claim { until: self.number(7)?, rank: self.number(7)? };
        }
        if kind == Kind::Slots {
            entry.log.0 = (0..entry.usage.used).map(|_| self.record()).collect::<Option<_>>()?;
        }
        let Entry { unseen, expires, usage, claim, .. } = entry;
        let is_sound = flags <= STARTS_LOW + HAS_NOTES
            && [capacity, tokens].iter().all(|size| (1..=MAX_SIZE).contains(size))
            && period > 0
            && expires.max(usage.at).max(claim.until) <= HORIZON
            && unseen.unsigned_abs().max(usage.used).max(claim.rank) <= MAX_USED + MAX_SIZE
            && usage.extra < if kind.refills() { period } else { 1 << 53 };
        is_sound.then_some(entry)
    }

    fn record(&mut self) -> Option<Record> {
        Some(Record { at: self.number(7)?, total: self.number(7)? })
    }

    fn ring(&mut self) -> Option<Ring> {
        let mut field = || self.number(4).map(|number| number as usize);
        let ring = Ring { first: field()?, count: field()?, slots: field()? };
        (ring.count <= ring.slots).then_some(ring)
    }

    fn log(&mut self, ring: Ring, usage: Usage) -> Option<Log> {
        let region = self.bytes(ring.slots.checked_mul(RECORD_SIZE)?)?;
        let mut records = VecDeque::with_capacity(ring.count);
        let mut last = None::<Record>;
        for slot in (ring.first..ring.first + ring.count).map(|index| index % ring.slots) {
            let record = Reader(&region[slot * RECORD_SIZE..]).record()?;
            let follows = last.is_none_or(|last| last.at < record.at && last.total < record.total);
            let counted = usage.extra + 1..=usage.extra + usage.used;
            if !follows || record.at > usage.at || !counted.contains(&record.total) {
                return None;
            }
            records.push_back(record);
            last = Some(record);
        }
        Some(Log(records))
    }
}
