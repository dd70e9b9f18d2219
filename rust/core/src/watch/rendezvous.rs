//! How ranks that know only the store come to hold everybody's peer info.
//!
//! It goes up a binomial tree and comes down all together. Each rank publishes its address, then
//! looks once for its parent and its children. Of two neighbours the later one thus finds the
//! earlier, and nobody has to poll the store or wait in it.
//!
//! The store is believed in nothing: a rank counts as found only once it answers, so keys left by
//! earlier runs merely go unanswered.

use super::{Action, Candidate, GroupInfo, Loss, Message, Naming};
use crate::{Error, ErrorKind, Rank};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// When a rank looks for its parent a second time, and the longest pause as they double. That finds
/// a store that has died, and a parent of a release that invites nobody.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What the joining thread must do in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreRequest {
    /// Writes this rank's address.
    Publish,
    /// Calls [`Rendezvous::greet`] if that rank's address is there.
    LookUp(Rank),
    /// Removes this rank's address, then calls [`Rendezvous::withdrawn`].
    Withdraw,
}

/// Those with the most ranks below them come first.
pub fn children(rank: Rank, size: usize) -> impl Iterator<Item = Rank> {
    let bits = rank.trailing_zeros().min(size.next_power_of_two().ilog2());
    (0..bits).rev().map(move |bit| rank + (1 << bit)).filter(move |&child| child < size)
}

pub fn parent(rank: Rank) -> Option<Rank> {
    rank.checked_sub(1).map(|before| rank & before)
}

pub struct Rendezvous {
    naming: Arc<Naming>,
    /// What rank 0 hands out, less the peer info.
    seed: GroupInfo,
    agenda: VecDeque<StoreRequest>,
    look_again_at: Duration,
    /// Those that have come, with whether they and all below them are done with the store.
    children: BTreeMap<Rank, bool>,
    /// Of this rank and all that have come below it.
    peers: BTreeMap<Rank, Vec<u8>>,
    accepted: bool,
    withdrawn: bool,
    time_up: Option<Duration>,
    /// Ranks outside this part of the tree that a roll call has shown to be there.
    present: BTreeSet<Rank>,
    /// Those among them that can pass on a failure.
    contacts: BTreeSet<Rank>,
    /// Ranks that were sent something and have not answered, with the reason once there is one.
    unanswered: BTreeMap<Rank, Option<Loss>>,
    pub outcome: Option<Result<GroupInfo, Error>>,
    pub actions: Vec<Action>,
}

impl Rendezvous {
    /// `id` and `secret` are fresh random values.
    pub fn new(naming: Arc<Naming>, peer_info: Vec<u8>, id: u128, secret: [u8; 32]) -> Self {
        let neighbours =
            parent(naming.rank).into_iter().chain(children(naming.rank, naming.size()));
        Self {
            agenda: [StoreRequest::Publish]
                .into_iter()
                .chain(neighbours.map(StoreRequest::LookUp))
                .collect(),
            look_again_at: SECOND_LOOK,
            peers: BTreeMap::from([(naming.rank, peer_info)]),
            naming,
            seed: GroupInfo { id, secret, peers: Arc::default() },
            children: BTreeMap::new(),
            accepted: false,
            withdrawn: false,
            time_up: None,
            present: BTreeSet::new(),
            contacts: BTreeSet::new(),
            unanswered: BTreeMap::new(),
            outcome: None,
            actions: Vec::new(),
        }
    }

    /// The parent, until it has answered.
    pub fn sought(&self) -> Option<Rank> {
        parent(self.naming.rank).filter(|_| !self.accepted)
    }

    /// The links that the group starts with.
    pub fn neighbours(&self) -> Vec<Rank> {
        self.children.keys().copied().chain(self.attached_to()).collect()
    }

    /// The next thing to do in the store, after waiting that long.
    pub fn store_request(&mut self, waited: Duration) -> Option<StoreRequest> {
        if self.outcome.is_some() {
            return None;
        }
        while let Some(request) = self.agenda.pop_front() {
            if !matches!(request, StoreRequest::LookUp(rank) if self.neighbours().contains(&rank)) {
                return Some(request);
            }
        }
        if let Some(parent) = self.sought().filter(|_| waited >= self.look_again_at) {
            self.look_again_at = waited + waited.min(LONGEST_PAUSE);
            return Some(StoreRequest::LookUp(parent));
        }
        self.may_withdraw().then_some(StoreRequest::Withdraw)
    }

