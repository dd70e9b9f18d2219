//! All ranks' reports, folded so that ranks in the same state appear once. What is serialized here
//! is the output of `rsccl status --json`, and its ranks are global.

use super::lateness::{Straggler, stragglers};
use super::report::{Placed, Report};
use super::waits::{self, Awaited, WaitKey};
use crate::Rank;
use crate::watch::{Naming, NumberedCall, STUCK_AFTER, Silence, Stack};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

const FORMAT_VERSION: u32 = 1;

/// What a survey has brought in, by rank within its group.
#[derive(Default)]
pub struct Answers {
    pub reports: BTreeMap<Rank, Report>,
    pub silences: BTreeMap<Rank, (Silence, Option<NumberedCall>)>,
    /// What follows the rank's name in a sentence.
    pub departures: BTreeMap<Rank, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct JobStatus {
    pub format: &'static str,
    pub version: u32,
    /// The group whose ranks were asked.
    pub group: String,
    pub size: usize,
    pub asked_through: Rank,
    pub failure: Option<String>,
    /// The likeliest causes of a stall first.
    pub states: Vec<State>,
    pub usually_last: Vec<Straggler>,
}

/// Ranks that are doing the same. The details are those of the first.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct State {
    pub ranks: Vec<Rank>,
    pub state: Kind,
    pub process: String,
    /// Whether others wait for any of them.
    pub awaited: bool,
    /// What the state alone does not say.
    pub detail: Option<String>,
    pub last_call: Option<CallStatus>,
    pub waiting_in: Option<CallStatus>,
    pub waiting_for: Vec<Rank>,
    pub waiting_for_unknown: bool,
    pub threads: Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dead,
    Stopped,
    Unreachable,
    Unresponsive,
    Left,
    /// It is not stuck in any call of rsccl's.
    Running,
    SettingUp,
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CallStatus {
    pub group: String,
    pub call: String,
    /// Since it began, or for a wait since its turn came. It is not known for a silent rank.
    pub seconds: Option<f64>,
}

type Locate<'a> = &'a dyn Fn(Rank) -> String;

impl JobStatus {
    pub(in crate::watch) fn of_group(naming: &Naming, answers: &Answers, locate: Locate) -> Self {
        let absent = (0..naming.size()).filter(|rank| !answers.reports.contains_key(rank));
        Self::new(naming, answers, &Vec::from_iter(absent), locate)
    }

    /// For a rank that is setting up its first group, and so can ask nobody.
    pub fn of_one(naming: &Naming, report: Report, process: &str) -> Self {
        let answers = Answers { reports: [(naming.rank, report)].into(), ..Answers::default() };
        Self::new(naming, &answers, &[], &|_| process.into())
    }

    fn new(naming: &Naming, answers: &Answers, absent: &[Rank], locate: Locate) -> Self {
        let reports = answers.reports.iter().map(|(&rank, it)| (naming.global(rank), it));
        let reports: Vec<_> = reports.collect();
        let global_absent: Vec<_> = absent.iter().map(|&rank| naming.global(rank)).collect();
        let waits = waits::awaited(&reports, &global_absent);
        let awaited = waits.values().flat_map(|it| &it.ranks).copied().collect();
        let folding = Folding { naming, answers, locate, waits: &waits, awaited };
        let mut states = [folding.absent(absent), folding.present()].concat();
        states.sort_by_key(|it| {
            let is_cause = it.awaited && it.state != Kind::Waiting;
            (!is_cause, it.state.min(Kind::Running), !it.awaited, it.ranks.len(), it.ranks[0])
        });
        Self {
            format: "rsccl-status",
            version: FORMAT_VERSION,
            group: naming.label(),
            size: naming.size(),
            asked_through: naming.global(naming.rank),
            failure: reports.iter().find_map(|(_, report)| report.failure.clone()),
            states,
            usually_last: stragglers(&reports),
        }
    }
}

struct Folding<'a> {
    naming: &'a Naming,
    answers: &'a Answers,
    locate: Locate<'a>,
    waits: &'a BTreeMap<WaitKey, Awaited>,
    awaited: BTreeSet<Rank>,
}

