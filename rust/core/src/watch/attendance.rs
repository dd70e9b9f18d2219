//! Who has come to a group that forms without a store, and who never will.
//!
//! Its ranks know each other's addresses already, so each probes the processes of its neighbours in
//! the tree. A process answers whether or not its rank has come, and the link stays open, so a death
//! shows at once. A rank that has to wait probes more. Whoever gives up tells all that it has probed,
//! and their processes keep that for a rank that comes late.

use super::rendezvous::{children, parent};
use super::{Action, AttemptId, Loss, Message, Naming};
use crate::{Error, ErrorKind, Rank};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// How many ranks one watches beside its neighbours.
const WINDOW: usize = 64;

#[derive(Clone, Debug, PartialEq)]
enum Standing {
    Asked,
    /// The process runs, but the rank has not come.
    Away,
    Here,
    Gone(Loss),
}

pub struct Attendance {
    naming: Arc<Naming>,
    attempt: AttemptId,
    standings: BTreeMap<Rank, Standing>,
    /// How far ahead of this rank the ones in the window are.
    window: std::ops::Range<usize>,
    /// Why another rank has given up.
    pub verdict: Option<Error>,
    /// For the links to the ranks' processes.
    pub actions: Vec<Action>,
}

impl Attendance {
    pub fn new(naming: Arc<Naming>, attempt: AttemptId) -> Self {
        let (standings, actions) = Default::default();
        let mut made = Self { naming, attempt, standings, window: 1..1, verdict: None, actions };
        made.neighbours().into_iter().for_each(|rank| made.probe(rank));
        made
    }

    /// Probes the ranks that follow this one.
    pub fn widen(&mut self) {
        if self.window.is_empty() {
            self.slide();
        }
    }

    /// Moves on to the next ranks, if there are more. Of each part of the tree only the top does.
    pub fn slide(&mut self) {
        let (neighbours, size) = (self.neighbours(), self.naming.size());
        let next = self.window.end..size.min(self.window.end + WINDOW);
        if next.is_empty() {
            return;
        }
        let (me, left) = (self.naming.rank, std::mem::replace(&mut self.window, next.clone()));
        let ranks = |distances: std::ops::Range<usize>| {
            distances.map(|distance| (me + distance) % size).filter(|it| !neighbours.contains(it))
        };
        for rank in ranks(left) {
            if matches!(self.standings[&rank], Standing::Away | Standing::Here) {
                self.standings.remove(&rank);
                self.actions.push(Action::Close(rank));
            }
        }
        ranks(next).for_each(|rank| self.probe(rank));
    }

    /// Asks all afresh, for the last word.
    pub fn probe_again(&mut self) {
        let answered = self.those(|it| matches!(it, Standing::Away | Standing::Here));
        answered.into_iter().for_each(|rank| self.probe(rank));
        self.widen();
    }

    /// Returns whether the message shows that `from` has come.
    pub fn receive(&mut self, from: Rank, message: Message) -> bool {
        let standing = match message {
            Message::Probe { .. } | Message::ProbeReply(true) => Standing::Here,
            Message::ProbeReply(false) => Standing::Away,
            Message::Abandoned(_, error) => {
                let earlier = self.verdict.take().unwrap_or_else(|| error.clone());
                let lost = [earlier.lost_ranks(), error.lost_ranks()].concat();
                self.verdict = Some(earlier.with_lost_ranks(lost));
                if let Some(asked @ Standing::Asked) = self.standings.get_mut(&from) {
                    *asked = Standing::Here;
                }
                return false;
            }
            _ => return false,
        };
        let has_come = standing == Standing::Here;
        // An answer may be older than the rank's own probe.
        if let Some(known @ (Standing::Asked | Standing::Away)) = self.standings.get_mut(&from) {
            *known = standing;
        }
        has_come
    }

    pub fn lost(&mut self, rank: Rank, loss: Loss) {
        self.standings.insert(rank, Standing::Gone(loss));
    }

    /// For when this rank could not connect through a fault of its own.
    pub fn excuse_unreachable(&mut self) {
        self.standings.retain(|_, it| !matches!(it, Standing::Gone(Loss::Broken(_))));
    }

    /// The ranks that are watched and not known to be gone.
    pub fn watched(&self) -> Vec<Rank> {
        self.those(|it| !matches!(it, Standing::Gone(_)))
    }

    pub fn unanswered(&self) -> Vec<Rank> {
        self.those(|it| *it == Standing::Asked)
    }

    pub fn missing(&self) -> Vec<Rank> {
        self.those(|it| *it != Standing::Here)
    }

    /// Whether the group cannot form.
    pub fn is_hopeless(&self) -> bool {
        self.verdict.is_some() || self.standings.values().any(|it| matches!(it, Standing::Gone(_)))
    }