    /// Whether nobody needs this rank's address any more. A roll call needs that of rank 0.
    pub fn may_withdraw(&self) -> bool {
        let is_root = self.naming.rank == 0;
        !self.withdrawn
            && self.sought().is_none()
            && self.has_children(|is_done| is_done || !is_root)
    }

    pub fn withdrawn(&mut self) {
        self.withdrawn = true;
        self.report_done();
    }

    /// Approaches the parent or a child.
    pub fn greet(&mut self, rank: Rank) {
        if self.sought() == Some(rank) {
            self.ask(rank, Message::JoinRequest(self.candidate()));
        } else if !self.neighbours().contains(&rank) {
            self.ask(rank, Message::Invite(self.candidate()));
        }
    }

    pub fn time_up(&mut self, waited: Duration) {
        if self.time_up.replace(waited).is_none()
            && let Some(parent) = self.attached_to()
        {
            self.send(parent, Message::TimeUp(waited));
        }
    }

    /// Whether this rank should find out who is missing. Only the top of each part of the tree
    /// does.
    pub fn must_call_roll(&self) -> bool {
        self.time_up.is_some() && !self.accepted
    }

    /// A rank that has not come, if this one is placed to know: the top of a part of the tree lacks
    /// its parent, and rank 0 lacks the lowest rank that it has not heard of.
    pub fn first_missing(&self) -> Option<Rank> {
        match self.naming.rank {
            0 => (0..self.naming.size()).find(|rank| !self.peers.contains_key(rank)),
            _ => self.sought(),
        }
    }

    /// Ends a roll call that got as far as rank `called`, and gives those who did not answer.
    pub fn take_missing(&mut self, called: usize) -> Vec<Rank> {
        let missing = (0..called).filter(|&rank| !self.is_present(rank)).collect();
        self.present.clear();
        missing
    }

    pub fn is_present(&self, rank: Rank) -> bool {
        self.peers.contains_key(&rank) || self.present.contains(&rank)
    }

    pub fn call(&mut self, rank: Rank) {
        self.ask(rank, Message::RollCall(self.candidate()));
    }

    /// Whether an answer from `rank` may still come.
    pub fn awaits(&self, rank: Rank) -> bool {
        matches!(self.unanswered.get(&rank), Some(None))
    }

    /// Ends a roll call that got as far as rank `called`. `address` is what a rank published.
    pub fn give_up(&mut self, called: usize, address: impl Fn(Rank) -> Option<String>) {
        let missing = self.take_missing(called);
        let waited = self.time_up.unwrap_or_default();
        let mut message = format!("set-up timed out after {waited:.1?}: ");
        message += &match missing.is_empty() {
            true => "no rank was found missing, but not all could connect in time".into(),
            false => format!("{} did not join", self.naming.all(&missing)),
        };
        if called < self.naming.size() {
            message += &format!(" (ranks from {called} on were not checked)");
        }
        let blocked = missing.iter().find_map(|&rank| match self.unanswered.get(&rank)? {
            None => Some((rank, address(rank)?, "no answer")),
            Some(Loss::Broken(why)) => Some((rank, address(rank)?, why.as_str())),
            Some(_) => None,
        });
        if let Some((rank, address, why)) = blocked {
            message += &format!(
                ". The store lists {} at {address}, which {} cannot reach ({why}); unless that is \
                 left from an earlier run, check the firewall and RSCCL_SOCKET_IFNAME",
                self.naming.one(rank),
                self.naming.one(self.naming.rank),
            );
        }
        self.fail(self.naming.error(ErrorKind::Timeout, message));
    }

