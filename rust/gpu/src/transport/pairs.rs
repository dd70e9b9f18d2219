//! Agrees with each peer on the channel for their sends and receives.
//!
//! A batch is one group call on the group's communicator. NCCL runs a communicator's calls one after
//! another, so single calls need one for each pair, or a silent peer would hold up the rest.
//!
//! A call returns only once it is on its stream, so it waits for its link. The peer's side of that is
//! made in the background, whatever the peer's program is doing.

use super::channels::Channels;
use super::notices::Protocol;
use super::pair_state::{Counts, PairState, Proposal, Route};
use super::roll_call::RollCall;
use super::submission::Submission;
use crate::channel::{GroupContext, Origin};
use parking_lot::Mutex;
use rsccl_core::{Kind, Op, Rank, Result};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// How long a pair's first batch waits for the peer's, which may be waiting for this rank in turn.
/// It is long because a peer that is only late would cost the pair a communicator for good.
const GRACE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 60 });

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notice {
    /// Let us share the group's communicator.
    Propose(Proposal),
    /// Let us have our own.
    Move(Counts),
    /// The same from a rank that is leaving, and needs no answer.
    Leave(Counts),
    /// A call of mine is waiting for it.
    Connect,
}

pub struct Pairs {
    channels: Arc<Channels>,
    roll_call: Arc<RollCall>,
    pairs: Mutex<BTreeMap<Rank, PairState>>,
    /// With `NCCL_LAUNCH_ORDER_IMPLICIT`, all ranks must launch in one order across communicators, so
    /// a pair's first launch cannot come at some moment of the peer's choosing.
    pub connects_in_turn: bool,
}

impl Pairs {
    pub fn new(channels: Arc<Channels>) -> Arc<Self> {
        let connects_in_turn =
            std::env::var("NCCL_LAUNCH_ORDER_IMPLICIT").is_ok_and(|it| it != "0");
        let (roll_call, pairs) = (RollCall::new(channels.clone()), Mutex::default());
        Self { channels, roll_call, pairs, connects_in_turn }.start()
    }

    /// The route of each of `transfers`, which are all of one call's sends and receives.
    pub fn route(
        &self,
        transfers: &[&Op],
        call: &Submission,
        is_captured: bool,
    ) -> Result<Vec<Route>> {
        let rank = self.channels.group.rank;
        let others = || transfers.iter().filter_map(|op| op.peer).filter(|peer| *peer != rank);
        let all = |test: fn(&PairState) -> bool| {
            let pairs = self.pairs.lock();
            others().all(|peer| pairs.get(&peer).is_some_and(test))
        };
        let shares = transfers.len() > 1
            && !all(PairState::is_moving)
            && self.roll_call.has_communicator(transfers[0], call)?;
        if shares && !all(PairState::is_settled) {
            for peer in others() {
                self.tell(peer, |pair| {
                    let is_new = !pair.is_moving() && pair.proposal.is_none();
                    is_new
                        .then(|| Notice::Propose(*pair.proposal.insert(proposal(transfers, peer))))
                })?;
            }
            if !self.channels.wait_a_while(GRACE, call, || all(PairState::is_settled))? {
                let is_late = |peer: &Rank| !self.pairs.lock()[peer].is_settled();
                let late: BTreeSet<_> = others().filter(is_late).collect();
                tracing::warn!(
                    "a first batch of sends and receives has waited long for the group's ranks \
                     {late:?}, so each of them gets a communicator of its own with rank {rank}"
                );
            }
        }
        for peer in others() {
            self.tell(peer, |pair| match shares && pair.is_settled() {
                true => None,
                false => pair.start_move().map(Notice::Move),
            })?;
        }
        let mut routes = Vec::new();
        self.channels.wait_until(transfers[0], call.timeout, call.interrupt, || {
            let pairs = &mut *self.pairs.lock();
            let is_settled = others().all(|peer| pairs[&peer].is_settled());
            let to_itself = if shares { Route::Shared } else { Route::Own };
            let route = |op: &&Op| {
                let pair = op.peer.and_then(|peer| pairs.get_mut(&peer));
                pair.map_or(to_itself, |pair| pair.next(op.kind, is_captured))
            };
            routes.extend(transfers.iter().filter(|_| is_settled).map(route));
            is_settled
        })?;
        for (op, _) in transfers.iter().zip(&routes).filter(|(_, route)| **route == Route::Own) {
            if let Some(peer) = op.peer.filter(|peer| *peer != rank) {
                self.tell(peer, |pair| {
                    (!std::mem::replace(&mut pair.has_asked_to_connect, true))
                        .then_some(Notice::Connect)
                })?;
            }
        }
        Ok(routes)
    }

    /// Tells the peers now what they could ask later, when this rank is gone.
    pub fn leave(&self) {
        self.channels.refuse_requests();
        let peers: Vec<_> = self.pairs.lock().keys().copied().collect();
        for peer in peers {
            // A peer that has left needs no word.
            let _ = self.tell(peer, |pair| pair.start_move().map(Notice::Leave));
        }
        self.roll_call.leave();
    }

    /// Sends what `update` has to say, once the state is unlocked.
    fn tell(
        &self,
        peer: Rank,
        update: impl FnOnce(&mut PairState) -> Option<Notice>,
    ) -> Result<()> {
        let notice = update(self.pairs.lock().entry(peer).or_default());
        notice.map_or(Ok(()), |notice| self.send(Some(peer), notice))
    }
}

impl Protocol for Pairs {
    type Notice = Notice;
    const KEY: &str = "gpu/pairs";

    fn group(&self) -> &Arc<GroupContext> {
        &self.channels.group
    }

    fn hear(&self, from: Rank, notice: &Notice) -> bool {
        let pairs = &mut *self.pairs.lock();
        let pair = pairs.entry(from).or_default();
        match *notice {
            Notice::Propose(proposal) => pair.peer_proposal = Some(proposal),
            // Once this end has reported, there is nothing left to answer.
            Notice::Move(counts) if pair.is_moving() => pair.peer_reported = Some(counts),
            Notice::Move(_) => return true,
            Notice::Leave(counts) => {
                pair.peer_reported = Some(counts);
                pair.start_move();
            }
            Notice::Connect => return !self.connects_in_turn,
        }
        false
    }

    fn serve(&self, from: Rank, notice: Notice) -> Result<()> {
        if let Notice::Move(counts) = notice {
            return self.tell(from, |pair| {
                pair.peer_reported = Some(counts);
                pair.start_move().map(Notice::Move)
            });
        }
        let Some(device) = self.channels.await_own_device() else { return Ok(()) };
        self.channels.add(device.ordinal, Some(from), Origin::Request).map(drop)
    }
}

fn proposal(transfers: &[&Op], peer: Rank) -> Proposal {
    // An empty transfer connects nothing.
    let first = |kind| transfers.iter().find(|op| op.kind == kind && op.peer == Some(peer));
    let sends = first(Kind::Send).is_some_and(|op| op.input.count() > 0);
    let receives = first(Kind::Recv).is_some_and(|op| op.output.count() > 0);
    if sends && receives { Proposal::BothWays } else { Proposal::OneWay }
}
