//! The barrier between a domain's rounds.
//!
//! A member can be at most one round ahead of another, so two flags each are enough: by the time it
//! reuses one, everybody has published the round in between and is done reading.

use super::doorbell::{Doorbell, Topics};
use super::sync::AtomicU64;
use rsccl_core::schedule::{PackedSignature, RoundHeader};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The start of a cache line. The rest of the line carries very small payloads.
#[derive(Default)]
#[repr(C)]
pub struct Flag {
    round: AtomicU64,
    signature: [AtomicU64; 3],
    word: AtomicU64,
}

impl Flag {
    #[inline]
    pub fn publish(&self, round: u64, header: RoundHeader) {
        for (place, word) in self.signature.iter().zip(header.signature.0) {
            place.store(word, Relaxed);
        }
        self.word.store(header.word, Relaxed);
        self.round.store(round, Release);
    }

    #[inline]
    pub fn is_at(&self, round: u64) -> bool {
        self.round.load(Acquire) == round
    }

    #[inline]
    pub fn header(&self) -> RoundHeader {
        let signature = PackedSignature(self.signature.each_ref().map(|word| word.load(Relaxed)));
        RoundHeader { signature, word: self.word.load(Relaxed) }
    }
}

pub trait Rounds {
    fn members(&self) -> usize;

    fn flag(&self, member: usize, round: u64) -> &Flag;

    fn doorbell(&self, member: usize) -> &Doorbell;

    /// Whether all but `me` have published `round`. Publishing wakes nobody, since a sleeper needs
    /// everyone: whoever finds that all have arrived does the waking.
    #[inline]
    fn has_finished(&self, me: usize, round: u64) -> bool {
        let peers = (0..self.members()).filter(|&member| member != me);
        // No early exit, so that the cache misses overlap.
        let finished =
            peers.clone().fold(true, |all, peer| all & self.flag(peer, round).is_at(round));
        if finished {
            Doorbell::ring_all(peers.map(|peer| self.doorbell(peer)), Topics::COLLECTIVES);
        }
        finished
    }
}
