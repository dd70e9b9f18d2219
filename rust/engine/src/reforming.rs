//! Giving a group other members: in place, or as a smaller group of its own.

use crate::config::{Config, Membership};
use crate::epoch::{Epoch, Hold, Lasting};
use crate::group::Group;
use crate::process::{Closing, Open, interrupted};
use crate::timeouts::LONGEST;
use parking_lot::MutexGuard;
use rsccl_control::{Handle, Presence, Rejoining};
use rsccl_core::watch::AttemptId;
use rsccl_core::{Error, ErrorKind, Rank, Result, Store};
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// The driver reports a moment later that a graph is gone.
const GRAPH_GRACE: Duration = Duration::from_secs(1);

/// How to [re-form](Group::reform) a group. It may gain fields, so start from [`Reform::new`].
#[non_exhaustive]
pub struct Reform<'a> {
    /// Equal on all members, and never used with this group before.
    pub id: i64,
    /// In the order of their new ranks. This rank's own is among them.
    pub members: &'a [Handle],
    /// In place of the group's.
    pub timeout: Option<Duration>,
    /// Whether the group is the whole job, so that its new ranks are also its global ones.
    pub is_world: bool,
    /// Asked about every 20 ms during the wait. An error ends the attempt on all members.
    pub keep_waiting: &'a dyn Fn() -> Result<()>,
}

impl<'a> Reform<'a> {
    /// For a group that is the whole job, with its own timeout.
    pub fn new(id: i64, members: &'a [Handle]) -> Self {
        Self { id, members, timeout: None, is_world: true, keep_waiting: &|| Ok(()) }
    }
}

impl Group {
    /// A group that meets nobody, and refuses calls until it is [re-formed](Self::reform).
    pub fn unformed(
        store: Arc<dyn Store>,
        name: String,
        global_rank: Rank,
        timeout: Duration,
        config: Config,
    ) -> Result<Self> {
        let alone = Membership { name, rank: 0, global_ranks: vec![global_rank] };
        let group = Self::join_with(store, alone, timeout, config)?;
        group.epoch().set_hold(Hold::Unformed);
        Ok(group)
    }

    /// What other ranks need in order to re-form a group with this one. It stays the same and stays
    /// good until the group is closed, through any failure.
    ///
    /// From now on a failure aborts stuck GPU work, and does not end the process. So check
    /// [`failure`](Self::failure) before relying on results.
    pub fn handle(&self) -> Result<Handle> {
        let epoch = self.epoch();
        let presence = epoch.presence()?;
        epoch.lasting.is_recoverable.store(true, SeqCst);
        Ok(presence.handle().clone())
    }

    /// Gives the group other members, which all call this. It may have failed or been aborted.
    ///
    /// An error leaves the group as it was. Its [lost ranks](Error::lost_ranks) are places in
    /// `reform.members`.
    pub fn reform(&self, reform: &Reform) -> Result<()> {
        let (_changing, old) = (self.begin_change()?, self.epoch());
        let (lasting, presence) = (&old.lasting, old.presence()?);
        if old.is_held(Hold::Suspended) {
            // A group that has failed cannot be resumed first.
            old.check_usable().map_or(Ok(()), |()| old.check_ready())?;
        }
        old.refuse_graphs()?;
        let membership = membership(&old.membership.name, presence.handle(), reform)?;
        let attempt = presence.numbered_attempt(reform.id, reform.members)?;
        let timeout = reform.timeout.unwrap_or_else(|| self.timeout());

        let endings = lasting.endings.load(SeqCst);
        let check_ended = || match lasting.endings.load(SeqCst) == endings {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Aborted, "the group was ended while it re-formed")),
        };
        let keep_waiting = &|| check_ended().and_then(|()| (reform.keep_waiting)());
        let members = Members { presence, attempt, handles: reform.members.into(), membership };
        let next = members.form(lasting.clone(), old.store.clone(), timeout, keep_waiting)?;

        // Newcomers count from zero.
        lasting.collectives.store(0, Relaxed);
        // Only now, so that the new epoch has taken over the connections between survivors, and so
        // that none of them is still in a call.
        self.replace_epoch(next).close(Closing::Replace);
        old.presence.lock().take();
        check_ended().inspect_err(|_| match lasting.is_destroyed.load(SeqCst) {
            true => self.close(),
            false => self.abort(),
        })
    }

    /// A new group without the `excluded` ranks, which take no part. This one may have failed.
    ///
    /// An error's [lost ranks](Error::lost_ranks) are those to exclude in the next try.
    pub fn shrink_with(
        &self,
        excluded: &[Rank],
        timeout: Duration,
        config: Config,
    ) -> Result<Self> {
        let (epoch, excluded) = (self.epoch(), BTreeSet::from_iter(excluded.iter().copied()));
        epoch.check_process()?;
        let kept: Vec<_> = (0..self.size()).filter(|rank| !excluded.contains(rank)).collect();
        let name = format!("{} without {:?}", epoch.membership.name, Vec::from_iter(&excluded));
        let membership = self.subset(&name, &kept)?;
        let membership =
            membership.ok_or_else(|| Error::invalid("an excluded rank cannot shrink"))?;
        let store = Arc::new(Prefixed { prefix: format!("{name}/"), store: epoch.store.clone() });
        let handles: Option<Vec<_>> = kept.iter().map(|rank| epoch.handle_of(*rank)).collect();
        let Some((presence, handles)) = epoch.presence.lock().clone().zip(handles) else {
            // It has one rank, or is closed and so no longer answers at its old address.
            return Self::join_with(store, membership, timeout, config);
        };

        let lasting = Arc::new(Lasting::new(config, timeout)?);
        lasting.is_recoverable.store(epoch.lasting.is_recoverable.load(SeqCst), SeqCst);
        let attempt = presence.shrinking_attempt(&handles);
        let members = Members { presence, attempt, handles, membership };
        members.form(lasting, store, timeout, &|| Ok(())).map(Self::of).map_err(|error| {
            let lost = error.lost_ranks().into_iter().filter_map(|rank| kept.get(rank).copied());
            error.with_lost_ranks(lost.chain(excluded))
        })
    }

    pub(crate) fn begin_change(&self) -> Result<MutexGuard<'_, ()>> {
        self.epoch().check_process()?;
        self.changing.try_lock().ok_or_else(|| {
            Error::unsupported("another thread is re-forming, suspending or resuming the group")
        })
    }
}

