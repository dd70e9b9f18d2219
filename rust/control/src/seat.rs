//! One rank of one group, as the control thread runs it.

use crate::card::{Contact, Peer, SeatId};
use crate::clock;
use crate::process::{Health, Process};
use crate::record::Record;
use crate::switchboard::{Event, Switchboard};
use rsccl_core::watch::{
    Action, Elsewhere, Loss, Naming, Now, Rendezvous, SharedJournal, Silence, Surroundings, Watch,
};
use rsccl_core::{Error, ErrorKind, Rank};
use rsccl_net::VERSION;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Beyond this backlog, what can wait does.
const CONGESTED: usize = 1 << 20;

/// What must reach code outside this crate, and so waits until no lock is held.
pub enum Notice {
    Failure(Arc<Record>, Error),
    Warning(String),
}

pub struct Joiner {
    pub naming: Arc<Naming>,
    pub rendezvous: Rendezvous,
    /// As read from the store.
    pub contacts: HashMap<Rank, Contact>,
    /// For the running group.
    pub early: Vec<(Rank, Event)>,
}

impl Joiner {
    pub fn handle(&mut self, peer: Rank, event: Event) {
        match event {
            // A peer that is a step ahead may also be gone already.
            event if self.rendezvous.outcome.is_some() => self.early.push((peer, event)),
            Event::Received(message) => {
                let early = self.rendezvous.receive(peer, message);
                self.early.extend(early.map(|message| (peer, Event::Received(message))));
            }
            Event::Lost(loss) => {
                if self.early.iter().any(|(from, _)| *from == peer) {
                    self.early.push((peer, Event::Lost(loss.clone())));
                }
                self.rendezvous.lost(peer, loss);
            }
            Event::Incompatible(theirs) => {
                let (me, them) = (self.naming.one(self.naming.rank), self.naming.one(peer));
                let message = format!(
                    "{me} runs rsccl {VERSION}, but {them} runs rsccl {theirs}; install the same \
                     version on every host"
                );
                self.rendezvous.fail(self.naming.error(ErrorKind::Mismatch, message));
            }
        }
    }

    pub fn act(&mut self, seat: SeatId, board: &mut Switchboard) {
        for action in self.rendezvous.actions.drain(..) {
            if let Action::Send(peer, message) = action {
                board.send((seat, peer), self.contacts.get(&peer), message);
            }
        }
    }
}

pub struct Runner {
    seat: SeatId,
    pub record: Arc<Record>,
    watch: Watch,
    peers: Vec<Peer>,
    /// The neighbours whose health this machine's kernel can tell.
    visible: Vec<Rank>,
    started: Instant,
}

impl Runner {
    pub fn new(seat: SeatId, record: Arc<Record>, peers: Vec<Peer>, linked: &[Rank]) -> Self {
        let (rank, size) = (record.naming.rank, peers.len());
        let watch = Watch::new(record.naming.clone(), linked);
        let behind = watch.links().map(|ahead| (2 * rank + size - ahead) % size);
        let mut visible: Vec<_> = watch.links().chain(behind).collect();
        visible.sort_unstable();
        visible.dedup();
        visible.retain(|&peer| peers[rank].process.can_see(&peers[peer].process));
        Self { seat, record, watch, peers, visible, started: Instant::now() }
    }

    /// Gives the watch something to do, then does what it asks.
    pub fn drive(
        &mut self,
        board: &mut Switchboard,
        notices: &mut Vec<Notice>,
        step: impl FnOnce(&mut Watch, &dyn Surroundings),
    ) {
        let Self { seat, record, watch, peers, visible, started } = self;
        step(watch, &Local { seat: *seat, record, peers, visible, time: started.elapsed(), board });
        for action in watch.actions() {
            match action {
                Action::Send(to, message) => {
                    board.send((*seat, to), peers.get(to).map(|peer| &peer.contact), message);
                }
                Action::Close(peer) => board.release((*seat, peer)),
                Action::Warn(text) => notices.push(Notice::Warning(text)),
                Action::Explain(text) => *record.finding.lock() = Some((text, Instant::now())),
                Action::Fail(error) => notices.push(Notice::Failure(record.clone(), error)),
            }
        }
    }

    pub fn handle(
        &mut self,
        peer: Rank,
        event: Event,
        board: &mut Switchboard,
        notices: &mut Vec<Notice>,
    ) {
        if peer < self.peers.len() {
            self.drive(board, notices, |watch, local| match event {
                Event::Received(message) => watch.receive(peer, message, local),
                Event::Lost(loss) => watch.lost(peer, loss, local),
                Event::Incompatible(_) => {}
            });
        }
    }

    /// The linked ranks whose processes are dying, though their sockets are still open.
    pub fn dying(&self, mut is_dead: impl FnMut(Process) -> bool) -> Vec<(Rank, Event)> {
        let visible = self.watch.links().filter(|peer| self.visible.contains(peer));
        let dying = visible.filter(|&peer| is_dead(self.peers[peer].process));
        dying.map(|peer| (peer, Event::Lost(Loss::Closed))).collect()
    }
}

struct Local<'a> {
    seat: SeatId,
    record: &'a Arc<Record>,
    peers: &'a [Peer],
    visible: &'a [Rank],
    time: Duration,
    board: &'a Switchboard,
}

impl Surroundings for Local<'_> {
    fn time(&self) -> Duration {
        self.time
    }

    fn now(&self) -> Now {
        clock::now()
    }

    fn journal(&self) -> &SharedJournal {
        &self.record.journal
    }

    fn elsewhere(&self) -> Option<Elsewhere> {
        self.record.elsewhere()
    }

    fn probe(&self, rank: Rank) -> Silence {
        let health = self.visible.contains(&rank).then(|| self.peers[rank].process.health());
        let is_acknowledged =
            self.board.connection((self.seat, rank)).is_some_and(|it| it.is_acknowledged());
        match health {
            Some(Health::Stopped) => Silence::Stopped,
            _ if !is_acknowledged => Silence::Unreachable,
            Some(Health::Running) => Silence::Busy,
            _ => Silence::Frozen,
        }
    }

    fn was_killed(&self, rank: Rank) -> bool {
        self.visible.contains(&rank) && self.peers[rank].process.was_killed()
    }

    fn is_congested(&self, rank: Rank) -> bool {
        self.board.connection((self.seat, rank)).is_some_and(|it| it.backlog() > CONGESTED)
    }

    fn whereabouts(&self, rank: Rank) -> String {
        let place = |peer: &Peer| format!("pid {} on {}", peer.process.pid, peer.host_name);
        self.peers.get(rank).map_or_else(|| "not in this group".into(), place)
    }
}
