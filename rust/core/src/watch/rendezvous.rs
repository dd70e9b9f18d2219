//! How ranks that know only their parent's address come to hold everybody's peer info.
//!
//! It goes up a binomial tree and comes down all together. The store is believed in nothing: a
//! parent counts as found only once it answers, so keys left by earlier runs merely go unanswered.

use super::{Action, GroupInfo, Loss, Message, Naming};
use crate::{Error, ErrorKind, Rank};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub fn parent(rank: Rank) -> Option<Rank> {
    rank.checked_sub(1).map(|before| rank & before)
}

pub struct Rendezvous {
    naming: Arc<Naming>,
    /// What rank 0 hands out, less the peer info.
    seed: GroupInfo,
    children: BTreeMap<Rank, u64>,
    /// Of this rank and all that have come below it.
    peers: BTreeMap<Rank, Vec<u8>>,
    accepted: bool,
    reported: bool,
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
        Self {
            peers: BTreeMap::from([(naming.rank, peer_info)]),
            naming,
            seed: GroupInfo { id, secret, peers: Vec::new() },
            children: BTreeMap::new(),
            accepted: false,
            reported: false,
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

    pub fn request_join(&mut self, parent: Rank) {
        self.ask(
            parent,
            Message::JoinRequest { size: self.naming.size(), nonce: self.seed.id as u64 },
        );
    }

    /// Lets the peer info go up. Rank 0 may host the store and exit as soon as it has it all, so
    /// the caller must be done with the store.
    pub fn report(&mut self) {
        if let Some(parent) = self.attached_to().filter(|_| !self.reported) {
            self.reported = true;
            self.send(parent, Message::PeerInfo(self.peers.clone().into_iter().collect()));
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
        self.ask(rank, Message::RollCall);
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
            Message::JoinRequest { size, nonce } => self.admit(from, size, nonce),
            Message::JoinAccepted => {
                self.unanswered.remove(&from);
                self.accepted = true;
                if let Some(waited) = self.time_up {
                    self.send(from, Message::TimeUp(waited));
                }
            }
            Message::PeerInfo(peers) => self.collect(peers),
            Message::Formed(info) => self.finish(info),
            Message::TimeUp(waited) => self.time_up(waited),
            Message::RollCall => {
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
            // A parent that has been asked may count this rank in already.
            self.contacts.extend(self.sought().filter(|&parent| self.awaits(parent)));
            for peer in std::mem::take(&mut self.contacts) {
                self.send(peer, Message::Failed(error.clone()));
            }
            self.outcome = Some(Err(error));
        }
    }

    fn admit(&mut self, child: Rank, size: usize, nonce: u64) {
        let (me, them) = (self.naming.one(self.naming.rank), self.naming.one(child));
        let refusal = if *self.children.entry(child).or_insert(nonce) != nonce {
            format!("two processes joined as {them}")
        } else if size != self.naming.size() {
            format!("{me} expects {} ranks, but {them} expects {size}", self.naming.size())
        } else {
            return self.send(child, Message::JoinAccepted);
        };
        self.fail(self.naming.error(ErrorKind::Mismatch, refusal));
    }

    fn collect(&mut self, peers: Vec<(Rank, Vec<u8>)>) {
        if let Some(parent) = self.attached_to().filter(|_| self.reported) {
            self.send(parent, Message::PeerInfo(peers.clone()));
        }
        self.peers.extend(peers);
        if self.peers.len() == self.naming.size() {
            let peers = self.peers.values().cloned().collect();
            self.finish(GroupInfo { peers, ..self.seed });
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