    /// Ends the attempt, and gives its error. `known` is a cause that this rank has found or heard
    /// otherwise. Without any, it has run out of `timeout`.
    pub fn abandon(
        &mut self,
        known: Option<Error>,
        timeout: Duration,
        location: impl Fn(Rank) -> String,
    ) -> Error {
        let heard = known.iter().chain(&self.verdict).flat_map(Error::lost_ranks);
        let gone = self.those(|it| matches!(it, Standing::Gone(_)));
        let mut lost: BTreeSet<_> = heard.chain(gone.iter().copied()).collect();
        lost.remove(&self.naming.rank);
        let cause = self.death(&gone, location).or(known).or_else(|| self.verdict.clone());
        let error = cause.unwrap_or_else(|| self.lateness(timeout)).with_lost_ranks(lost);
        for rank in self.watched() {
            self.actions.push(Action::Send(rank, Message::Abandoned(self.attempt, error.clone())));
        }
        error
    }

    fn death(&self, gone: &[Rank], location: impl Fn(Rank) -> String) -> Option<Error> {
        let (&first, others) = gone.split_first()?;
        let fate = match &self.standings[&first] {
            Standing::Gone(Loss::Broken(why)) => format!("is unreachable ({why})"),
            _ => "died or left".into(),
        };
        let (name, place) = (self.naming.one(first), location(first));
        let mut message = format!("{name}, {place}, {fate} before the group could form");
        if !others.is_empty() {
            message += &format!(". Likewise {}", self.naming.all(others));
        }
        Some(self.naming.error(ErrorKind::PeerLost, message))
    }

    fn lateness(&self, timeout: Duration) -> Error {
        let (missing, silent) = (self.missing(), self.unanswered());
        let mut message = format!("set-up timed out after {timeout:.1?}: ");
        message += &match missing.is_empty() {
            true => "no rank was found missing, but not all could connect in time".into(),
            false => format!("{} did not join with the same members", self.naming.all(&missing)),
        };
        if !silent.is_empty() {
            message +=
                &format!(". No answer came from the process of {}", self.naming.all(&silent));
        }
        self.naming.error(ErrorKind::Timeout, message)
    }

    fn neighbours(&self) -> Vec<Rank> {
        let me = self.naming.rank;
        parent(me).into_iter().chain(children(me, self.naming.size())).collect()
    }

    fn those(&self, qualifies: impl Fn(&Standing) -> bool) -> Vec<Rank> {
        self.standings.iter().filter(|(_, it)| qualifies(it)).map(|(rank, _)| *rank).collect()
    }

    fn probe(&mut self, to: Rank) {
        self.standings.insert(to, Standing::Asked);
        self.actions.push(Action::Send(to, Message::Probe { attempt: self.attempt, to }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the answers of processes that are alive but for the `dead`. Returns how many were asked.
    fn answer(attendance: &mut Attendance, dead: &[Rank]) -> usize {
        let mut asked = 0;
        for action in std::mem::take(&mut attendance.actions) {
            let Action::Send(to, _) = action else { continue };
            match dead.contains(&to) {
                true => attendance.lost(to, Loss::Absent),
                false => _ = attendance.receive(to, Message::ProbeReply(false)),
            }
            asked += 1;
        }
        asked
    }

    #[test]
    fn the_top_of_a_part_finds_a_death_among_thousands_over_few_links() {
        let naming = Arc::new(Naming::new("g", 1024, (0..2048).collect()));
        let mut attendance = Attendance::new(naming, 1);
        let mut asked = answer(&mut attendance, &[]);
        assert_eq!(asked, 11);
        while !attendance.is_hopeless() {
            attendance.slide();
            asked += answer(&mut attendance, &[1000, 1001]);
            assert!(attendance.watched().len() <= WINDOW + 11);
        }
        assert!(asked < 2048);
        let error = attendance.abandon(None, Duration::ZERO, |rank| format!("pid {rank}"));
        assert!(error.message.starts_with("group g: rank 1000, pid 1000, died or left"), "{error}");
        assert_eq!(error.lost_ranks(), [1000, 1001]);
    }

    #[test]
    fn a_late_rank_adds_the_deaths_that_it_sees_to_those_it_is_told() {
        let mut attendance = Attendance::new(Arc::new(Naming::new("g", 1, (0..200).collect())), 1);
        attendance.receive(2, Message::Abandoned(1, Error::invalid("").with_lost_ranks([150])));
        attendance.probe_again();
        answer(&mut attendance, &[0]);
        assert_eq!(attendance.abandon(None, Duration::ZERO, |_| "".into()).lost_ranks(), [0, 150]);
    }
}
