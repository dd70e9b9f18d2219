//! Who waits for whom, across all the groups that the ranks have reported.

use super::report::{Placed, Report};
use crate::Rank;
use std::collections::{BTreeMap, BTreeSet};

/// The ranks that a call waits for. They are global.
#[derive(Default)]
pub(super) struct Awaited {
    pub ranks: BTreeSet<Rank>,
    /// It also waits for some rank that gave no report, and which one is not known.
    pub and_unknown: bool,
}

impl Awaited {
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty() && !self.and_unknown
    }
}

/// Equal for the ranks that wait for the same others: group, device, number and peer.
pub(super) type WaitKey = (u64, u8, u64, Option<Rank>);

pub(super) fn key(Placed { group, call, peer, .. }: &Placed) -> WaitKey {
    // Sends and receives are numbered apart from collectives, which count from one.
    (group.id, call.device as u8, if call.is_collective() { call.number } else { 0 }, *peer)
}

/// Works out each distinct wait once. `absent` are the ranks without a report.
pub(super) fn awaited(reports: &[(Rank, &Report)], absent: &[Rank]) -> BTreeMap<WaitKey, Awaited> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(rank, report) in reports {
        for &(id, begun) in &report.collectives {
            groups.entry(id).or_default().push((rank, begun));
        }
    }
    let find = |Placed { group, call, peer, .. }: &Placed| {
        if !call.is_collective() {
            return Awaited { ranks: peer.iter().copied().collect(), and_unknown: false };
        }
        let members = groups.get(&group.id).map_or(&[][..], Vec::as_slice);
        let behind = members.iter().filter(|(_, begun)| begun[call.device as usize] < call.number);
        let mut ranks: BTreeSet<_> = behind.map(|(rank, _)| *rank).collect();
        let unreported = group.size.saturating_sub(members.len());
        if unreported == absent.len() {
            ranks.extend(absent);
        }
        Awaited { ranks, and_unknown: unreported != 0 && unreported != absent.len() }
    };
    let mut found = BTreeMap::new();
    for wait in reports.iter().flat_map(|(_, report)| &report.waits) {
        found.entry(key(wait)).or_insert_with(|| find(wait));
    }
    found
}
