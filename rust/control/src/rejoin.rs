//! The joining thread's side of forming a group from its ranks' handles, with no store.
//!
//! Each attempt gives every rank a new member id, which all can work out. So a message of an earlier
//! epoch finds nobody, though it comes over the same connection.

use crate::attempt::{Attempt, alone, out_of_descriptors};
use crate::control_thread::State;
use crate::handle::{Handle, Presence, digest};
use crate::joiner::{Joiner, Probes};
use crate::member::Member;
use crate::peer_info::Contact;
use crate::settings::Settings;
use rsccl_core::watch::{AttemptId, Attendance, GroupInfo, Loss, Naming};
use rsccl_core::{Error, Rank, Result, Roster};
use rsccl_net::{clock, random};
use std::sync::Arc;
use std::time::Duration;

/// How often the caller is asked whether to go on, and more ranks are probed.
const POLL: Duration = Duration::from_millis(20);
/// How long processes get to answer before the error is made without them.
const ANSWER_TIME: Duration = Duration::from_millis(100);
/// The same after a timeout, when silence is blamed. It leaves time for a loaded rank.
const LAST_ANSWER_TIME: Duration = Duration::from_secs(1);

pub struct Rejoining<'a> {
    pub presence: &'a Presence,
    pub attempt: AttemptId,
    /// In the order of their ranks.
    pub members: &'a [Handle],
    pub name: &'a str,
    pub rank: Rank,
    pub global_ranks: &'a [Rank],
    /// Becomes this rank's entry in [`Roster::peer_info`].
    pub peer_info: Vec<u8>,
    pub timeout: Duration,
    /// Asked now and then during a wait. An error ends the attempt on all ranks.
    pub keep_waiting: &'a dyn Fn() -> Result<()>,
}

/// Returns once every member has called it, or one is known to be dead.
pub fn rejoin(mut rejoining: Rejoining, settings: Settings) -> Result<(Member, Roster)> {
    let Rejoining { presence, attempt: id, members, name, rank, global_ranks, .. } = rejoining;
    let naming = Arc::new(Naming::new(name, rank, global_ranks.into()));
    let transport = std::mem::take(&mut rejoining.peer_info);
    if members.len() == 1 {
        return Ok(alone(naming, transport));
    }
    let contact = |rank: Rank| Contact {
        member: digest((id, rank), &[]) as u64,
        ..members[rank].peer.contact
    };
    let prepare = |joiner: &mut Joiner, state: &mut State| {
        let (member, mut attendance) =
            (u64::from_le_bytes(random()), Attendance::new(naming.clone(), id));
        attendance.verdict = state.failed_attempts.get(id).cloned();
        state.manager.add_member(member, rank);
        joiner.contacts = (0..members.len()).map(|rank| (rank, contact(rank))).collect();
        joiner.probes = Some(Probes { attempt: id, member, attendance, has_found_parent: false });
    };
    let (control, own) = (presence.control.clone(), contact(rank).member);
    let attempt = Attempt::begin(control, naming.clone(), own, (transport, settings), prepare);
    let meeting = Meeting { rejoining, attempt };
    match meeting.run() {
        Ok(Some(info)) => meeting.attempt.start_running(info),
        Ok(None) => Err(meeting.abandon(None)),
        Err(own) => {
            let lost = meeting.abandon(Some(naming.for_peers(&own))).lost_ranks();
            Err(naming.own(&own).with_lost_ranks(lost))
        }
    }
}

struct Meeting<'a> {
    rejoining: Rejoining<'a>,
    attempt: Attempt,
}

fn attendance(joiner: &Joiner) -> &Attendance {
    &joiner.probes.as_ref().expect("it has no store").attendance
}

fn attendance_mut(joiner: &mut Joiner) -> &mut Attendance {
    &mut joiner.probes.as_mut().expect("it has no store").attendance
}