    /// Gives back a message that is for the running group: its sender is a step ahead.
    pub fn receive(&mut self, from: Rank, message: Message) -> Option<Message> {
        match message {
            Message::JoinRequest(other) | Message::Invite(other) | Message::RollCall(other)
                if !other.lists(&self.naming.global_ranks) =>
            {
                self.refuse(from, self.candidate().disagreement(&other));
            }
            Message::JoinRequest(child) if child.rank != from => {
                self.refuse(
                    from,
                    format!("two processes joined as {}", self.naming.one(child.rank)),
                );
            }
            Message::JoinRequest(_) => {
                self.unanswered.remove(&from);
                self.children.entry(from).or_default();
                self.send(from, Message::JoinAccepted);
            }
            Message::Invite(_) if self.sought() == Some(from) => self.greet(from),
            Message::JoinAccepted if self.sought() == Some(from) => {
                self.unanswered.remove(&from);
                self.accepted = true;
                self.send(from, Message::PeerInfo(self.peers.clone().into_iter().collect()));
                if let Some(waited) = self.time_up {
                    self.send(from, Message::TimeUp(waited));
                }
            }
            // Both ends may find each other at once.
            Message::Invite(_) | Message::JoinAccepted => {}
            Message::DoneWithStore => {
                self.children.insert(from, true);
                self.report_done();
            }
            Message::PeerInfo(peers) => self.collect(peers),
            Message::Formed(info) => self.finish(info),
            Message::TimeUp(waited) => self.time_up(waited),
            Message::RollCall(_) => {
                self.contacts.insert(from);
                self.send(from, Message::Present(self.peers.keys().copied().collect()));
            }
            Message::Present(ranks) => {
                self.unanswered.remove(&from);
                self.contacts.insert(from);
                self.present.extend(ranks);
            }
            Message::Failed(error) => self.fail(error),
            early => return Some(early),
        }
        None
    }

    pub fn lost(&mut self, peer: Rank, loss: Loss) {
        if self.neighbours().contains(&peer) {
            let fate = match loss {
                Loss::Broken(why) => format!("became unreachable ({why})"),
                _ => "died".into(),
            };
            let message = format!("{} {fate} during set-up", self.naming.one(peer));
            self.fail(self.naming.error(ErrorKind::PeerLost, message));
        } else if let Some(reason) = self.unanswered.get_mut(&peer) {
            *reason = Some(loss);
        }
    }

    pub fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            self.contacts.extend(self.neighbours());
            // A rank that has been asked may count this one in already.
            let asked = self.unanswered.iter().filter(|(_, loss)| loss.is_none());
            self.contacts.extend(asked.map(|(rank, _)| *rank));
            for peer in std::mem::take(&mut self.contacts) {
                self.send(peer, Message::Failed(error.clone()));
            }
            self.outcome = Some(Err(error));
        }
    }

    fn candidate(&self) -> Candidate {
        Candidate { rank: self.naming.rank, members: self.naming.global_ranks.clone() }
    }

    fn refuse(&mut self, peer: Rank, reason: String) {
        self.contacts.insert(peer);
        self.fail(self.naming.error(ErrorKind::Mismatch, reason));
    }

    fn collect(&mut self, peers: Vec<(Rank, Vec<u8>)>) {
        if let Some(parent) = self.attached_to() {
            self.send(parent, Message::PeerInfo(peers.clone()));
        }
        self.peers.extend(peers);
    }

    /// Whether all have come, and `qualifies` holds for whether each is done with the store.
    fn has_children(&self, qualifies: impl Fn(bool) -> bool) -> bool {
        let mut all = children(self.naming.rank, self.naming.size());
        all.all(|child| self.children.get(&child).is_some_and(|&is_done| qualifies(is_done)))
    }

    /// Any rank may host the store and exit once the group has formed, so that waits until all are
    /// done with it.
    fn report_done(&mut self) {
        if !self.withdrawn || !self.has_children(|is_done| is_done) {
            return;
        }
        match self.attached_to() {
            Some(parent) => self.send(parent, Message::DoneWithStore),
            None => {
                let peers = self.peers.values().cloned().collect();
                self.finish(GroupInfo { peers, ..self.seed });
            }
        }
    }

    fn finish(&mut self, info: GroupInfo) {
        if self.outcome.is_none() {
            // The last child has the most ranks below it.
            let down = |&child| Action::Send(child, Message::Formed(info.clone()));
            self.actions.extend(self.children.keys().rev().map(down));
            self.outcome = Some(Ok(info));
        }
    }

    fn attached_to(&self) -> Option<Rank> {
        parent(self.naming.rank).filter(|_| self.accepted)
    }

    fn ask(&mut self, rank: Rank, question: Message) {
        self.unanswered.insert(rank, None);
        self.send(rank, question);
    }

    fn send(&mut self, to: Rank, message: Message) {
        self.actions.push(Action::Send(to, message));
    }
}
