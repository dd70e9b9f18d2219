//! One round of asking every rank where it stands.
//!
//! The question floods the overlay, and answers return along the path by which it first came. A
//! rank that does not pass the question on is reported by its neighbours. When many ranks ask at
//! once, all rounds but one die out, so the cost is that of one.

use super::blame::{Evidence, Question};
use super::overlay::Overlay;
use super::{Elsewhere, Message, NumberedCall, Round, Silence, Stack, Status};
use crate::Rank;
use std::collections::BTreeSet;
use std::time::Duration;

/// When neighbours are reported as silent. It leaves time for a delayed TCP acknowledgement.
pub(super) const REPORT_SILENCE: Duration = Duration::from_millis(300);
/// When the origin stops waiting for ranks whose silence has been explained.
pub(super) const USUAL: Duration = Duration::from_millis(450);
/// When it stops waiting at all.
pub(super) const LONGEST: Duration = Duration::from_millis(1000);
/// When the others stop waiting for the origin.
const ABANDONED: Duration = Duration::from_millis(1400);

pub(super) struct Inquiry {
    pub round: Round,
    pub began: Duration,
    pub role: Role,
    pub subject: Option<NumberedCall>,
    silent: BTreeSet<Rank>,
    /// The parts of the last answer that are worth a new one when they change.
    answered: Option<(bool, Option<String>)>,
}

pub(super) enum Role {
    Origin(Question, Evidence),
    Relay { toward_origin: Rank },
}

impl Inquiry {
    pub fn join(
        round: Round,
        subject: Option<NumberedCall>,
        role: Role,
        overlay: &mut Overlay,
        now: Duration,
    ) -> Self {
        overlay.flood(&Message::Inquire(round, subject));
        Self { round, began: now, role, subject, silent: overlay.links().collect(), answered: None }
    }

    pub fn is_abandoned(&self, now: Duration) -> bool {
        matches!(self.role, Role::Relay { .. }) && now >= self.began + ABANDONED
    }

    pub fn heard(&mut self, peer: Rank) {
        self.silent.remove(&peer);
    }

    /// `stack` is read only for an answer that is sent.
    pub fn answer(
        &mut self,
        rank: Rank,
        mut status: Status,
        stack: impl FnOnce() -> Stack,
        overlay: &mut Overlay,
    ) {
        let cause = match &status.elsewhere {
            Some(Elsewhere::Waiting { cause, .. }) => Some(cause.clone().unwrap_or_default()),
            Some(Elsewhere::Failed(error)) => Some(error.clone()),
            _ => None,
        };
        let gist = Some((status.stalled, cause));
        if self.answered != gist {
            self.answered = gist;
            status.stack = stack();
            self.pass_on(Message::Answer(self.round, rank, Box::new(status)), overlay);
        }
    }

    pub fn report_silence(
        &mut self,
        now: Duration,
        overlay: &mut Overlay,
        observe: impl Fn(Rank) -> (Silence, Option<NumberedCall>),
    ) {
        if now >= self.began + REPORT_SILENCE && !self.silent.is_empty() {
            let report = |rank| (rank, observe(rank));
            let reports = std::mem::take(&mut self.silent).into_iter().map(report);
            let reports = reports.map(|(rank, (silence, last))| (rank, silence, last)).collect();
            self.pass_on(Message::Silent(self.round, reports), overlay);
        }
    }

    /// Takes an answer or a report of silence one step toward the origin.
    pub fn pass_on(&mut self, message: Message, overlay: &mut Overlay) {
        match (&mut self.role, message) {
            (Role::Relay { toward_origin }, message) => overlay.send(*toward_origin, message),
            (Role::Origin(_, evidence), Message::Answer(_, rank, status)) => {
                evidence.answers.insert(rank, *status);
            }
            (Role::Origin(_, evidence), Message::Silent(_, reports)) => {
                for (rank, silence, last) in reports {
                    let known = evidence.silences.entry(rank).or_insert((silence, last));
                    *known = (known.0.max(silence), known.1.or(last));
                }
            }
            _ => {}
        }
    }
}
