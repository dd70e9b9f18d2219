//! One rank of a running group, as the control thread runs it.

use crate::manager::{ConnectionManager, Event};
use crate::peer_info::{MemberId, Peer};
use crate::process::{Health, Process};
use crate::record::Record;
use crate::status_socket::Identity;
use crate::{clock, report};
use rsccl_core::watch::{
    Action, Elsewhere, Environment, HealthMonitor, JobStatus, Loss, Now, NumberedCall, Report,
    SharedJournal, Silence, Stack,
};
use rsccl_core::{Error, Rank};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// Beyond this backlog, what can wait does.
const CONGESTED: usize = 1 << 20;

/// What must reach code outside this crate, and so waits until no lock is held.
pub enum Notice {
    Failure(Arc<Record>, Error),
    Warning(String),
    /// The group is stalled, so the trace is wanted.
    Stall,
}

pub struct Runner {
    member: MemberId,
    pub record: Arc<Record>,
    monitor: HealthMonitor,
    peers: Arc<[Peer]>,
    /// The neighbours whose health this machine's kernel can tell.
    visible: Vec<Rank>,
    pub started: Instant,
    /// The last call at the last stall, since ranks warn of one stall at different times.
    stalled_at: Option<Option<NumberedCall>>,
    /// Those who wait for the survey that is under way.
    pub askers: Vec<mpsc::Sender<Arc<JobStatus>>>,
}

impl Runner {
    pub fn new(member: MemberId, record: Arc<Record>, peers: Arc<[Peer]>, linked: &[Rank]) -> Self {
        let (rank, size) = (record.naming.rank, peers.len());
        let monitor = HealthMonitor::new(record.naming.clone(), linked);
        let behind = monitor.links().map(|ahead| (2 * rank + size - ahead) % size);
        let mut visible: Vec<_> = monitor.links().chain(behind).collect();
        visible.sort_unstable();
        visible.dedup();
        visible.retain(|&peer| peers[rank].process.can_see(&peers[peer].process));
        Self {
            member,
            record,
            monitor,
            peers,
            visible,
            started: rsccl_net::clock::now(),
            stalled_at: None,
            askers: Vec::new(),
        }
    }

    pub fn identity(&self) -> Identity {
        let (naming, own) = (&self.record.naming, self.peers[self.record.naming.rank].process);
        let near = self.peers.iter().filter(|peer| own.shares_view(&peer.process));
        Identity {
            job: Some(format!("{:08x}", self.record.id >> 96)),
            size: naming.size(),
            rank: naming.global(naming.rank),
            pids: near.map(|peer| peer.process.pid).collect(),
        }
    }

    /// Gives the monitor something to do, then does what it asks.
    pub fn drive(
        &mut self,
        manager: &mut ConnectionManager,
        notices: &mut Vec<Notice>,
        step: impl FnOnce(&mut HealthMonitor, &dyn Environment),
    ) {
        let Self { member, record, monitor, peers, visible, started, stalled_at, askers } = self;
        step(
            monitor,
            &Local {
                member: *member,
                record,
                peers,
                visible,
                time: rsccl_net::clock::since(*started),
                manager,
            },
        );
        for action in monitor.actions() {
            match action {
                Action::Send(to, message) => {
                    manager.send((*member, to), peers.get(to).map(|peer| &peer.contact), message);
                }
                Action::Close(peer) => manager.release((*member, peer)),
                Action::Deliver(from, blob) => record.inbox.put(from, blob),
                Action::Compared(id) => record.verdicts.pass(id),
                Action::Warn(text) => notices.push(Notice::Warning(text)),
                Action::Explain(text) => *record.finding.lock() = Some((text, Instant::now())),
                Action::WriteTrace => {
                    let last = record.journal.lock().activity(clock::now()).last.map(|it| it.call);
                    if stalled_at.replace(last) != Some(last) {
                        notices.push(Notice::Stall);
                    }
                }
                Action::Status(status) => {
                    let status = Arc::<JobStatus>::from(status);
                    askers.drain(..).for_each(|asker| drop(asker.send(status.clone())));
                }
                Action::Fail(error) => notices.push(Notice::Failure(record.clone(), error)),
            }
        }
    }

    pub fn handle(
        &mut self,
        peer: Rank,
        event: Event,
        manager: &mut ConnectionManager,
        notices: &mut Vec<Notice>,
    ) {
        if peer < self.peers.len() {
            self.drive(manager, notices, |monitor, local| match event {
                Event::Received(message) => monitor.receive(peer, message, local),
                Event::Lost(loss) => monitor.lost(peer, loss, local),
                Event::Incompatible(_) => {}
            });
        }
    }

    /// The linked ranks whose processes are dying, though their sockets are still open.
    pub fn dying(&self, mut is_dead: impl FnMut(Process) -> bool) -> Vec<(Rank, Event)> {
        let visible = self.monitor.links().filter(|peer| self.visible.contains(peer));
        let dying = visible.filter(|&peer| is_dead(self.peers[peer].process));
        dying.map(|peer| (peer, Event::Lost(Loss::Closed))).collect()
    }
}

struct Local<'a> {
    member: MemberId,
    record: &'a Arc<Record>,
    peers: &'a [Peer],
    visible: &'a [Rank],
    time: Duration,
    manager: &'a ConnectionManager,
}

impl Environment for Local<'_> {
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

    fn stack(&self) -> Stack {
        report::stack()
    }

    fn report(&self) -> Report {
        report::report()
    }

    fn probe(&self, rank: Rank) -> Silence {
        let health = self.visible.contains(&rank).then(|| self.peers[rank].process.health());
        let connection = self.manager.connection((self.member, rank));
        match (health, connection.filter(|it| it.is_acknowledged())) {
            (Some(Health::Stopped), _) => Silence::Stopped,
            (_, None) => Silence::Unreachable,
            // The question is queued behind the handshake, so its host has not been tried.
            (_, Some(connection)) if !connection.is_proved() => Silence::Unknown,
            (Some(Health::Running), _) => Silence::Busy,
            _ => Silence::Frozen,
        }
    }

    fn was_killed(&self, rank: Rank) -> bool {
        self.visible.contains(&rank) && self.peers[rank].process.was_killed()
    }

    fn is_congested(&self, rank: Rank) -> bool {
        self.manager.connection((self.member, rank)).is_some_and(|it| it.backlog() > CONGESTED)
    }

    fn location(&self, rank: Rank) -> String {
        self.peers.get(rank).map_or_else(|| "not in this group".into(), Peer::location)
    }
}
