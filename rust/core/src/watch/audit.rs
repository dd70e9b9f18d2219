//! Compares GPU calls between ranks after the fact, since NCCL does not.
//!
//! Each rank streams its calls to the ranks that must have made matching ones: collectives to its
//! two neighbours on a ring, everything pairwise to the other end. Both ends compare, so either may
//! leave.

use super::{Naming, NumberedCall};
use crate::{Error, ErrorKind, Rank, Signature};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;

/// How far one end may run ahead before its oldest calls shrink to a digest. A difference among
/// those is still found, but can no longer be shown.
const MOST_CALLS: usize = 1 << 17;

/// A sequence of calls that one other rank mirrors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    Collectives,
    Sends,
    Receives,
    /// What a gather, scatter or all-to-all gives to the peer.
    PartsOut,
    PartsIn,
}

impl Channel {
    fn is_point_to_point(self) -> bool {
        matches!(self, Self::Sends | Self::Receives)
    }

    fn mirror(self) -> Self {
        match self {
            Self::Collectives => Self::Collectives,
            Self::Sends => Self::Receives,
            Self::Receives => Self::Sends,
            Self::PartsOut => Self::PartsIn,
            Self::PartsIn => Self::PartsOut,
        }
    }

    /// Adds to `digest` what must be equal at both ends.
    fn fold(self, digest: u64, call: &NumberedCall) -> u64 {
        let Signature { kind, dtype, reduce, algorithm, codec, peer, tag, count, splits } =
            call.signature;
        let words = match self {
            Self::Collectives => {
                let root = peer.map_or(0, |root| u64::from(root) + 1);
                [
                    kind as u64
                        | (dtype as u64) << 8
                        | (reduce as u64) << 16
                        | (codec as u64) << 24
                        | root << 32,
                    count,
                    splits,
                    algorithm.digest(),
                ]
            }
            _ => [count * dtype.size() as u64, tag as u64, splits, 0],
        };
        words.iter().fold(digest, |digest, word| {
            (digest ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        })
    }
}

/// A call that awaits comparison with `peer`. Collectives have no one peer, and ignore it.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    pub(super) channel: Channel,
    pub(super) peer: Rank,
    pub(super) call: NumberedCall,
}

/// The start of a channel as a digest, and what follows in full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallLog {
    folded: u64,
    digest: u64,
    calls: VecDeque<NumberedCall>,
}

impl CallLog {
    fn push(&mut self, channel: Channel, call: NumberedCall) {
        if self.calls.len() == MOST_CALLS {
            self.pop(channel);
        }
        self.calls.push_back(call);
    }

    fn pop(&mut self, channel: Channel) -> Option<NumberedCall> {
        let call = self.calls.pop_front()?;
        self.folded += 1;
        self.digest = channel.fold(self.digest, &call);
        Some(call)
    }

    fn append(&mut self, channel: Channel, more: CallLog) {
        if more.folded == self.folded + self.calls.len() as u64 {
            more.calls.into_iter().for_each(|call| self.push(channel, call));
        } else {
            *self = more;
        }
    }
}

#[derive(Default)]
struct Comparison {
    unsent: CallLog,
    mine: CallLog,
    theirs: CallLog,
}

enum Difference {
    Between(NumberedCall, NumberedCall),
    Within(u64),
}

impl Comparison {
    fn push(&mut self, channel: Channel, call: NumberedCall) {
        self.unsent.push(channel, call);
        self.mine.push(channel, call);
    }

    fn advance(&mut self, channel: Channel) -> Option<Difference> {
        let Self { mine, theirs, .. } = self;
        while mine.folded != theirs.folded {
            if mine.folded < theirs.folded { mine.pop(channel) } else { theirs.pop(channel) }?;
        }
        if mine.digest != theirs.digest {
            return Some(Difference::Within(mine.folded));
        }
        for _ in 0..mine.calls.len().min(theirs.calls.len()) {
            let calls = (mine.pop(channel)?, theirs.pop(channel)?);
            if mine.digest != theirs.digest {
                return Some(Difference::Between(calls.0, calls.1));
            }
        }
        None
    }
}

/// All of a rank's GPU collectives so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub count: u64,
    pub digest: u64,
}

pub(super) struct Audit {
    rank: Rank,
    ring: Vec<Rank>,
    comparisons: BTreeMap<(Rank, Channel), Comparison>,
    /// The comparisons with calls to send, and those with calls that are new since the last look.
    owed: BTreeSet<(Rank, Channel)>,
    changed: BTreeSet<(Rank, Channel)>,
    /// Those in which a call of this rank has not met its match.
    unmatched: BTreeSet<(Rank, Channel)>,
    pub summary: Summary,
}

impl Audit {
    pub fn new(rank: Rank, size: usize) -> Self {
        let mut ring = vec![(rank + 1) % size, (rank + size - 1) % size];
        ring.dedup();
        let (comparisons, owed, changed, unmatched, summary) = Default::default();
        Self { rank, ring, comparisons, owed, changed, unmatched, summary }
    }

    pub fn channels(&self) -> usize {
        self.comparisons.len()
    }

