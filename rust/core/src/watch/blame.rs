//! From what the ranks said of themselves and of each other, to who is at fault.

use super::audit::{self, Channel};
use super::departures::Departures;
use super::journal::STUCK_AFTER;
use super::stack;
use super::{Aged, Elsewhere, Environment, Naming, NumberedCall, Silence, Status};
use crate::{DeviceKind, Error, ErrorKind, Rank, Signature};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// What an inquiry wants explained.
#[derive(Clone, Debug)]
pub(super) enum Question {
    Slow(Aged),
    /// `call` is absent if the journal has none pending, as when a CUDA graph replays it.
    TimedOut {
        device: DeviceKind,
        signature: Signature,
        call: Option<NumberedCall>,
        after: Duration,
        waiting_for: Vec<Rank>,
    },
    LinkLost {
        peer: Option<Rank>,
        detail: String,
    },
}

impl Question {
    pub fn call(&self) -> Option<NumberedCall> {
        match self {
            Self::Slow(wait) => Some(wait.call),
            Self::TimedOut { call, .. } => *call,
            Self::LinkLost { .. } => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Evidence {
    pub answers: BTreeMap<Rank, Status>,
    pub silences: BTreeMap<Rank, (Silence, Option<NumberedCall>)>,
}

impl Evidence {
    /// The ranks whose hosts are down or cut off, as far as any neighbour can tell.
    pub fn unreachable(&self) -> Vec<Rank> {
        let silent = self.silences.iter().filter(|(rank, _)| !self.answers.contains_key(rank));
        silent.filter(|(_, it)| it.0 == Silence::Unreachable).map(|(rank, _)| *rank).collect()
    }
}

pub(super) struct Diagnosis<'a> {
    pub naming: &'a Naming,
    pub question: &'a Question,
    pub evidence: &'a Evidence,
    pub departures: &'a Departures,
    pub local: &'a dyn Environment,
}

/// Everyone that the asking rank waits for, directly or through others.
#[derive(Default)]
struct Chain {
    direct: Vec<Rank>,
    /// Those that wait for nobody else in this group.
    causes: Vec<Rank>,
    between: Vec<Rank>,
}

/// The ranks that a timeout's verdict says were awaited. Only its text travels between ranks.
pub fn late_ranks(verdict: &Error) -> Vec<Rank> {
    let first_line = verdict.message.lines().next().filter(|_| verdict.kind == ErrorKind::Timeout);
    let list = first_line.and_then(|line| line.split_once(", waiting for rank"));
    let list = list.map_or("", |(_, list)| list.trim_start_matches('s'));
    let list = list.split(|c: char| !c.is_ascii_digit() && !" ,-".contains(c)).next();
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
    };
    list.unwrap_or("").split(',').filter_map(run).flatten().collect()
}

impl Diagnosis<'_> {
    /// Whether waiting a little longer could still change or deepen the verdict.
    pub fn is_open(&self) -> bool {
        self.chain().causes.iter().any(|rank| match self.evidence.answers.get(rank) {
            Some(status) => {
                matches!(status.elsewhere, Some(Elsewhere::Waiting { cause: None, .. }))
            }
            None if self.departures.get(*rank).is_some() => false,
            None => self.silence(*rank).may_end(),
        })
    }

    pub fn verdict(&self) -> (ErrorKind, String) {
        if let Some(message) = self.mismatch() {
            return (ErrorKind::Mismatch, message);
        }
        let naming = self.naming;
        let (me, chain) = (naming.one(naming.rank), self.chain());
        let (kind, mut text) = match self.question {
            Question::Slow(Aged { call, age, timeout, .. }) => {
                let call = naming.translate(self.call().unwrap_or(*call));
                let text = format!("{call} has taken {age:.1?} of its {timeout:.1?} on {me}");
                (ErrorKind::Timeout, text)
            }
            Question::TimedOut { device, signature, after, .. } => {
                let device = if *device == DeviceKind::Gpu { "GPU " } else { "" };
                let call =
                    self.call().map_or_else(|| format!("{device}{signature}"), |it| it.to_string());
                let call = naming.translate(call);
                (ErrorKind::Timeout, format!("{call} timed out on {me} after {after:.1?}"))
            }
            Question::LinkLost { peer, detail } => {
                let peer = peer.map_or_else(|| "a peer".into(), |peer| naming.one(peer));
                let detail = naming.translate(detail);
                (ErrorKind::PeerLost, format!("{me} lost its link to {peer}: {detail}"))
            }
        };
        if kind == ErrorKind::Timeout {
            text += &self.whom(&chain);
        }
        text += ".";
        for line in self.lines(&chain.causes, 6).into_iter().chain(self.lines(&chain.between, 3)) {
            text += &format!("\n  {}", line.replace('\n', "\n  "));
        }
        if kind == ErrorKind::Timeout {
            self.stacks(&chain).iter().for_each(|row| text += &format!("\n  {row}"));
        }
        (kind, text)
    }

