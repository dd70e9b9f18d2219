//! Who is usually last.
//!
//! A collective that needs every rank ends at about the same time on all. So the rank that spent
//! the least time in it came last, and no two clocks need to agree.

use super::report::{Report, Timings};
use crate::{DeviceKind, Rank};
use serde::Serialize;
use std::collections::BTreeMap;

/// Fewer late arrivals are no habit.
const FEWEST_CALLS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Straggler {
    pub rank: Rank,
    pub group: String,
    pub device: &'static str,
    /// It was last in `calls` of the `late_calls` recent collectives in which anybody was late.
    pub calls: usize,
    pub late_calls: usize,
    /// The median of how long the typical other rank then waited.
    pub seconds: f64,
}

/// At most one for each group and device, those who cost the most first. The ranks are global.
pub(super) fn stragglers(reports: &[(Rank, &Report)]) -> Vec<Straggler> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &(rank, report) in reports {
        for timings in &report.timings {
            groups
                .entry((timings.group.id, timings.device as u8))
                .or_default()
                .push((rank, timings));
        }
    }
    let mut found: Vec<_> = groups.values().filter_map(|members| straggler(members)).collect();
    let cost = |it: &Straggler| it.seconds * it.calls as f64;
    found.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
    found
}

fn straggler(members: &[(Rank, &Timings)]) -> Option<Straggler> {
    let Timings { group, device, .. } = members[0].1;
    // Microseconds. The end of a call on the GPU is noticed up to 10 ms late.
    let noise = if *device == DeviceKind::Gpu { 20_000 } else { 2_000 };
    let first = members.iter().map(|(_, it)| *it.numbers.start()).max()?;
    let last = members.iter().map(|(_, it)| *it.numbers.end()).min()?;
    if members.len() != group.size {
        return None;
    }
    let mut calls = BTreeMap::new();
    for (member, (_, timings)) in members.iter().enumerate() {
        for &(number, took) in timings.slow.iter().filter(|it| (first..=last).contains(&it.0)) {
            calls.entry(number).or_insert_with(Vec::new).push((took, member));
        }
    }
    let (mut delays, mut late_calls) = (BTreeMap::<Rank, Vec<u64>>::new(), 0);
    // Unless half of the ranks waited, the typical one did not.
    for slow in calls.into_values().filter(|slow| 2 * slow.len() >= members.len()) {
        let mut took = vec![0; members.len()];
        slow.into_iter().for_each(|(time, member)| took[member] = time);
        let least = *took.iter().min()?;
        let delay = median(took.clone()) - least;
        if delay >= noise {
            late_calls += 1;
            for (&(rank, _), _) in members.iter().zip(took).filter(|(_, time)| *time == least) {
                delays.entry(rank).or_default().push(delay);
            }
        }
    }
    let (rank, delays) = delays.into_iter().rev().max_by_key(|(_, delays)| delays.len())?;
    (delays.len() >= FEWEST_CALLS && 2 * delays.len() > late_calls).then(|| Straggler {
        rank,
        group: group.label.clone(),
        device: device.into(),
        calls: delays.len(),
        late_calls,
        seconds: median(delays) as f64 / 1e6,
    })
}

/// The upper one, of an even number.
fn median(mut values: Vec<u64>) -> u64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable(middle).1
}
