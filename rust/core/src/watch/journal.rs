//! One rank's record of its calls in one group. Every call passes through here.

use super::NumberedCall;
use super::audit::{Channel, Check};
use crate::{DeviceKind, Kind, Op, Parts, Rank, Signature};
use serde::{Deserialize, Serialize};
use slab::Slab;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// A call younger than this is under way, not stuck.
pub const STUCK_AFTER: Duration = Duration::from_millis(100);
/// How many finished calls are remembered.
const HISTORY: usize = 2048;

/// A reading of a counter that runs at a steady rate.
pub type Timestamp = u64;

/// The present, for turning stamps into ages.
#[derive(Clone, Copy)]
pub struct Now {
    pub stamp: Timestamp,
    pub seconds_per_tick: f64,
}

impl Now {
    pub fn since(self, stamp: Timestamp) -> Duration {
        Duration::from_secs_f64(self.stamp.saturating_sub(stamp) as f64 * self.seconds_per_tick)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub call: NumberedCall,
    pub timeout: Duration,
    pub began: Timestamp,
    /// Since when the program waits for it. It may leave a send or receive posted without waiting.
    pub awaited: Option<Timestamp>,
}

/// Names a call from its beginning to its end.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    slot: u32,
    /// Enough of the stamp to tell the call from a later one in the same slot.
    began: u32,
}

impl From<Ticket> for u64 {
    fn from(ticket: Ticket) -> Self {
        u64::from(ticket.slot) << 32 | u64::from(ticket.began)
    }
}

impl From<u64> for Ticket {
    fn from(number: u64) -> Self {
        Self { slot: (number >> 32) as u32, began: number as u32 }
    }
}

/// How many sends and receives a rank has begun with one peer, by device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfers {
    pub sends: [u64; 2],
    pub receives: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aged {
    pub call: NumberedCall,
    pub age: Duration,
    pub timeout: Duration,
    /// If not, it is a send or receive that is only posted.
    pub is_awaited: bool,
}

/// Where a rank stands in a group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// How many it has begun, by device.
    pub collectives: [u64; 2],
    pub last: Option<Aged>,
    /// The first unfinished call of each queue, longest wait first, and those only posted last.
    pub waiting: Vec<Aged>,
}

impl Activity {
    /// The unfinished calls that hold the program up.
    pub fn awaited(&self) -> impl Iterator<Item = &Aged> {
        self.waiting.iter().filter(|wait| wait.is_awaited)
    }
}

/// The lock is held for nanoseconds and almost never contended, and one that can put threads to
/// sleep costs twice the atomic operations.
pub type SharedJournal = spin::mutex::SpinMutex<Journal, spin::Yield>;

pub struct Journal {
    rank: Rank,
    size: usize,
    collectives: [u64; 2],
    /// When a collective last ended. Until then the next one was only queued.
    advanced: [Timestamp; 2],
    /// By peer, then one more for receives from any source. Empty until the first is needed.
    transfers: Vec<Transfers>,
    pending: Slab<Entry>,
    history: VecDeque<(Entry, Timestamp)>,
    unchecked: Vec<Check>,
    /// The end and length of each pause of the process that an unfinished call has sat through.
    pauses: Vec<(Timestamp, Duration)>,
}

impl Journal {
    pub fn new(rank: Rank, size: usize) -> Self {
        Self {
            rank,
            size,
            collectives: [0; 2],
            advanced: [0; 2],
            transfers: Vec::new(),
            pending: Slab::new(),
            history: VecDeque::new(),
            unchecked: Vec::new(),
            pauses: Vec::new(),
        }
    }

    #[inline]
    pub fn begin(
        &mut self,
        device: DeviceKind,
        op: &Op,
        timeout: Duration,
        began: Timestamp,
    ) -> Ticket {
        let counter = match op.kind {
            Kind::Send => &mut self.transfers_with(op.peer).sends,
            Kind::Recv => &mut self.transfers_with(op.peer).receives,
            _ => &mut self.collectives,
        };
        counter[device as usize] += 1;
        let call =
            NumberedCall { device, number: counter[device as usize], signature: Signature::of(op) };
        if device == DeviceKind::Gpu && self.size > 1 {
            self.queue_checks(call, op);
        }
        let slot = self.pending.insert(Entry { call, timeout, began, awaited: Some(began) });
        Ticket { slot: slot as u32, began: began as u32 }
    }

    /// A wait that is under way keeps its start.
    #[inline]
    pub fn set_awaited(&mut self, ticket: Ticket, since: Option<Timestamp>) {
        let entry = self.pending.get_mut(ticket.slot as usize);
        if let Some(entry) = entry.filter(|it| it.began as u32 == ticket.began) {
            entry.awaited = since.and(entry.awaited).or(since);
        }
    }

    #[inline]
    pub fn end(&mut self, ticket: Ticket, ended: Timestamp) {
        let slot = ticket.slot as usize;
        if self.pending.get(slot).is_none_or(|it| it.began as u32 != ticket.began) {
            return;
        }
        let entry = self.pending.remove(slot);
        if entry.call.is_collective() {
            self.advanced[entry.call.device as usize] = ended;
        }
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((entry, ended));
    }

    /// Makes a collective that ended lately unfinished again.
    pub fn reopen(&mut self, device: DeviceKind, number: u64) -> Option<(Ticket, Signature)> {
        let is_it =
            |it: NumberedCall| it.is_collective() && (it.device, it.number) == (device, number);
        let place = self.history.iter().rposition(|(entry, _)| is_it(entry.call))?;
        let (entry, _) = self.history.remove(place)?;
        let ticket = Ticket { slot: self.pending.insert(entry) as u32, began: entry.began as u32 };
        Some((ticket, entry.call.signature))
    }

