//! The joining thread's side of the rendezvous: all that touches the store.
//!
//! Each rank writes one key, reads those of its neighbours in the tree, and removes its own. Only
//! when that takes long does anyone read more.

use crate::attempt::{Attempt, alone, out_of_descriptors};
use crate::control_thread::ControlThread;
use crate::hints::{self, BackendOf, GroupHints};
use crate::joiner::Joiner;
use crate::member::Member;
use crate::peer_info::Contact;
use crate::settings::Settings;
use rsccl_core::watch::{GroupInfo, Naming, Rendezvous, StoreRequest};
use rsccl_core::{Error, ErrorKind, Interrupt, Rank, Result, Roster, Store};
use rsccl_net::{clock, random};
use std::collections::{BTreeSet, HashSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often the interrupt is asked.
const POLL: Duration = Duration::from_millis(20);
const LONGEST_ROLL_CALL: Duration = Duration::from_secs(3);
/// A rank that takes longer to answer the roll call counts as missing.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// How long past its timeout a rank waits to be told who is missing.
const VERDICT_TIME: Duration = Duration::from_secs(5);
/// When a missing rank is first suspected of running another backend.
const FIRST_CHECK: Duration = Duration::from_secs(2);
/// When set-up warns, unless half of its timeout comes sooner.
const LATEST_WARNING: Duration = Duration::from_secs(30);

pub struct Joining<'a> {
    /// Used only by the thread that joins, and not after.
    pub store: &'a dyn Store,
    pub name: &'a str,
    pub rank: Rank,
    /// One for each rank of the group.
    pub global_ranks: &'a [Rank],
    /// Becomes this rank's entry in [`Roster::peer_info`].
    pub peer_info: Vec<u8>,
    pub timeout: Duration,
    pub interrupt: Interrupt<'a>,
}

/// Returns once every rank of the group has called it.
pub fn join(joining: Joining) -> Result<(Member, Roster)> {
    join_with(joining, Settings::default())
}

/// The same, and it fails on every rank unless all have equal `settings`.
pub fn join_with(mut joining: Joining, settings: Settings) -> Result<(Member, Roster)> {
    let Joining { name, rank, global_ranks, .. } = joining;
    let naming = Arc::new(Naming::new(name, rank, global_ranks.into()));
    let GroupHints { description, backend_of } = hints::take();
    if let Some(description) = description {
        naming.description.get_or_init(|| description);
    }
    let transport = std::mem::take(&mut joining.peer_info);
    match naming.size() {
        size if rank >= size => {
            let message = format!("there is no rank {rank} among {size}");
            return Err(naming.error(ErrorKind::InvalidArgument, message));
        }
        1 => return Ok(alone(naming, transport)),
        _ => {}
    }

    let mut listed = HashSet::new();
    if let Some(twice) = global_ranks.iter().find(|&global| !listed.insert(global)) {
        let message = format!("global rank {twice} is listed twice among its members");
        return Err(naming.error(ErrorKind::InvalidArgument, message));
    }

    let (control, member) = (ControlThread::acquire()?, u64::from_le_bytes(random()));
    let contact = control.with(|state| state.manager.contact(member));
    let attempt = Attempt::begin(control, naming, member, (transport, settings), |_, _| {});
    let meeting = Meeting { joining, attempt, backend_of };
    match meeting.run(&contact) {
        Ok(outcome) => outcome.and_then(|info| meeting.start_running(info)),
        Err(own) => {
            meeting.with(|it| it.rendezvous.fail(meeting.naming.for_peers(&own)));
            Err(meeting.naming.own(&own))
        }
    }
}

/// An attempt whose ranks find each other in the store.
struct Meeting<'a> {
    joining: Joining<'a>,
    attempt: Attempt,
    backend_of: Option<BackendOf>,
}

impl Deref for Meeting<'_> {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        &self.attempt
    }
}

