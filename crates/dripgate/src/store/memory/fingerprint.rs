//! What a slot holds in place of its key.
//!
//! A long key is hashed twice by pair-multiply-shift (Thorup, "High Speed Hashing for Integers and
//! Strings"), under secret random numbers. That is universal: whichever two keys a caller picks, they
//! collide with a chance of at most 2^-118. It holds only while no fingerprint is shown to anyone.

use std::hash::{BuildHasher, RandomState};

use sha2::{Digest, Sha256};

use crate::key::Key;

/// A short key itself, or a 120-bit hash of a longer one. No key has 0.
pub(super) type Fingerprint = u128;

const BLOCK: usize = 16;
/// A key of more blocks than this goes through SHA-256 first.
const MAX_BLOCKS: usize = 16;

/// Each is a pair, with a number for each of the two hashes.
pub(super) struct Secrets {
    for_length: [u128; 2],
    for_blocks: [[(u128, u128); 2]; MAX_BLOCKS],
}

impl Secrets {
    pub(super) fn new() -> Self {
        let (source, mut count) = (RandomState::new(), 0);
        let mut random = || {
            count += 1;
            u128::from(source.hash_one((count, 0))) << 64 | u128::from(source.hash_one((count, 1)))
        };
        Self {
            for_length: [random(), random()],
            for_blocks: std::array::from_fn(|_| [(random(), random()), (random(), random())]),
        }
    }

    #[inline(always)]
    pub(super) fn fingerprint(&self, key: &Key) -> Fingerprint {
        key.as_number().unwrap_or_else(|| self.of_long(key.as_bytes()))
    }

    #[inline(never)]
    fn of_long(&self, bytes: &[u8]) -> Fingerprint {
        match bytes.len() {
            length if length > BLOCK * MAX_BLOCKS => self.hash(&Sha256::digest(bytes), length),
            length => self.hash(bytes, length),
        }
    }

    #[inline(always)]
    fn hash(&self, bytes: &[u8], length: usize) -> Fingerprint {
        let mut sums = self.for_length.map(|secret| secret.wrapping_mul(length as u128));
        let mut add = |block: &[u8; BLOCK], secrets: &[(u128, u128); 2]| {
            let block = u128::from_le_bytes(*block);
            let (low, high) = (u128::from(block as u64), block >> 64);
            for (sum, (a, b)) in sums.iter_mut().zip(secrets) {
                *sum = sum.wrapping_add(a.wrapping_add(low).wrapping_mul(b.wrapping_add(high)));
            }
        };
        // The last block may overlap the one before it.
        let [for_last, for_others @ ..] = &self.for_blocks;
        add(bytes.last_chunk().expect("a long key fills a block"), for_last);
        let others = bytes[..bytes.len() - 1].as_chunks().0;
        others.iter().zip(for_others).for_each(|(block, secrets)| add(block, secrets));
        // Only a sum's high bits are uniform. The last byte is one that no short key has.
        0xFF << 120 | sums[0] >> 72 << 64 | sums[1] >> 64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_a_key_and_its_length_change_its_fingerprint() {
        let (secrets, mut seen) = (Secrets::new(), std::collections::HashSet::new());
        for length in 0..=BLOCK * MAX_BLOCKS + 20 {
            for changed in 0..=length {
                let mut bytes = vec![0; length + 1];
                bytes[changed] = 0x80;
                let fingerprint = secrets.fingerprint(&Key::from_bytes(&bytes[..length]));
                assert!(fingerprint != 0 && seen.insert(fingerprint), "{changed} of {length}");
            }
        }
    }
}
