//! A tree of path segments that finds the few rules worth testing against a request.

use std::cmp::Ordering;

use smallvec::SmallVec;

use crate::rules::Rules;
use crate::rules::pattern::Segment;
use crate::rules::spelling::Segments;

/// Positions of rules in their file.
pub(super) type Candidates = SmallVec<[usize; 8]>;

#[derive(Default)]
pub(super) struct Index {
    /// Sorted by [`compare`].
    literals: Vec<(String, Index)>,
    wildcard: Option<Box<Index>>,
    /// Rules with a pattern that ends here.
    closed: Vec<usize>,
    /// Rules with a pattern that ends here in `**`.
    open: Vec<usize>,
}

impl Index {
    pub(super) fn of(rules: &Rules) -> Self {
        let mut patterns: Vec<_> = (rules.iter().enumerate())
            .flat_map(|(position, rule)| rule.patterns().iter().map(move |it| (position, it)))
            .collect();
        // In this order each new literal goes at the end of its list, and moves no others.
        patterns.sort_by(|(_, one), (_, other)| {
            let mut pairs = one.segments.iter().zip(&other.segments).map(compare_segments);
            pairs.find(|it| it.is_ne()).unwrap_or(one.segments.len().cmp(&other.segments.len()))
        });
        let mut root = Self::default();
        for (position, pattern) in patterns {
            let node = pattern.segments.iter().fold(&mut root, Self::child);
            if pattern.is_open { &mut node.open } else { &mut node.closed }.push(position);
        }
        root
    }

    fn child(&mut self, segment: &Segment) -> &mut Self {
        let Segment::Literal { folded, .. } = segment else {
            return self.wildcard.get_or_insert_default();
        };
        let at = self.find(folded).unwrap_or_else(|at| {
            self.literals.insert(at, (folded.clone(), Self::default()));
            at
        });
        &mut self.literals[at].1
    }

    fn find(&self, segment: &str) -> Result<usize, usize> {
        self.literals.binary_search_by(|(folded, _)| compare(folded, segment))
    }

    /// Adds each rule with a pattern whose path fits, keeping `found` sorted and free of repeats.
    pub(super) fn collect(&self, mut rest: Segments<'_>, found: &mut Candidates) {
        add(&self.open, found);
        let Some(segment) = rest.next() else { return add(&self.closed, found) };
        if let Some(wildcard) = &self.wildcard {
            wildcard.collect(rest.clone(), found);
        }
        if let Ok(at) = self.find(segment) {
            self.literals[at].1.collect(rest, found);
        }
    }
}

fn add(rules: &[usize], found: &mut Candidates) {
    for rule in rules {
        match found.binary_search(rule) {
            Err(at) if at == found.len() => found.push(*rule),
            Err(at) => found.insert(at, *rule),
            Ok(_) => {}
        }
    }
}

fn compare_segments(pair: (&Segment, &Segment)) -> Ordering {
    let is_any = |segment| matches!(segment, &Segment::Any(_));
    match pair {
        (Segment::Literal { folded: a, .. }, Segment::Literal { folded: b, .. }) => compare(a, b),
        (one, other) => is_any(one).cmp(&is_any(other)),
    }
}

/// By length and then from the end, because sibling segments often start alike.
fn compare(folded: &str, segment: &str) -> Ordering {
    let lowered = segment.bytes().rev().map(|byte| byte.to_ascii_lowercase());
    folded.len().cmp(&segment.len()).then_with(|| folded.bytes().rev().cmp(lowered))
}