impl Meeting<'_> {
    /// The outer error is this rank's own, of which the others do not know yet.
    fn run(&self, contact: &Contact) -> Result<Result<GroupInfo>> {
        let timeout = self.joining.timeout;
        let (mut check_at, mut warn_at) = (FIRST_CHECK, Some(LATEST_WARNING.min(timeout / 2)));
        loop {
            let waited = clock::since(self.set_up.began);
            let (outcome, request, missing, must_call_roll) =
                self.with(|Joiner { rendezvous, .. }| {
                    if waited >= timeout {
                        rendezvous.time_up(timeout);
                    }
                    (
                        rendezvous.outcome.clone(),
                        rendezvous.store_request(waited),
                        rendezvous.first_missing(),
                        rendezvous.must_call_roll(),
                    )
                });
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
            *self.set_up.missing.lock() = missing;
            if self.control.with(|state| state.manager.reserve.is_exhausted()) {
                return Err(out_of_descriptors());
            }
            if let Some(request) = request {
                self.use_store(request, contact)?;
            } else if must_call_roll {
                let called = self.call_roll()?;
                self.with(|Joiner { rendezvous, contacts, .. }| {
                    rendezvous.give_up(called, |rank| {
                        contacts.get(&rank).map(|it| it.endpoint.to_string())
                    });
                });
            } else if waited >= timeout.saturating_add(VERDICT_TIME) {
                let message = format!(
                    "set-up timed out after {timeout:.1?}, and a rank that had joined no longer answers"
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            } else if let Some(rank) = missing.filter(|_| waited >= check_at) {
                check_at = waited + (waited / 8).max(FIRST_CHECK / 2);
                self.refuse_mixed_job(rank)?;
            } else if let Some(rank) = missing
                && warn_at.take_if(|at| waited >= *at).is_some()
            {
                self.warn(rank)?;
            } else {
                self.sleep(POLL, |it| it.must_call_roll() || it.may_withdraw())?;
            }
        }
    }

    fn use_store(&self, request: StoreRequest, own: &Contact) -> Result<()> {
        let (store, key) = (self.joining.store, self.key(self.naming.rank));
        match request {
            StoreRequest::Publish => store.set(&key, &own.encode())?,
            StoreRequest::LookUp(rank) => {
                if let Some(contact) = self.look_up(rank)? {
                    self.approach(rank, contact, Rendezvous::greet);
                }
            }
            StoreRequest::Withdraw => {
                // A key that stays does no harm, and a store may be unable to remove one.
                if let Err(error) = store.remove(&key) {
                    tracing::debug!("{}", self.naming.say(format_args!("{key} stays: {error}")));
                }
                self.with(|it| it.rendezvous.withdrawn());
            }
        }
        Ok(())
    }

    /// Only rank 0 looks for all who are missing: while a large job starts, thousands lack a
    /// parent.
    fn warn(&self, first: Rank) -> Result<()> {
        let (naming, size) = (&self.naming, self.naming.size());
        let (mut missing, mut called) = (vec![first], 0);
        if naming.rank == 0 {
            called = self.call_roll()?;
            missing = self.with(|it| it.rendezvous.take_missing(called));
        }
        if !missing.is_empty() && self.with(|it| it.rendezvous.outcome.is_none()) {
            let (waited, timeout) = (clock::since(self.set_up.began), self.joining.timeout);
            let (me, whom) = (naming.one(naming.rank), naming.all(&missing));
            let others = if called < size { " and perhaps others" } else { "" };
            let text = format!(
                "set-up has taken {waited:.1?} of its {timeout:.1?} on {me}, waiting for {whom}{others}"
            );
            tracing::warn!("{}", naming.say(text));
        }
        Ok(())
    }

    /// Fails the group if the missing rank `suspect` runs another backend, since it will never
    /// come.
    fn refuse_mixed_job(&self, suspect: Rank) -> Result<()> {
        let Some(backend_of) = &self.backend_of else { return Ok(()) };
        let Some(backend) = backend_of(suspect)? else { return Ok(()) };
        // If this rank has left a sign too, they are all from an earlier group of the same name.
        if backend_of(self.naming.rank)?.is_some() {
            return Ok(());
        }
        let called = self.call_roll()?;
        if self.with(|it| it.rendezvous.outcome.is_some() || it.rendezvous.is_present(suspect)) {
            return Ok(());
        }
        let (mut others, began) = (BTreeSet::from([suspect]), Instant::now());
        for rank in self.with(|it| it.rendezvous.take_missing(called)) {
            if began.elapsed() < LONGEST_ROLL_CALL && backend_of(rank)?.as_ref() == Some(&backend) {
                others.insert(rank);
            }
        }
        let message = format!(
            "the job mixes backends: {} made this group with torch's own {backend}, and {} with \
             rsccl. Give every rank the same backend and the same RSCCL_REPLACE",
            self.naming.all(&Vec::from_iter(others)),
            self.naming.one(self.naming.rank),
        );
        let error = self.naming.error(ErrorKind::Mismatch, message);
        // A program that catches the error would leave the other ranks hanging without a word.
        tracing::error!("{error}");
        self.with(|it| it.rendezvous.fail(error));
        Ok(())
    }

    /// Returns how far it got. Each answer accounts for all the ranks below its sender, and those
    /// come next in order.
    fn call_roll(&self) -> Result<usize> {
        let (began, size) = (Instant::now(), self.naming.size());
        let mut called = 0;
        while called < size && began.elapsed() < LONGEST_ROLL_CALL {
            let rank = called;
            let (is_over, is_present) =
                self.with(|it| (it.rendezvous.outcome.is_some(), it.rendezvous.is_present(rank)));
            if is_over {
                return Ok(0);
            }
            if !is_present && let Some(contact) = self.look_up(rank)? {
                self.approach(rank, contact, Rendezvous::call);
                self.sleep(POLL, |it| !it.awaits(rank))?;
            }
            called += 1;
        }
        self.sleep(ANSWER_TIME, |it| !(0..called).any(|rank| it.awaits(rank)))?;
        // Ranks that have just given up on another's word are not missing: wait for that word.
        self.sleep(2 * POLL, |_| false)?;
        Ok(called)
    }

    /// By global rank, so that groups of one name stay apart if they share no member, and else meet
    /// and find that they disagree.
    fn key(&self, rank: Rank) -> String {
        format!("rsccl/{}/contact/{}", self.joining.name, self.naming.global(rank))
    }

    fn look_up(&self, rank: Rank) -> Result<Option<Contact>> {
        Ok(self.joining.store.get(&self.key(rank))?.and_then(|bytes| Contact::decode(&bytes)))
    }

    fn approach(&self, rank: Rank, contact: Contact, ask: fn(&mut Rendezvous, Rank)) {
        self.control.with(|state| {
            // What was read may be older than a link that the rank has opened since.
            if !state.manager.is_heard((self.member, rank)) {
                state.manager.release_unless((self.member, rank), contact.member);
            }
            let joiner = state.joiners.get_mut(&self.member).expect("the member is still joining");
            joiner.contacts.insert(rank, contact);
            ask(&mut joiner.rendezvous, rank);
        });
    }

    /// Until `is_ready` holds, the rendezvous is over or `limit` has passed.
    fn sleep(&self, limit: Duration, is_ready: impl Fn(&Rendezvous) -> bool) -> Result<()> {
        let began = Instant::now();
        let is_ready = |it: &Joiner| it.rendezvous.outcome.is_some() || is_ready(&it.rendezvous);
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            if self.control.wait(self.member, left.min(POLL), is_ready) {
                break;
            }
            if clock::since(self.set_up.began) >= POLL && (self.joining.interrupt)() {
                return Err(Error::interrupted());
            }
        }
        Ok(())
    }
}