fn formed(joiner: &Joiner) -> Option<GroupInfo> {
    joiner.rendezvous.outcome.clone()?.ok()
}

impl Meeting<'_> {
    /// `None` if the group cannot form. An error is this rank's own.
    fn run(&self) -> Result<Option<GroupInfo>> {
        let Self { attempt, rejoining: Rejoining { timeout, keep_waiting, .. } } = self;
        let is_over = |it: &Joiner| it.rendezvous.outcome.is_some() || attendance(it).is_hopeless();
        let mut is_late = false;
        while !is_late && !self.wait(POLL, is_over) {
            keep_waiting()?;
            self.note_kills();
            *attempt.set_up.missing.lock() = attempt.with(|it| {
                match it.rendezvous.first_missing() {
                    Some(_) => attendance_mut(it).slide(),
                    None => attendance_mut(it).widen(),
                }
                attendance(it).missing().first().copied()
            });
            is_late = clock::since(attempt.set_up.began) >= *timeout;
        }
        if let Some(info) = attempt.with(|it| formed(it)) {
            return Ok(Some(info));
        }

        attempt.with(|it| attendance_mut(it).probe_again());
        // Others may be dying too. Or the one that is gone saw the group form, and then exited.
        self.wait(POLL, |it| formed(it).is_some());
        let limit = if is_late { LAST_ANSWER_TIME } else { ANSWER_TIME };
        self.note_kills();
        self.wait(limit, |it| formed(it).is_some() || attendance(it).unanswered().is_empty());
        if attempt.control.with(|state| state.manager.reserve.is_short()) {
            attempt.with(|it| attendance_mut(it).excuse_unreachable());
            return Err(out_of_descriptors());
        }
        if is_late {
            self.note_silent_hosts();
        }
        Ok(attempt.with(|it| formed(it)))
    }

    /// A process that was killed keeps its sockets until it has freed its memory and its GPU.
    fn note_kills(&self) {
        let process = |rank: Rank| self.rejoining.members[rank].peer.process;
        let own = self.rejoining.presence.handle().peer.process;
        for rank in self.attempt.with(|it| attendance(it).watched()) {
            if own.shares_view(&process(rank)) && process(rank).was_killed() {
                self.attempt.with(|it| attendance_mut(it).lost(rank, Loss::Closed));
            }
        }
    }

    /// The host of a process that is only stopped still acknowledges what is sent.
    fn note_silent_hosts(&self) {
        self.attempt.control.with(|State { joiners, manager, .. }| {
            let probes = joiners.get_mut(&self.attempt.member).and_then(|it| it.probes.as_mut());
            let Probes { member, attendance, .. } = probes.expect("it is still joining");
            for rank in attendance.unanswered() {
                if manager.connection((*member, rank)).is_some_and(|it| !it.is_acknowledged()) {
                    attendance.lost(rank, Loss::Broken("its host is down or cut off".into()));
                }
            }
        });
    }

    fn abandon(&self, own: Option<Error>) -> Error {
        let Rejoining { attempt: id, members, timeout, .. } = self.rejoining;
        self.attempt.control.with(|State { joiners, failed_attempts, .. }| {
            let joiner = joiners.get_mut(&self.attempt.member).expect("it is still joining");
            let known = own.or_else(|| joiner.rendezvous.outcome.clone()?.err());
            let location = |rank: Rank| members[rank].peer.location();
            let error = attendance_mut(joiner).abandon(known, timeout, location);
            // If the group has just formed after all, its other ranks must still hear of this.
            joiner.rendezvous.outcome.take_if(|outcome| outcome.is_ok());
            joiner.rendezvous.fail(error.clone());
            failed_attempts.insert(id, &error);
            error
        })
    }

    fn wait(&self, limit: Duration, is_ready: impl Fn(&Joiner) -> bool) -> bool {
        self.attempt.control.wait(self.attempt.member, limit, is_ready)
    }
}