    pub fn record(&mut self, checks: &[Check]) {
        for &Check { channel, peer, call } in checks {
            let peers = match channel {
                Channel::Collectives => {
                    self.summary.count += 1;
                    self.summary.digest = channel.fold(self.summary.digest, &call);
                    &self.ring[..]
                }
                _ => &[peer],
            };
            for &peer in peers {
                self.comparisons.entry((peer, channel)).or_default().push(channel, call);
                for set in [&mut self.owed, &mut self.changed, &mut self.unmatched] {
                    set.insert((peer, channel));
                }
            }
        }
    }

    /// Takes calls from the peer's `channel`.
    pub fn receive(&mut self, peer: Rank, channel: Channel, log: CallLog) {
        let comparison = self.comparisons.entry((peer, channel.mirror())).or_default();
        comparison.theirs.append(channel, log);
        self.changed.insert((peer, channel.mirror()));
    }

    /// Whether this rank's first `count` collectives, and their parts, have met their matches at
    /// every peer that is not `excused`. Ask after [`Audit::compare`] has found nothing.
    pub fn has_compared(&self, count: u64, excused: impl Fn(Rank) -> bool) -> bool {
        let is_beyond = |key| {
            let Comparison { mine, theirs, .. } = &self.comparisons[key];
            mine.folded <= theirs.folded && mine.calls.front().is_none_or(|it| it.number > count)
        };
        let mut open = self.unmatched.iter().filter(|(_, channel)| !channel.is_point_to_point());
        count == 0 || self.summary.count >= count && open.all(|it| is_beyond(it) || excused(it.0))
    }

    /// Those of `peers` for which a send or a receive has not met its match.
    pub fn unmatched_transfers(&self, peers: RangeInclusive<Rank>) -> impl Iterator<Item = Rank> {
        let keys = (*peers.start(), Channel::Sends)..=(*peers.end(), Channel::Receives);
        let open = self.unmatched.range(keys).filter(|(_, channel)| channel.is_point_to_point());
        open.map(|(peer, _)| *peer)
    }

    /// What to send now, to the peers that are `ready` for it.
    pub fn outgoing(&mut self, ready: impl Fn(Rank) -> bool) -> Vec<(Rank, Channel, CallLog)> {
        let mut outgoing = Vec::new();
        self.owed.retain(|&(peer, channel)| {
            let is_ready = peer == self.rank || ready(peer);
            if is_ready && let Some(comparison) = self.comparisons.get_mut(&(peer, channel)) {
                outgoing.push((peer, channel, comparison.unsent.clone()));
                while comparison.unsent.pop(channel).is_some() {}
            }
            !is_ready
        });
        let rank = self.rank;
        for (_, channel, log) in outgoing.extract_if(.., |(peer, ..)| *peer == rank) {
            self.receive(rank, channel, log);
        }
        outgoing
    }

    pub fn compare(&mut self, naming: &Naming) -> Option<Error> {
        let differences = std::mem::take(&mut self.changed).into_iter().filter_map(|key| {
            let ((peer, channel), comparison) = (key, self.comparisons.get_mut(&key)?);
            let difference = comparison.advance(channel);
            if comparison.mine.calls.is_empty() {
                self.unmatched.remove(&key);
            }
            Some((channel, peer, difference?))
        });
        // Parts of unlike collectives are bound to differ, and that would say less.
        let (channel, peer, difference) = differences.min_by_key(|(channel, ..)| *channel)?;
        let message = match difference {
            Difference::Between(mine, theirs) => {
                describe(naming, channel, (self.rank, mine), (peer, theirs))
            }
            Difference::Within(count) => naming.translate(format_args!(
                "ranks disagree: rank {} and rank {peer} differ somewhere in their first {count} GPU {}",
                self.rank,
                if channel == Channel::Collectives { "collectives" } else { "transfers" },
            )),
        };
        Some(naming.error(ErrorKind::Mismatch, message))
    }
}

/// The same words at both ends.
pub(super) fn describe(
    naming: &Naming,
    channel: Channel,
    mine: (Rank, NumberedCall),
    theirs: (Rank, NumberedCall),
) -> String {
    let mine_first = match channel {
        Channel::Collectives => mine.0 < theirs.0,
        _ => matches!(channel, Channel::Sends | Channel::PartsOut),
    };
    let ((a, first), (b, second)) = if mine_first { (mine, theirs) } else { (theirs, mine) };
    let part = |call: NumberedCall| format!("{} x {}", call.signature.count, call.signature.dtype);
    naming.translate(match channel {
        Channel::PartsOut | Channel::PartsIn => format!(
            "ranks disagree: in {first}, rank {a} gives {} to rank {b}, which expects {}",
            part(first),
            part(second)
        ),
        _ if first.signature.tag != second.signature.tag => format!(
            "ranks disagree: rank {a} called {first}, but rank {b} called {second}; NCCL pairs \
             sends with receives in the order of the calls, whatever their tags"
        ),
        _ => format!("ranks disagree: rank {a} called {first}, but rank {b} called {second}"),
    })
}