impl Epoch {
    fn presence(&self) -> Result<Arc<Presence>> {
        self.check_process()?;
        let mut presence = self.presence.lock();
        if self.lasting.is_destroyed.load(SeqCst) {
            return Err(Error::new(ErrorKind::Aborted, "the group was destroyed"));
        }
        let Membership { rank, global_ranks, .. } = &self.membership;
        let new = || Presence::new(global_ranks[*rank]).map(Arc::new);
        let found = presence.clone().map_or_else(new, Ok)?;
        Ok(presence.insert(found).clone())
    }

    /// A replay would go to the old members, or leave its collectives out without a word.
    fn refuse_graphs(&self) -> Result<()> {
        let began = Instant::now();
        while self.gpu.any_graph_lives() {
            if began.elapsed() > GRAPH_GRACE {
                return Err(Error::invalid(
                    "a CUDA graph has captured calls of this group; delete it before the group is \
                     re-formed, and capture it again afterwards",
                ));
            }
            std::thread::sleep(GRAPH_GRACE / 100);
        }
        Ok(())
    }

    fn handle_of(&self, rank: Rank) -> Option<Handle> {
        self.handles.get().map_or_else(|| self.member.handle(rank), |it| it.get(rank).cloned())
    }
}

/// The ranks of an epoch that forms from handles.
struct Members {
    presence: Arc<Presence>,
    attempt: AttemptId,
    handles: Vec<Handle>,
    membership: Membership,
}

impl Members {
    fn form(
        self,
        lasting: Arc<Lasting>,
        store: Arc<dyn Store>,
        timeout: Duration,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<Arc<Epoch>> {
        let (Membership { name, rank, global_ranks }, timeout) =
            (&self.membership, timeout.min(LONGEST));
        let keep_waiting =
            &|| if interrupted() { Err(Error::interrupted()) } else { keep_waiting() };
        let meet = |peer_info, settings| {
            let (presence, attempt, members, rank) =
                (&*self.presence, self.attempt, &self.handles[..], *rank);
            let rejoining = Rejoining {
                presence,
                attempt,
                members,
                name,
                rank,
                global_ranks,
                peer_info,
                timeout,
                keep_waiting,
            };
            rsccl_control::rejoin(rejoining, settings)
        };
        let epoch = Epoch::form_by(meet, lasting, store, self.membership.clone(), timeout)?;
        *epoch.presence.lock() = Some(self.presence);
        epoch.handles.get_or_init(|| self.handles);
        Ok(epoch)
    }
}

fn membership(name: &str, own: &Handle, reform: &Reform) -> Result<Membership> {
    let (members, mut listed) = (reform.members, HashSet::new());
    if let Some(twice) = members.iter().position(|member| !listed.insert(member.id())) {
        return Err(Error::invalid(format_args!("the handle of rank {twice} is listed twice")));
    }
    let rank = members.iter().position(|member| member.id() == own.id());
    let rank =
        rank.ok_or_else(|| Error::invalid("this rank's own handle is not among those given"))?;
    let mut global_ranks: Vec<_> = members.iter().map(Handle::global_rank).collect();
    // Members from different jobs may have equal ones.
    if reform.is_world || HashSet::<&Rank>::from_iter(&global_ranks).len() < members.len() {
        global_ranks = (0..members.len()).collect();
    }
    Ok(Membership { name: name.into(), rank, global_ranks })
}

struct Prefixed {
    prefix: String,
    store: Arc<dyn Store>,
}

impl Store for Prefixed {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(&(self.prefix.clone() + key), value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.get(&(self.prefix.clone() + key))
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.store.remove(&(self.prefix.clone() + key))
    }
}