impl Folding<'_> {
    fn absent(&self, ranks: &[Rank]) -> Vec<State> {
        let mut states = BTreeMap::new();
        for rank in self.in_global_order(ranks.iter().copied()) {
            let known = self.answers.silences.get(&rank).copied();
            let (silence, last) = known.unwrap_or((Silence::Unknown, None));
            let departure = self.answers.departures.get(&rank);
            let detail = departure.map_or(silence.describe(), String::as_str);
            let kind = match silence {
                _ if departure.is_some() => Kind::Left,
                Silence::Dead => Kind::Dead,
                Silence::Stopped | Silence::Frozen => Kind::Stopped,
                Silence::Unknown | Silence::Unreachable => Kind::Unreachable,
                Silence::Busy => Kind::Unresponsive,
            };
            let last_call = last.filter(|_| departure.is_none()).map(|call| CallStatus {
                group: self.naming.label(),
                call: self.naming.translate(call),
                seconds: None,
            });
            let first =
                || State { detail: Some(detail.into()), last_call, ..self.state(rank, kind) };
            self.add(states.entry(detail).or_insert_with(first), rank);
        }
        states.into_values().collect()
    }

    fn present(&self) -> Vec<State> {
        let mut states = BTreeMap::new();
        for rank in self.in_global_order(self.answers.reports.keys().copied()) {
            let report = &self.answers.reports[&rank];
            // Calls that all ranks have made may only be queued behind the one that is stuck.
            let is_held = |wait: &&Placed| !self.waits[&waits::key(wait)].is_empty();
            let wait = report.waits.iter().find(is_held).or(report.waits.last());
            let kind = match wait {
                _ if report.setting_up.is_some() => Kind::SettingUp,
                Some(_) => Kind::Waiting,
                None => Kind::Running,
            };
            let call = wait.or(report.last.as_ref()).filter(|it| it.age >= STUCK_AFTER);
            let is_cause = wait.is_none() && self.awaited.contains(&self.naming.global(rank));
            let likeness = (kind, is_cause, call.map(|it| self.likeness(it)), report.stack.place());
            let first = || State {
                detail: report.setting_up.clone(),
                last_call: report.last.as_ref().map(CallStatus::of),
                waiting_in: wait.map(CallStatus::of),
                threads: report.stack.clone(),
                ..self.state(rank, kind)
            };
            let (state, keys) =
                states.entry(likeness).or_insert_with(|| (first(), BTreeSet::new()));
            self.add(state, rank);
            keys.extend(wait.map(waits::key));
        }
        let finish = |(state, keys): (State, BTreeSet<WaitKey>)| {
            let awaited = keys.iter().map(|key| &self.waits[key]);
            let ranks: BTreeSet<_> = awaited.clone().flat_map(|it| &it.ranks).copied().collect();
            let waiting_for_unknown = awaited.clone().any(|it| it.and_unknown);
            State { waiting_for: ranks.into_iter().collect(), waiting_for_unknown, ..state }
        };
        states.into_values().map(finish).collect()
    }

    fn in_global_order(&self, ranks: impl Iterator<Item = Rank>) -> Vec<Rank> {
        let mut ranks: Vec<_> = ranks.collect();
        ranks.sort_by_key(|&rank| self.naming.global(rank));
        ranks
    }

    /// Calls in sibling groups are alike, whatever their numbers and peers.
    fn likeness<'a>(&self, Placed { group, call, .. }: &'a Placed) -> impl Ord + use<'a> {
        let in_all = group.size >= self.naming.size() && call.is_collective();
        let exactly = in_all.then_some((group.id, call.number));
        (
            group.description.as_deref(),
            group.size,
            call.device as u8,
            call.signature.kind as u8,
            exactly,
        )
    }

    fn state(&self, rank: Rank, state: Kind) -> State {
        State {
            ranks: Vec::new(),
            state,
            process: (self.locate)(rank),
            awaited: false,
            detail: None,
            last_call: None,
            waiting_in: None,
            waiting_for: Vec::new(),
            waiting_for_unknown: false,
            threads: Stack::default(),
        }
    }

    fn add(&self, state: &mut State, rank: Rank) {
        let global = self.naming.global(rank);
        state.ranks.push(global);
        state.awaited |= self.awaited.contains(&global);
    }
}

impl CallStatus {
    fn of(Placed { group, text, age, .. }: &Placed) -> Self {
        Self { group: group.label.clone(), call: text.clone(), seconds: Some(age.as_secs_f64()) }
    }
}
