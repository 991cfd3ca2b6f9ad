//! A tree of path segments that finds the few rules worth testing against a request.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::rules::Rules;
use crate::rules::segment::Segment;

/// Positions of rules in their file.
pub(super) type Candidates = SmallVec<[usize; 8]>;

#[derive(Default)]
pub(super) struct Index {
    /// By [`caseless_hash`]. A collision only adds candidates, which then fail their test.
    literals: HashMap<u64, Index>,
    wildcard: Option<Box<Index>>,
    /// Rules with a pattern that ends here.
    closed: Vec<usize>,
    /// Rules with a pattern that ends here in `**`.
    open: Vec<usize>,
}

impl Index {
    pub(super) fn of(rules: &Rules) -> Self {
        let mut root = Self::default();
        for (position, rule) in rules.iter().enumerate() {
            for pattern in rule.patterns() {
                let node = pattern.segments.iter().fold(&mut root, Self::child);
                if pattern.is_open { &mut node.open } else { &mut node.closed }.push(position);
            }
        }
        root
    }

    fn child(&mut self, segment: &Segment) -> &mut Self {
        match segment {
            Segment::Literal { folded, .. } => {
                self.literals.entry(caseless_hash(folded)).or_default()
            }
            Segment::Any(_) | Segment::Stem(_) => self.wildcard.get_or_insert_default(),
        }
    }

    /// Adds each rule with a pattern whose path may fit, keeping `found` sorted and free of repeats.
    pub(super) fn collect<'a>(
        &self,
        mut rest: impl Iterator<Item = &'a str> + Clone,
        found: &mut Candidates,
    ) {
        add(&self.open, found);
        let Some(segment) = rest.next() else { return add(&self.closed, found) };
        if let Some(wildcard) = &self.wildcard {
            wildcard.collect(rest.clone(), found);
        }
        if let Some(child) = self.literals.get(&caseless_hash(segment)) {
            child.collect(rest, found);
        }
    }
}

#[inline]
fn add(rules: &[usize], found: &mut Candidates) {
    for rule in rules {
        match found.binary_search(rule) {
            Err(at) if at == found.len() => found.push(*rule),
            Err(at) => found.insert(at, *rule),
            Ok(_) => {}
        }
    }
}

/// A lower-case copy of the segment would cost each request an allocation.
fn caseless_hash(segment: &str) -> u64 {
    let folded = segment.bytes().map(|byte| u64::from(byte | 0x20));
    folded.fold(0, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte))
}
