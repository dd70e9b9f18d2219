//! The operations of one call, each with its algorithm.

use super::algorithm::{Algorithm, Schedule};
use super::launcher::{Launcher, PeerAccess, Steps};
use super::rms_norm;
use crate::bootstrap::Member;
use crate::link::Program;
use rsccl_core::{Op, Result, Signature};
use smallvec::SmallVec;

/// Each operation's scratch space starts on a boundary that suits NCCL's widest loads.
const SCRATCH_ALIGNMENT: usize = 256;

#[derive(Clone)]
struct Entry {
    algorithm: &'static dyn Algorithm,
    /// Where its scratch space starts in the batch's, if it has any.
    offset: Option<usize>,
}

/// How each of a call's operations runs, in their order.
#[derive(Clone, Default)]
pub struct Batch {
    entries: SmallVec<[Entry; 2]>,
    scratch_bytes: usize,
    on_peer_link: usize,
    scheduled: usize,
    /// How many of its collectives run as sends and receives.
    pub made_of_transfers: u64,
}

impl Batch {
    #[inline]
    pub fn push(&mut self, algorithm: &'static dyn Algorithm, op: &Op, member: &Member) {
        let bytes = algorithm.scratch_bytes(op, member).next_multiple_of(SCRATCH_ALIGNMENT);
        self.entries.push(Entry { algorithm, offset: (bytes > 0).then_some(self.scratch_bytes) });
        self.scratch_bytes += bytes;
        self.on_peer_link += usize::from(algorithm.uses_peer_memory());
        self.scheduled += usize::from(algorithm.schedule().is_some());
        self.made_of_transfers += u64::from(algorithm.is_made_of_transfers(op));
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    pub fn uses_peer_memory(&self) -> bool {
        self.on_peer_link > 0
    }

    pub fn uses_only_peer_memory(&self) -> bool {
        self.on_peer_link == self.entries.len()
    }

    /// NCCL takes the operations as one group, and the peer link as one program. Other links compare each collective with the peers',
    /// who may have made separate calls, so they take only sends and receives together.
    #[inline]
    pub fn launch(&self, launcher: &Launcher, ops: &[Op], scratch: usize) -> Result<()> {
        let entries = self.entries.iter().zip(ops);
        let all = entries.map(|(it, op)| (it.algorithm, op, it.offset.map(|at| scratch + at)));
        if ops.len() == 1
            || launcher.links.outermost().nccl_comm().is_some()
            || self.scheduled == ops.len()
        {
            return launch_together(launcher, all);
        }
        let transfers = all.clone().filter(|(_, op, _)| op.kind.is_point_to_point());
        if let Some((_, first, _)) = transfers.clone().next() {
            launch_together(&Launcher { call: &Signature::of(first), ..*launcher }, transfers)?;
        }
        all.filter(|(_, op, _)| !op.kind.is_point_to_point()).try_for_each(|one| {
            let launcher = Launcher { call: &Signature::of(one.1), ..*launcher };
            launch_together(&launcher, [one].into_iter())
        })
    }
}

/// Enqueues what the link can run as one group, and then the rest in order.
#[inline]
fn launch_together<'a>(
    launcher: &Launcher,
    mut each: impl Iterator<Item = (&'static dyn Algorithm, &'a Op, Option<usize>)> + Clone,
) -> Result<()> {
    let mut steps = Steps::new();
    each.clone()
        .try_for_each(|(algorithm, op, at)| algorithm.plan(launcher, op, at, &mut steps))?;
    if !steps.is_empty() {
        launcher.run(&steps)?;
    }
    if let Some(peer) = &launcher.peer {
        run_program(
            launcher,
            peer,
            each.clone().filter_map(|(it, op, _)| Some((it.schedule()?, op))),
        )?;
    }
    each.try_for_each(|(algorithm, op, at)| {
        let call = if algorithm.uses_peer_memory() { &Signature::of(op) } else { launcher.call };
        algorithm.launch(&Launcher { call, ..*launcher }, op, at)?;
        let epilogue = op.epilogue.filter(|_| !algorithm.runs_epilogue());
        epilogue.map_or(Ok(()), |norm| rms_norm::launch_alone(launcher, op, norm))
    })
}

/// Sends and receives come first, as in a batch that takes several launches.
fn run_program<'a>(
    launcher: &Launcher,
    peer: &PeerAccess,
    ops: impl Iterator<Item = (Schedule, &'a Op)> + Clone,
) -> Result<()> {
    let mut program = Program::default();
    let those = |are_transfers| {
        ops.clone().filter(move |(_, op)| op.kind.is_point_to_point() == are_transfers)
    };
    for (schedule, op) in those(true).chain(those(false)) {
        schedule(peer.link.writer(&mut program, op, &Signature::of(op)));
    }
    peer.link.queues.run(launcher.stream, peer.watch(), &mut program)
}
