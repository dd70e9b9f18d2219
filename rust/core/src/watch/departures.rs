//! Ranks that left of their own accord. That is a fault only for whoever still needs them.

use super::audit::Summary;
use super::message::Departure;
use super::{Aged, Naming, NumberedCall, Transfers};
use crate::{Kind, Rank};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long a call gets to finish without a rank that never made it. A small send can.
const WITHOUT_PEER: Duration = Duration::from_millis(100);
/// How long it gets when the rank made it but did not see it end. Ends are noticed late on a GPU.
const PEER_UNFINISHED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Departures {
    /// With the time of hearing.
    known: BTreeMap<Rank, (Departure, Duration)>,
    /// Ranks found gone without a notice, which is lost if all its neighbours left along with it.
    absent: BTreeMap<Rank, Duration>,
}

impl Departures {
    pub fn get(&self, rank: Rank) -> Option<&Departure> {
        self.known.get(&rank).map(|(departure, _)| departure)
    }

    /// When this rank first heard that `rank` had gone, with a notice or without.
    pub fn heard_at(&self, rank: Rank) -> Option<Duration> {
        self.absent.get(&rank).or_else(|| Some(&self.known.get(&rank)?.1)).copied()
    }

    pub fn absent(&self) -> impl Iterator<Item = Rank> {
        self.absent.keys().copied().filter(|rank| !self.known.contains_key(rank))
    }

    /// Returns whether it is news.
    pub fn insert_absent(&mut self, rank: Rank, now: Duration) -> bool {
        self.heard_at(rank).is_none() && self.absent.insert(rank, now).is_none()
    }

    pub fn len(&self) -> usize {
        self.known.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Departure> {
        self.known.values().map(|(departure, _)| departure)
    }

    /// Returns whether it is news.
    pub fn insert(&mut self, departure: &Departure, now: Duration) -> bool {
        let is_news = !self.known.contains_key(&departure.rank);
        if is_news {
            self.known.insert(departure.rank, (departure.clone(), now));
        }
        is_news
    }

    /// The departure that keeps rank `me` from ever finishing `wait`.
    pub fn blocking(
        &self,
        me: Rank,
        size: usize,
        wait: &Aged,
        now: Duration,
    ) -> Option<&Departure> {
        let Aged { call, age, .. } = *wait;
        let device = call.device as usize;
        if age < WITHOUT_PEER {
            return None;
        }
        let involved = |departure: &Departure| match call.signature.peer() {
            _ if call.is_collective() => true,
            peer => peer == Some(departure.rank),
        };
        if call.signature.kind == Kind::Recv && call.signature.peer.is_none() {
            let sends: u64 = self.all().map(|it| it.transfers_with(Some(me)).sends[device]).sum();
            return self
                .all()
                .last()
                .filter(|_| self.known.len() + 1 == size && sends < call.number);
        }
        let blockers = self.known.values().filter(|(departure, heard)| {
            let is_overdue = age.min(now - *heard) >= PEER_UNFINISHED;
            involved(departure)
                && (departure.never_made(me, &call) || is_overdue && departure.left_open(me, &call))
        });
        // The first to go may be why the others went.
        blockers.min_by_key(|(_, heard)| *heard).map(|(departure, _)| departure)
    }

    /// A rank, heard of by `time`, that made as many GPU collectives as `mine` but not the same
    /// ones.
    pub fn disagreeing(&self, mine: Summary, time: Duration) -> Option<&Departure> {
        let heard = self.known.values().filter(|(_, heard)| *heard <= time);
        heard.map(|(it, _)| it).find(|it| it.summary.count == mine.count && it.summary != mine)
    }
}

impl Departure {
    /// What follows the rank's name in a sentence.
    pub(super) fn describe(&self, naming: &Naming) -> String {
        let mut text = String::from("left (it exited, or destroyed the group) ");
        text += &match (self.activity.waiting.first(), self.activity.last) {
            (Some(open), _) => format!("in the middle of {}", naming.translate(open.call)),
            (None, Some(last)) => format!("after {}", naming.translate(last.call)),
            (None, None) => "before its first operation".into(),
        };
        if let Some(reason) = &self.reason {
            text += &format!("; it had just failed in {reason}");
        }
        text
    }

    /// Whether the rank left without making its side of rank `other`'s `call`.
    pub(super) fn never_made(&self, other: Rank, call: &NumberedCall) -> bool {
        let (device, counts) = (call.device as usize, self.transfers_with(Some(other)));
        let made = match call.signature.kind {
            Kind::Recv => counts.sends[device],
            Kind::Send => counts.receives[device] + self.transfers_with(None).receives[device],
            _ => self.activity.collectives[device],
        };
        made < call.number
    }

    pub(super) fn left_open(&self, other: Rank, call: &NumberedCall) -> bool {
        self.activity.waiting.iter().any(|Aged { call: open, .. }| {
            let pairs = match (open.signature.kind, call.signature.kind) {
                (Kind::Send, Kind::Recv) | (Kind::Recv, Kind::Send) => {
                    open.signature.peer() == Some(other)
                }
                _ => open.is_collective() && call.is_collective(),
            };
            pairs && open.device == call.device && open.number <= call.number
        })
    }

    fn transfers_with(&self, peer: Option<Rank>) -> Transfers {
        let found = self.transfers.iter().find(|(other, _)| *other == peer);
        found.map(|(_, counts)| *counts).unwrap_or_default()
    }
}