    /// Trades the checks queued since the last time for the emptied `spare`, so that a steady
    /// stream of calls allocates nothing.
    pub fn swap_checks(&mut self, spare: &mut Vec<Check>) {
        spare.clear();
        std::mem::swap(&mut self.unchecked, spare);
    }

    /// The process has just resumed. The pause is no part of any call's wait.
    pub fn note_pause(&mut self, ended: Timestamp, length: Duration) {
        self.pauses.push((ended, length));
        let oldest = self.pending.iter().map(|(_, entry)| entry.began).min();
        self.pauses.retain(|(ended, _)| oldest.is_some_and(|began| began < *ended));
    }

    pub fn unfinished(&self) -> usize {
        self.pending.len()
    }

    /// How many have begun, by device.
    pub fn collectives(&self) -> [u64; 2] {
        self.collectives
    }

    /// Recent finished calls with their ends, then the unfinished ones.
    pub fn entries(&self) -> impl Iterator<Item = (Entry, Option<Timestamp>)> {
        let finished = self.history.iter().map(|&(entry, ended)| (entry, Some(ended)));
        finished.chain(self.pending.iter().map(|(_, &entry)| (entry, None)))
    }

    pub fn activity(&self, now: Now) -> Activity {
        let mut last = self.history.back().map(|(entry, _)| entry);
        let mut heads = BTreeMap::new();
        for (_, entry) in &self.pending {
            let NumberedCall { device, number, signature } = entry.call;
            let direction = (signature.kind == Kind::Send, signature.peer, entry.awaited.is_some());
            let queue = (device as u8, (!entry.call.is_collective()).then_some(direction));
            let head: &mut &Entry = heads.entry(queue).or_insert(entry);
            if number < head.call.number {
                *head = entry;
            }
            last = last.filter(|last| last.began > entry.began).or(Some(entry));
        }
        let aged = |entry: &Entry, age| Aged {
            call: entry.call,
            age,
            timeout: entry.timeout,
            is_awaited: entry.awaited.is_some(),
        };
        let at_head = |entry: &Entry| {
            let advanced = if entry.call.is_collective() {
                self.advanced[entry.call.device as usize]
            } else {
                0
            };
            aged(entry, self.waited_since(entry.awaited.unwrap_or(entry.began).max(advanced), now))
        };
        let mut waiting: Vec<_> = heads.into_values().map(at_head).collect();
        waiting.sort_by_key(|call| std::cmp::Reverse((call.is_awaited, call.age)));
        let last = last.map(|entry| aged(entry, now.since(entry.began)));
        Activity { collectives: self.collectives, last, waiting }
    }

    fn waited_since(&self, stamp: Timestamp, now: Now) -> Duration {
        let whole = now.since(stamp);
        let overlap =
            |&(ended, length): &(_, Duration)| length.min(whole.saturating_sub(now.since(ended)));
        whole.saturating_sub(self.pauses.iter().map(overlap).sum())
    }

    /// The first unfinished call that looks like this.
    pub fn find(&self, device: DeviceKind, signature: &Signature) -> Option<NumberedCall> {
        let calls = self.pending.iter().map(|(_, entry)| entry.call);
        calls
            .filter(|it| it.device == device && it.signature == *signature)
            .min_by_key(|it| it.number)
    }

    /// The latest call that could not have finished here unless every rank had made it.
    pub fn last_common(&self) -> Option<NumberedCall> {
        self.history.iter().rev().map(|(entry, _)| entry.call).find(NumberedCall::needs_all)
    }

    /// With each peer that has any. `None` stands for any source.
    pub fn transfers(&self) -> Vec<(Option<Rank>, Transfers)> {
        let used = self.transfers.iter().enumerate().filter(|(_, it)| **it != Transfers::default());
        used.map(|(peer, counts)| ((peer < self.size).then_some(peer), *counts)).collect()
    }

    fn transfers_with(&mut self, peer: Option<Rank>) -> &mut Transfers {
        self.transfers.resize(self.size + 1, Transfers::default());
        &mut self.transfers[peer.unwrap_or(self.size)]
    }

    #[inline]
    fn queue_checks(&mut self, call: NumberedCall, op: &Op) {
        let channel = match op.kind {
            Kind::Send => Channel::Sends,
            Kind::Recv => Channel::Receives,
            _ => Channel::Collectives,
        };
        self.unchecked.push(Check { channel, peer: op.peer.unwrap_or(self.rank), call });
        if matches!(op.kind, Kind::Gather | Kind::Scatter | Kind::AllToAll) {
            self.queue_parts(call, op);
        }
    }

    fn queue_parts(&mut self, call: NumberedCall, op: &Op) {
        let (rank, size) = (self.rank, self.size);
        let mut queue = |channel, side: &Parts| {
            let mut part = |peer, count: usize| {
                let signature = Signature { count: count as u64, ..call.signature };
                self.unchecked.push(Check {
                    channel,
                    peer,
                    call: NumberedCall { signature, ..call },
                });
            };
            match op.peer {
                Some(root) if root != rank && op.kind.is_rooted() => part(root, side.count()),
                _ => (0..size)
                    .filter(|&peer| peer != rank)
                    .for_each(|peer| part(peer, side.part(peer, size, op.dtype).count)),
            }
        };
        let gives =
            op.kind == Kind::AllToAll || (op.kind == Kind::Scatter) == (op.peer == Some(rank));
        if gives {
            queue(Channel::PartsOut, &op.input);
        }
        if !gives || op.kind == Kind::AllToAll {
            queue(Channel::PartsIn, &op.output);
        }
    }
}
