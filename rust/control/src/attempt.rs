//! One rank's attempt to form a group, however it finds the others.

use crate::control_thread::{ControlThread, State};
use crate::joiner::Joiner;
use crate::member::Member;
use crate::peer_info::{MemberId, Peer, PeerInfo, encode};
use crate::process::Process;
use crate::record::{REGISTRY, Record, SetUp};
use crate::runner::Runner;
use crate::settings::Settings;
use parking_lot::Mutex;
use rsccl_core::watch::{GroupInfo, Naming, Rendezvous};
use rsccl_core::{Error, Result, Roster};
use rsccl_net::{clock, host_id, host_name, random};
use std::collections::HashMap;
use std::sync::Arc;

/// Dropping it before the group runs takes the rank out again.
pub struct Attempt {
    pub naming: Arc<Naming>,
    pub control: Arc<ControlThread>,
    pub member: MemberId,
    pub set_up: Arc<SetUp>,
}

pub fn out_of_descriptors() -> Error {
    Error::system("connecting to other ranks", rsccl_os::descriptor::limit_error())
}

/// A group of one, which needs no control thread.
pub fn alone(naming: Arc<Naming>, transport: Vec<u8>) -> (Member, Roster) {
    let (id, secret) = (u128::from_le_bytes(random()), random());
    let roster = Roster { id, secret, rank: 0, hosts: vec![0], peer_info: vec![transport] };
    (Member::new(Record::register(id, naming), None, Arc::default()), roster)
}

impl Attempt {
    /// `prepare` sees the joiner before any other rank can.
    pub fn begin(
        control: Arc<ControlThread>,
        naming: Arc<Naming>,
        member: MemberId,
        (transport, settings): (Vec<u8>, Settings),
        prepare: impl FnOnce(&mut Joiner, &mut State),
    ) -> Self {
        let (id, secret) = (u128::from_le_bytes(random()), random());
        let (process, host_name, host_id) = (Process::this(), host_name(), host_id());
        control.with(|state| {
            state.manager.add_member(member, naming.rank);
            let peer = Peer { contact: state.manager.contact(member), host_name, process };
            let peer_info = PeerInfo { peer, host_id, transport, settings };
            let mut joiner = Joiner {
                naming: naming.clone(),
                rendezvous: Rendezvous::new(naming.clone(), encode(&peer_info), id, secret),
                contacts: HashMap::new(),
                early: Vec::new(),
                probes: None,
            };
            prepare(&mut joiner, state);
            state.joiners.insert(member, joiner);
        });
        let set_up = Arc::new(SetUp {
            naming: naming.clone(),
            began: clock::now(),
            missing: Mutex::default(),
        });
        REGISTRY.get().set_ups.lock().push(set_up.clone());
        Self { naming, control, member, set_up }
    }

    pub fn start_running(
        &self,
        GroupInfo { id, secret, peers: encoded }: GroupInfo,
    ) -> Result<(Member, Roster)> {
        let mut roster =
            Roster { id, secret, rank: self.naming.rank, hosts: vec![], peer_info: vec![] };
        let (mut peers, mut hosts) = (Vec::new(), HashMap::new());
        let mut settings = None;
        for (rank, bytes) in encoded.iter().enumerate() {
            let peer_info: PeerInfo = postcard::from_bytes(bytes)
                .map_err(|cause| Error::system("reading another rank's peer info", cause))?;
            // Compared only now, so that every rank is there to be told.
            let first = settings.get_or_insert_with(|| peer_info.settings.clone());
            first.check(rank, &peer_info.settings, &self.naming)?;
            let next = hosts.len() as u32;
            roster.hosts.push(*hosts.entry(peer_info.host_id).or_insert(next));
            roster.peer_info.push(peer_info.transport);
            peers.push(peer_info.peer);
        }
        let (record, peers) =
            (Record::register(id, self.naming.clone()), Arc::<[Peer]>::from(peers));
        self.control.with(|state| {
            let joiner = state.joiners.remove(&self.member).expect("the member is still joining");
            state.manager.seal(self.member, peers.iter().map(|peer| peer.contact.member).collect());
            let linked = joiner.rendezvous.neighbours();
            let mut runner = Runner::new(self.member, record.clone(), peers.clone(), &linked);
            runner.drive(&mut state.manager, &mut state.notices, |_, _| {});
            for (peer, event) in joiner.early {
                runner.handle(peer, event, &mut state.manager, &mut state.notices);
            }
            state.runners.insert(self.member, runner);
            joiner.probes.iter().for_each(|probes| state.manager.remove_member(probes.member));
        });
        Ok((Member::new(record, Some((self.control.clone(), self.member)), peers), roster))
    }

    pub fn with<R>(&self, change: impl FnOnce(&mut Joiner) -> R) -> R {
        self.control.with(|it| {
            change(it.joiners.get_mut(&self.member).expect("the member is still joining"))
        })
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        REGISTRY.get().set_ups.lock().retain(|other| !Arc::ptr_eq(other, &self.set_up));
        self.control.with(|state| {
            if let Some(joiner) = state.joiners.remove(&self.member) {
                state.manager.remove_member(self.member);
                joiner.probes.iter().for_each(|probes| state.manager.remove_member(probes.member));
            }
        });
    }
}
