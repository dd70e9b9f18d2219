//! Compares GPU calls between ranks after the fact, since NCCL does not.
//!
//! Each rank streams its calls to the ranks that must have made matching ones: collectives to its
//! two neighbours on a ring, everything pairwise to the other end. Both ends compare, so either may
//! leave.

use super::{Naming, NumberedCall};
use crate::{Error, ErrorKind, Rank, Signature};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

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
            _ => [count * dtype.size() as u64, tag as u64, 0, 0],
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
    /// Whether the peer lacks something, if only the digest.
    owed: bool,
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
        self.owed = true;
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
    pub summary: Summary,
}

impl Audit {
    pub fn new(rank: Rank, size: usize) -> Self {
        let mut ring = vec![(rank + 1) % size, (rank + size - 1) % size];
        ring.dedup();
        Self { rank, ring, comparisons: BTreeMap::new(), summary: Summary::default() }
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
            }
        }
    }

    /// Takes calls from the peer's `channel`.
    pub fn receive(&mut self, peer: Rank, channel: Channel, log: CallLog) {
        let comparison = self.comparisons.entry((peer, channel.mirror())).or_default();
        comparison.theirs.append(channel, log);
    }

    /// What was sent to `peer` may not have arrived.
    pub fn resend(&mut self, peer: Rank) {
        let channels = (peer, Channel::Collectives)..=(peer, Channel::PartsIn);
        self.comparisons.range_mut(channels).for_each(|(_, comparison)| comparison.owed = true);
    }

    /// What to send now, to the peers that are `ready` for it.
    pub fn outgoing(&mut self, ready: impl Fn(Rank) -> bool) -> Vec<(Rank, Channel, CallLog)> {
        let mut outgoing = Vec::new();
        for (&(peer, channel), comparison) in &mut self.comparisons {
            if comparison.owed && (peer == self.rank || ready(peer)) {
                comparison.owed = false;
                outgoing.push((peer, channel, comparison.unsent.clone()));
                while comparison.unsent.pop(channel).is_some() {}
            }
        }
        let rank = self.rank;
        for (_, channel, log) in outgoing.extract_if(.., |(peer, ..)| *peer == rank) {
            self.receive(rank, channel, log);
        }
        outgoing
    }

    pub fn compare(&mut self, naming: &Naming) -> Option<Error> {
        let differences =
            self.comparisons.iter_mut().filter_map(|(&(peer, channel), comparison)| {
                comparison.advance(channel).map(|difference| (channel, peer, difference))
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