    /// Where the ranks at fault stand, and in brief where this one does. If none is at fault, the
    /// cause may show on any.
    fn stacks(&self, chain: &Chain) -> Vec<String> {
        let (me, answers) = (self.naming.rank, &self.evidence.answers);
        let show = |ranks: &[Rank], most_rows| {
            let stacks = ranks.iter().filter_map(|rank| Some((*rank, &answers.get(rank)?.stack)));
            stack::describe_all(self.naming, stacks, most_rows)
        };
        match &chain.causes[..] {
            [] => show(&Vec::from_iter(answers.keys().copied()), 8),
            causes if causes.contains(&me) => show(causes, 16),
            causes => [show(causes, 16), show(&[me], 2)].concat(),
        }
    }

    fn whom(&self, chain: &Chain) -> String {
        let (direct, causes) = (self.naming.all(&chain.direct), self.naming.all(&chain.causes));
        match self.question {
            _ if chain.causes == chain.direct && !chain.direct.is_empty() => {
                format!(", waiting for {direct}")
            }
            _ if !chain.causes.is_empty() && !chain.direct.is_empty() => {
                format!(", waiting for {direct}; the hold-up starts at {causes}")
            }
            _ if !chain.direct.is_empty() => {
                format!(", waiting for {direct}; the ranks are waiting for each other")
            }
            Question::TimedOut { waiting_for, .. } if !waiting_for.is_empty() => format!(
                ", though every rank is alive and has called it: data from {} is stuck or too slow",
                self.naming.all(waiting_for)
            ),
            _ => ", though every rank is alive and has called it: the device or the network is \
                  stuck or too slow"
                .into(),
        }
    }

    fn call(&self) -> Option<NumberedCall> {
        self.question.call().map(|oldest| self.first_skipped(oldest).unwrap_or(oldest))
    }

    /// GPU collectives may be seen to end only together with later ones. So if a rank has finished
    /// `oldest` and has nothing pending, the stuck call is the first that it never made.
    fn first_skipped(&self, oldest: NumberedCall) -> Option<NumberedCall> {
        let is_gpu_collective =
            |call: &NumberedCall| call.device == DeviceKind::Gpu && call.is_collective();
        let activities = self.evidence.answers.values().map(|status| &status.activity);
        let idle = activities.filter(|it| !it.waiting.iter().any(|it| is_gpu_collective(&it.call)));
        let skipped = 1 + idle.map(|it| it.collectives[DeviceKind::Gpu as usize]).min()?;
        let journal = self.local.journal().lock();
        let mut calls = journal.entries().map(|(entry, _)| entry.call).filter(is_gpu_collective);
        calls.find(|call| is_gpu_collective(&oldest) && call.number == skipped.max(oldest.number))
    }

    fn mismatch(&self) -> Option<String> {
        let mine = self.call().filter(NumberedCall::is_collective)?;
        self.evidence.answers.iter().find_map(|(&rank, status)| {
            let calls = status.activity.waiting.iter().chain(&status.activity.last);
            let theirs = calls.map(|it| it.call).find(|it| {
                it.is_collective()
                    && (it.device, it.number) == (mine.device, mine.number)
                    && *it != mine
            })?;
            let me = self.naming.rank;
            Some(audit::describe(self.naming, Channel::Collectives, (me, mine), (rank, theirs)))
        })
    }

    fn chain(&self) -> Chain {
        let me = self.naming.rank;
        let direct = match (self.call(), self.question) {
            (Some(call), _) => self.blockers(me, &call),
            (_, Question::LinkLost { peer: Some(peer), .. }) => vec![*peer],
            (_, Question::LinkLost { .. }) => self.others(me, |_| false),
            (_, Question::TimedOut { signature, .. }) if signature.kind.is_point_to_point() => {
                signature.peer().into_iter().collect()
            }
            _ => self.others(me, |status| !status.stalled),
        };
        let mut chain = Chain { direct: direct.clone(), ..Chain::default() };
        let (mut unvisited, mut seen) = (direct, BTreeSet::from([me]));
        // Thousands of ranks may wait in one collective, and all for the same few.
        let mut followed = BTreeSet::new();
        while let Some(rank) = unvisited.pop() {
            if !seen.insert(rank) {
                continue;
            }
            let waits =
                self.evidence.answers.get(&rank).into_iter().flat_map(|it| it.activity.awaited());
            let stuck: Vec<_> = waits.filter(|wait| wait.age >= STUCK_AFTER).collect();
            if stuck.is_empty() { &mut chain.causes } else { &mut chain.between }.push(rank);
            for Aged { call, .. } in stuck {
                if !call.is_collective() || followed.insert((call.device as u8, call.number)) {
                    unvisited.extend(self.blockers(rank, call));
                }
            }
        }
        if chain.direct.is_empty() {
            // On a GPU, a rank may have queued the call behind one that is stuck in another group.
            let held =
                |status: &Status| matches!(status.elsewhere, Some(Elsewhere::Waiting { .. }));
            let answers = self.evidence.answers.iter();
            chain.causes.extend(answers.filter(|(_, it)| held(it)).map(|(rank, _)| rank));
        }
        chain.causes.sort_unstable();
        chain.between.sort_unstable();
        chain
    }

