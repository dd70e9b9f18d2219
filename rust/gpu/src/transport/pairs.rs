//! Agrees with each peer on the channel for their sends and receives.
//!
//! A batch is one group call on the group's communicator. NCCL runs a communicator's calls one after
//! another, so single calls need one for each pair, or a silent peer would hold up the rest.
//!
//! A call returns only once it is on its stream, so it waits for its link. The peer's side of that is
//! made in the background, whatever the peer's program is doing.

use super::channels::Channels;
use super::pair_state::{Counts, PairState, Proposal, Route};
use super::submission::Submission;
use crate::channel::Origin;
use crate::device::poll_until;
use parking_lot::Mutex;
use rsccl_core::{Error, Kind, Op, Rank, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const KEY: &str = "gpu/notice";

/// How long a batch waits for ranks that may never come, before it does without them and uses its
/// pairs' own communicators. The stand-in's ranks come at once or never.
const GRACE: Duration = Duration::from_millis(if cfg!(test) { 1000 } else { 5000 });

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Notice {
    /// To a peer: let us share the group's communicator.
    Propose(Proposal),
    /// To a peer: let us have our own.
    Move(Counts),
    /// To a peer: a call of mine is waiting for it.
    Connect,
    /// To rank 0: a batch needs the group's communicator, and there is none.
    Wanted,
    /// From rank 0: answer once you know your GPU.
    RollCall,
    Present,
    /// From rank 0: all have answered, so connect.
    AllPresent,
}

#[derive(Default)]
struct State {
    pairs: BTreeMap<Rank, PairState>,
    has_asked_for_roll_call: bool,
    all_are_present: bool,
    /// On rank 0, once the roll call is out, how many have answered.
    present: Option<usize>,
}

pub struct Pairs {
    channels: Arc<Channels>,
    state: Mutex<State>,
    /// With `NCCL_LAUNCH_ORDER_IMPLICIT`, all ranks must launch in one order across communicators, so
    /// a pair's first launch cannot come at some moment of the peer's choosing.
    serves_in_background: bool,
}

impl Pairs {
    pub fn new(channels: Arc<Channels>) -> Arc<Self> {
        let is_ordered = std::env::var("NCCL_LAUNCH_ORDER_IMPLICIT").is_ok_and(|it| it != "0");
        let state = Mutex::default();
        let pairs = Arc::new(Self { channels, state, serves_in_background: !is_ordered });
        let weak = Arc::downgrade(&pairs);
        let hear = move |from, bytes: &[u8]| {
            if let (Some(pairs), Ok(notice)) = (weak.upgrade(), postcard::from_bytes(bytes)) {
                pairs.hear(from, notice);
            }
        };
        pairs.channels.group.side_channel.listen(KEY, Box::new(hear));
        pairs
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
            let pairs = &self.state.lock().pairs;
            others().all(|peer| pairs.get(&peer).is_some_and(test))
        };
        let shares = transfers.len() > 1
            && !all(PairState::is_moving)
            && self.can_share(transfers[0], call)?;
        if shares && !all(PairState::is_settled) {
            for peer in others() {
                self.tell(peer, |pair| {
                    let is_new = !pair.is_moving() && pair.proposal.is_none();
                    is_new
                        .then(|| Notice::Propose(*pair.proposal.insert(proposal(transfers, peer))))
                })?;
            }
            self.wait_a_while(call, || all(PairState::is_settled))?;
        }
        for peer in others() {
            self.tell(peer, |pair| match shares && pair.is_settled() {
                true => None,
                false => pair.start_move().map(Notice::Move),
            })?;
        }
        let mut routes = Vec::new();
        self.channels.wait_until(transfers[0], call.timeout, call.interrupt, || {
            let pairs = &mut self.state.lock().pairs;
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

    /// Whether the group has a communicator on the call's device. It makes one if all ranks can.
    fn can_share(&self, op: &Op, call: &Submission) -> Result<bool> {
        let open = || self.channels.find(call.device, None).filter(|it| !it.is_connecting());
        if open().is_none() {
            let all_are_present = || self.state.lock().all_are_present;
            if !std::mem::replace(&mut self.state.lock().has_asked_for_roll_call, true) {
                self.send(Some(0), Notice::Wanted)?;
                self.wait_a_while(call, || all_are_present() || open().is_some())?;
            }
            if all_are_present() && self.channels.group.devices.opened().len() == 1 {
                let channel = self.channels.get(call.device, None)?;
                let is_open = || !channel.is_connecting();
                self.channels.wait_until(op, call.timeout, call.interrupt, is_open)?;
            }
        }
        Ok(open().is_some_and(|channel| channel.has_nccl()))
    }

    fn wait_a_while(&self, call: &Submission, is_done: impl Fn() -> bool) -> Result<()> {
        let group = &self.channels.group;
        let is_over = || is_done() || group.failure.get().is_some();
        let waited = poll_until(GRACE.min(call.timeout / 2), call.interrupt, is_over);
        waited.map(drop).map_err(|error| group.report(error))
    }

    /// Sends what `update` has to say, once the state is unlocked.
    fn tell(
        &self,
        peer: Rank,
        update: impl FnOnce(&mut PairState) -> Option<Notice>,
    ) -> Result<()> {
        let notice = update(self.state.lock().pairs.entry(peer).or_default());
        notice.map_or(Ok(()), |notice| self.send(Some(peer), notice))
    }

    /// To one rank, or else to all, this one too.
    fn send(&self, to: Option<Rank>, notice: Notice) -> Result<()> {
        let group = &self.channels.group;
        let bytes =
            postcard::to_stdvec(&notice).map_err(|error| Error::system("encoding", error))?;
        if to.is_none() {
            group.side_channel.broadcast(KEY, &bytes)?;
        }
        group.side_channel.send(to.unwrap_or(group.rank), KEY, &bytes)
    }

    /// It runs on the control thread, so all that takes time or sends goes to another.
    fn hear(self: Arc<Self>, from: Rank, notice: Notice) {
        let mut state = self.state.lock();
        let has_work = match notice {
            Notice::Propose(proposal) => {
                state.pairs.entry(from).or_default().peer_proposal = Some(proposal);
                false
            }
            Notice::Move(_) | Notice::RollCall => true,
            Notice::Connect => self.serves_in_background,
            Notice::Wanted => state.present.is_none() && state.present.replace(0).is_none(),
            Notice::Present => {
                let present = state.present.get_or_insert(0);
                *present += 1;
                *present == self.channels.group.hosts.len()
            }
            Notice::AllPresent => !std::mem::replace(&mut state.all_are_present, true),
        };
        drop(state);
        if has_work {
            let group = self.channels.group.clone();
            let serve = move || {
                if let Err(error) = self.serve(from, notice) {
                    self.channels.group.report(error);
                }
            };
            let fail = move |error| drop(group.report(error));
            // Whoever asked will time out, and name this rank.
            if let Err(error) = rsccl_os::thread::spawn("pairs", serve, fail) {
                tracing::error!("{error}");
            }
        }
    }

    fn serve(&self, from: Rank, notice: Notice) -> Result<()> {
        let connect = |peer| match self.channels.await_own_device() {
            Some(device) => self.channels.add(device.ordinal, peer, Origin::Request).map(drop),
            None => Ok(()),
        };
        match notice {
            Notice::Propose(_) => Ok(()),
            Notice::Move(counts) => self.tell(from, |pair| {
                pair.peer_reported = Some(counts);
                pair.start_move().map(Notice::Move)
            }),
            Notice::Connect => connect(Some(from)),
            Notice::Wanted => self.send(None, Notice::RollCall),
            Notice::RollCall => match self.channels.await_own_device() {
                Some(_) => self.send(Some(0), Notice::Present),
                None => Ok(()),
            },
            Notice::Present => self.send(None, Notice::AllPresent),
            Notice::AllPresent => connect(None),
        }
    }
}

fn proposal(transfers: &[&Op], peer: Rank) -> Proposal {
    // An empty transfer connects nothing.
    let first = |kind| transfers.iter().find(|op| op.kind == kind && op.peer == Some(peer));
    let sends = first(Kind::Send).is_some_and(|op| op.input.count() > 0);
    let receives = first(Kind::Recv).is_some_and(|op| op.output.count() > 0);
    if sends && receives { Proposal::BothWays } else { Proposal::OneWay }
}
