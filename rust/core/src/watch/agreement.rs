//! Finds out, for a thread that waits, whether GPU calls have been compared everywhere.
//!
//! The [audit](super::audit) compares collectives between neighbours, which shows that all ranks
//! agree only once every rank has done so. A rank therefore splits the others into ranges, range
//! `j` being those from `2^j` up to `2^(j+1)` ahead of it, and asks the first of each to vouch for
//! its range. That one asks in turn about its own ranges below `j`. It takes `log n` rounds, over
//! links that exist, however many ranks wait.
//!
//! A send may finish before its receive is posted, so the other end of a transfer is asked only to
//! show the calls that it has made so far.

use super::Message;
use super::audit::Audit;
use crate::Rank;
use std::collections::{BTreeMap, BTreeSet};

/// The GPU calls that a thread has waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    /// How many collectives, counted from the group's first.
    pub collectives: u64,
    /// With whom the sends and receives.
    pub transfers: Peers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    None,
    One(Rank),
    All,
}

/// What a rank knows now.
pub(super) struct Facts<'a> {
    pub audit: &'a Audit,
    pub has_left: &'a dyn Fn(Rank) -> bool,
    /// Whether a rank left so long ago that its last calls would have come.
    pub is_excused: &'a dyn Fn(Rank) -> bool,
}

/// What follows from them.
#[derive(Default)]
pub(super) struct Steps {
    pub messages: Vec<(Rank, Message)>,
    pub finished: Vec<u64>,
}

struct Wait {
    collectives: u64,
    /// Those that have yet to show their sends and receives.
    peers: BTreeSet<Rank>,
}

pub(super) struct Agreement {
    rank: Rank,
    size: usize,
    /// How many collectives each range has vouched for.
    vouched: Vec<u64>,
    /// This rank's open questions: the range, how many collectives, and who was asked.
    asked: BTreeSet<(u32, u64, Rank)>,
    /// Those of others, with who asks.
    owed: BTreeSet<(u32, u64, Rank)>,
    waits: BTreeMap<u64, Wait>,
}

impl Agreement {
    pub fn new(rank: Rank, size: usize) -> Self {
        let vouched = vec![0; size.next_power_of_two().ilog2() as usize];
        let (asked, owed, waits) = Default::default();
        Self { rank, size, vouched, asked, owed, waits }
    }

    /// Whether any thread of any rank waits on this one's comparisons.
    pub fn is_wanted(&self) -> bool {
        !self.waits.is_empty() || !self.owed.is_empty()
    }

    /// Returns the ranks that must be asked to show their calls.
    pub fn begin(&mut self, id: u64, scope: Scope, audit: &Audit) -> BTreeSet<Rank> {
        let mut peers = match scope.transfers {
            Peers::None => BTreeSet::new(),
            Peers::One(peer) => audit.unmatched_transfers(peer..=peer).collect(),
            Peers::All => audit.unmatched_transfers(0..=Rank::MAX).collect(),
        };
        peers.remove(&self.rank);
        self.waits.insert(id, Wait { collectives: scope.collectives, peers: peers.clone() });
        peers
    }

    pub fn note_shown(&mut self, id: u64, peer: Rank) {
        self.waits.entry(id).and_modify(|wait| _ = wait.peers.remove(&peer));
    }

    pub fn note_question(&mut self, range: u32, collectives: u64, asker: Rank) {
        self.owed.insert((range, collectives, asker));
    }

    pub fn note_answer(&mut self, range: u32, collectives: u64) {
        if let Some(vouched) = self.vouched.get_mut(range as usize) {
            *vouched = collectives.max(*vouched);
        }
        self.asked.retain(|&(other, count, _)| other != range || count > collectives);
    }

    pub fn advance(&mut self, facts: &Facts) -> Steps {
        let mut steps = Steps::default();
        let (mut owed, mut waits) =
            (std::mem::take(&mut self.owed), std::mem::take(&mut self.waits));
        owed.retain(|&(range, collectives, asker)| {
            let is_sure = self.is_sure(range, collectives, facts, &mut steps);
            steps
                .messages
                .extend(is_sure.then_some((asker, Message::Vouched { range, collectives })));
            !is_sure
        });
        waits.retain(|&id, Wait { collectives, peers }| {
            let is_open = |peer| facts.audit.unmatched_transfers(peer..=peer).next().is_some();
            peers.retain(|&peer| is_open(peer) && !(facts.is_excused)(peer));
            let ranges = self.vouched.len() as u32;
            let is_over = self.is_sure(ranges, *collectives, facts, &mut steps) && peers.is_empty();
            steps.finished.extend(is_over.then_some(id));
            !is_over
        });
        (self.owed, self.waits) = (owed, waits);
        steps
    }

    /// Whether this rank and its first `ranges` have compared that many. It asks those not asked.
    fn is_sure(&mut self, ranges: u32, collectives: u64, facts: &Facts, steps: &mut Steps) -> bool {
        let mut is_sure = true;
        for (range, _) in (0..ranges).zip(&self.vouched).filter(|(_, it)| **it < collectives) {
            let distances = 1 << range..self.size.min(2 << range);
            let mut ranks = distances.map(|distance| (self.rank + distance) % self.size);
            let Some(first) = ranks.find(|&rank| !(facts.has_left)(rank)) else { continue };
            is_sure = false;
            if self.asked.insert((range, collectives, first)) {
                steps.messages.push((first, Message::Vouch { range, collectives }));
            }
        }
        is_sure && facts.audit.has_compared(collectives, facts.is_excused)
    }
}
