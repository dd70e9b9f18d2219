//! What one process says of itself. Its size does not grow with the job's.

use crate::watch::{Aged, Journal, Naming, Now, NumberedCall, STUCK_AFTER, SharedJournal, Stack};
use crate::{DeviceKind, Error, Rank};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;
use std::time::Duration;

const MOST_WAITS: usize = 4;
/// Who comes last is judged in so many of the groups that were used last, by so many calls.
const MOST_TIMED_GROUPS: usize = 4;
const MOST_TIMED_CALLS: usize = 32;
/// A call that takes less than this has waited for nobody.
const PROMPT: Duration = Duration::from_millis(1);

/// One of the process's groups.
pub struct GroupView<'a> {
    pub id: u128,
    pub naming: &'a Naming,
    pub journal: &'a SharedJournal,
    pub failure: Option<&'a Error>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// For every group, by its id, how many collectives have begun on each device.
    pub(super) collectives: Vec<(u64, [u64; 2])>,
    /// The calls that are stuck, the youngest first.
    pub(super) waits: Vec<Placed>,
    pub(super) last: Option<Placed>,
    pub(super) timings: Vec<Timings>,
    /// The first line of the latest group's failure.
    pub(super) failure: Option<String>,
    /// What follows "is setting up" in a sentence.
    pub setting_up: Option<String>,
    pub stack: Stack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Group {
    pub id: u64,
    pub label: String,
    /// Groups with one description and size serve one purpose for different ranks.
    pub description: Option<String>,
    pub size: usize,
}

/// A call, as a rank outside its group can understand it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Placed {
    pub group: Group,
    pub call: NumberedCall,
    pub text: String,
    /// The global rank at the other end of a send or receive.
    pub peer: Option<Rank>,
    pub age: Duration,
}

/// How long the latest collectives of one device took, of those that wait for every rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Timings {
    pub group: Group,
    pub device: DeviceKind,
    pub numbers: RangeInclusive<u64>,
    /// Number and microseconds, for those in `numbers` that were not prompt.
    pub slow: Vec<(u64, u64)>,
}

impl Report {
    /// The caller adds what does not come from the groups.
    pub fn of(groups: &[GroupView], now: Now) -> Self {
        let mut report = Self::default();
        let (mut waits, mut lasts) = (Vec::new(), Vec::new());
        for view in groups {
            let activity = view.journal.lock().activity(now);
            report.collectives.push((view.id as u64, activity.collectives));
            lasts.extend(activity.last.map(|last| (view, last)));
            match view.failure {
                Some(error) => report.failure = error.message.lines().next().map(Into::into),
                None => waits.extend(activity.waiting.into_iter().map(|wait| (view, wait))),
            }
        }
        waits.retain(|(_, wait)| wait.is_awaited && wait.age >= STUCK_AFTER);
        waits.sort_by_key(|(_, wait)| wait.age);
        lasts.sort_by_key(|(_, last)| last.age);
        report.waits = waits.iter().take(MOST_WAITS).map(|(view, it)| view.place(it)).collect();
        report.last = lasts.first().map(|(view, last)| view.place(last));
        let shared = lasts.iter().filter(|(view, _)| view.naming.size() > 1);
        for (view, _) in shared.take(MOST_TIMED_GROUPS) {
            let devices = [DeviceKind::Cpu, DeviceKind::Gpu].into_iter();
            report.timings.extend(devices.filter_map(|device| view.timings(device, now)));
        }
        report
    }
}

impl GroupView<'_> {
    fn group(&self) -> Group {
        let (label, description) = (self.naming.label(), self.naming.description.get().cloned());
        Group { id: self.id as u64, label, description, size: self.naming.size() }
    }

    fn place(&self, &Aged { call, age, .. }: &Aged) -> Placed {
        let peer = call.signature.peer().filter(|_| !call.is_collective());
        let (text, peer) = (self.naming.translate(call), peer.map(|it| self.naming.global(it)));
        Placed { group: self.group(), call, text, peer, age }
    }

    fn timings(&self, device: DeviceKind, now: Now) -> Option<Timings> {
        let durations = |journal: &Journal| -> Vec<_> {
            let finished = journal.entries().filter_map(|(entry, ended)| Some((entry, ended?)));
            let common = finished.filter(|(it, _)| it.call.device == device && it.call.needs_all());
            common.map(|(it, ended)| (it.call.number, it.began, ended)).collect()
        };
        let mut calls = durations(&self.journal.lock());
        calls.sort_unstable();
        let (mut first, last) = (calls.first()?.0, calls.last()?.0);
        let took = calls.iter().rev().map(|&(number, began, ended)| {
            (number, now.since(began).saturating_sub(now.since(ended)))
        });
        let slow = took.filter(|(_, took)| *took >= PROMPT).take(MOST_TIMED_CALLS);
        let slow: Vec<_> = slow.map(|(number, took)| (number, took.as_micros() as u64)).collect();
        if let Some((oldest, _)) = slow.get(MOST_TIMED_CALLS - 1) {
            first = *oldest;
        }
        Some(Timings { group: self.group(), device, numbers: first..=last, slow })
    }
}
