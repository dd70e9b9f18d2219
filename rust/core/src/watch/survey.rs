//! One round of asking every rank what it is doing, for `rsccl status`.
//!
//! As in an inquiry, the question floods the overlay and each answer returns along the path by
//! which the question first came, so `n` ranks send some `n log n` messages. Unlike an inquiry, a
//! survey changes nothing and never gives way to another, and it works in a group that has failed.

use super::message::SurveyId;
use super::overlay::Overlay;
use super::status::Answers;
use super::{Message, NumberedCall, Silence};
use crate::Rank;
use std::collections::BTreeSet;
use std::time::Duration;

/// One rank's part in the latest survey of one origin.
pub(super) struct Survey {
    pub id: SurveyId,
    pub began: Duration,
    pub role: Role,
    /// The neighbours that have not passed the question on.
    pub silent: BTreeSet<Rank>,
}

pub(super) enum Role {
    /// The answers are taken when it is over.
    Origin(Option<Answers>),
    Relay {
        toward_origin: Rank,
    },
}

impl Survey {
    pub fn join(id: SurveyId, role: Role, overlay: &mut Overlay, now: Duration) -> Self {
        overlay.flood(&Message::Survey(id));
        Self { id, began: now, role, silent: overlay.links().collect() }
    }

    pub fn report_silence(
        &mut self,
        ranks: Vec<(Rank, Silence, Option<NumberedCall>)>,
        overlay: &mut Overlay,
    ) {
        if !ranks.is_empty() {
            self.pass_on(Message::NoReport(self.id, ranks), overlay);
        }
    }

    /// Takes a report, or word that none will come, one step toward the origin.
    pub fn pass_on(&mut self, message: Message, overlay: &mut Overlay) {
        match (&mut self.role, message) {
            (Role::Relay { toward_origin }, message) => overlay.send(*toward_origin, message),
            (Role::Origin(Some(answers)), Message::Report(_, rank, report)) => {
                answers.reports.insert(rank, *report);
            }
            (Role::Origin(Some(answers)), Message::NoReport(_, ranks)) => {
                for (rank, silence, last) in ranks {
                    let known = answers.silences.entry(rank).or_insert((silence, last));
                    *known = (known.0.max(silence), known.1.or(last));
                }
            }
            _ => {}
        }
    }
}