    /// Whom `rank` waits for in `call`.
    fn blockers(&self, rank: Rank, call: &NumberedCall) -> Vec<Rank> {
        if !call.is_collective() {
            return call
                .signature
                .peer()
                .map_or_else(|| self.others(rank, |_| true), |it| vec![it]);
        }
        let mut ranks =
            self.others(rank, |it| it.activity.collectives[call.device as usize] < call.number);
        ranks.retain(|&other| {
            let departure = self.departures.get(other);
            departure.is_none_or(|it| it.never_made(rank, call) || it.left_open(rank, call))
        });
        ranks
    }

    /// The ranks other than `rank` that gave no answer or a `suspect` one.
    fn others(&self, rank: Rank, suspect: impl Fn(&Status) -> bool) -> Vec<Rank> {
        let others = (0..self.naming.size()).filter(|&other| other != rank);
        others.filter(|other| self.evidence.answers.get(other).is_none_or(&suspect)).collect()
    }

    fn silence(&self, rank: Rank) -> Silence {
        self.evidence.silences.get(&rank).map_or(Silence::Unknown, |(silence, _)| *silence)
    }

    /// A line for each set of ranks that are in the same state, the smallest sets first.
    fn lines(&self, ranks: &[Rank], most: usize) -> Vec<String> {
        let common = self.local.journal().lock().last_common();
        let mut alike = BTreeMap::<String, Vec<Rank>>::new();
        for &rank in ranks {
            alike.entry(self.state(rank, common, false)).or_default().push(rank);
        }
        let mut sets: Vec<_> = alike.into_values().collect();
        sets.sort_by_key(|ranks| (ranks.len(), ranks[0]));
        let line = |ranks: &Vec<Rank>| {
            let (name, place) = (self.naming.one(ranks[0]), self.local.location(ranks[0]));
            let line = format!("{name}, {place}, {}", self.state(ranks[0], common, true));
            let line = line.trim_end_matches('.');
            match &ranks[1..] {
                [] => format!("{line}."),
                rest => format!("{line}. Likewise {}.", self.naming.all(rest)),
            }
        };
        let mut lines: Vec<_> = sets.iter().take(most).map(line).collect();
        let rest: BTreeSet<_> = sets.iter().skip(most).flatten().copied().collect();
        if !rest.is_empty() {
            lines.push(format!("Not shown: {}.", self.naming.all(&Vec::from_iter(rest))));
        }
        lines
    }

    /// What follows the rank's name in a sentence. `common` is a call that every rank has made.
    fn state(&self, rank: Rank, common: Option<NumberedCall>, with_times: bool) -> String {
        let naming = self.naming;
        if let Some(departure) = self.departures.get(rank) {
            return departure.describe(naming);
        }
        let Some(Status { activity, elsewhere, .. }) = self.evidence.answers.get(&rank) else {
            let reported = self.evidence.silences.get(&rank).and_then(|(_, last)| *last);
            return silent_state(naming, self.silence(rank), later(reported, common));
        };
        let time = |age: &Duration| if with_times { format!("{age:.1?}") } else { String::new() };
        let mut text = match (activity.awaited().next(), activity.last) {
            (Some(Aged { call, age, .. }), _) => {
                format!("is alive, and has waited {} in {}", time(age), naming.translate(call))
            }
            (None, Some(Aged { call, age, .. })) => {
                let call = naming.translate(call);
                format!("is alive; its last operation here was {call}, {} ago", time(&age))
            }
            (None, None) => "is alive, and has called nothing in this group".into(),
        };
        match elsewhere {
            Some(Elsewhere::Waiting { group, call, age, cause }) => {
                text += &format!("; it has waited {} in group {group}, in {call}", time(age));
                if let Some(cause) = cause {
                    text += &format!(":\n  {}", cause.replace('\n', "\n  "));
                }
            }
            Some(Elsewhere::Active { group, call, age }) => {
                text += &format!("; it called {call} in group {group}, {} ago", time(age));
            }
            Some(Elsewhere::Failed(error)) => text += &format!("; it has failed in {error}"),
            None => {}
        }
        text
    }
}

fn later(reported: Option<NumberedCall>, common: Option<NumberedCall>) -> Option<NumberedCall> {
    match (reported, common) {
        (Some(a), Some(b)) if a.is_collective() && a.device == b.device && a.number < b.number => {
            common
        }
        _ => reported.or(common),
    }
}

fn silent_state(naming: &Naming, silence: Silence, last: Option<NumberedCall>) -> String {
    let state = silence.describe();
    match last {
        Some(call) => format!("{state}; its last known operation was {}", naming.translate(call)),
        None => format!("{state}; it is not known to have called anything"),
    }
}
