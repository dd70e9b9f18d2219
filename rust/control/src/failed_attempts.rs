//! How a process answers for itself, about groups that form without a store.

use crate::joiner::Joiner;
use crate::manager::{ConnectionManager, Event, Request};
use crate::peer_info::MemberId;
use rsccl_core::Error;
use rsccl_core::watch::{AttemptId, Message};
use std::collections::{HashMap, VecDeque};

const KEPT_FAILURES: usize = 256;

/// The attempts that are known to have failed, the latest first.
#[derive(Default)]
pub struct FailedAttempts(VecDeque<(AttemptId, Error)>);

impl FailedAttempts {
    pub fn get(&self, attempt: AttemptId) -> Option<&Error> {
        self.0.iter().find(|(known, _)| *known == attempt).map(|(_, error)| error)
    }

    /// The first error stands, and gains the lost ranks of later ones.
    pub fn insert(&mut self, attempt: AttemptId, error: &Error) {
        let first = self.get(attempt).unwrap_or(error).clone();
        let lost = [first.lost_ranks(), error.lost_ranks()].concat();
        self.0.retain(|(known, _)| *known != attempt);
        self.0.push_front((attempt, first.with_lost_ranks(lost)));
        self.0.truncate(KEPT_FAILURES);
    }

    pub fn serve(
        &mut self,
        request: Request,
        joiners: &mut HashMap<MemberId, Joiner>,
        manager: &mut ConnectionManager,
    ) {
        let (Message::Probe { attempt, .. } | Message::Abandoned(attempt, _)) = request.message
        else {
            return;
        };
        // Several of a group's ranks may be threads of this process.
        let is_for = |it: &Joiner| {
            it.probes.as_ref().is_some_and(|it| it.attempt == attempt)
                && !matches!(request.message, Message::Probe { to, .. } if to != it.naming.rank)
        };
        match &request.message {
            Message::Probe { to, .. } => {
                let failure = self.get(attempt).map(|it| Message::Abandoned(attempt, it.clone()));
                let reply = failure.unwrap_or(Message::ProbeReply(joiners.values().any(is_for)));
                manager.reply(&request, *to, reply);
            }
            Message::Abandoned(_, error) => self.insert(attempt, error),
            _ => {}
        }
        for (&member, joiner) in joiners.iter_mut().filter(|(_, it)| is_for(it)) {
            joiner.handle_probe(request.rank, Event::Received(request.message.clone()));
            joiner.act(member, manager);
        }
    }
}
