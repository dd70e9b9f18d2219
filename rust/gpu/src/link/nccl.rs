//! An NCCL communicator as a link.

use super::interface::Link;
use crate::bootstrap::{Bootstrap, Member};
use crate::sys::{Comm, NcclConfig, Step, Stream};
use rsccl_core::{Error, Rank, Result, Signature, Symptom};
use rsccl_nccl_sys::UniqueId;
use std::num::NonZeroUsize;

/// As in torch.
const RANKS_PER_ROOT: usize = 128;
/// Their ids fit one message.
const MOST_ROOTS: usize = 256;

pub struct NcclLink {
    member: Member,
    comm: Comm,
}

impl NcclLink {
    /// Blocks until every rank has come, with no way to give up.
    pub fn connect(bootstrap: &Bootstrap, config: &NcclConfig) -> Result<Self> {
        let member @ Member { device, rank, size, .. } = bootstrap.member;
        Ok(Self { member, comm: device.nccl.connect(&share_ids(bootstrap)?, rank, size, config)? })
    }

    /// The same, while all of `parent`'s ranks split it.
    pub fn split(member: Member, parent: Comm, color: i32, config: &NcclConfig) -> Result<Self> {
        let comm = member.device.nccl.split(parent, Some((color, member.rank)), config)?;
        Ok(Self { member, comm })
    }
}

/// The ranks that, beside rank 0, each serve a share of NCCL's meeting. They are spread evenly.
fn other_roots(size: usize) -> Result<Vec<Rank>> {
    const NAME: &str = "TORCH_NCCL_RANKS_PER_ROOT";
    let ranks_per_root = std::env::var(NAME).map_or(Ok(RANKS_PER_ROOT), |value| {
        let refuse = |_| Error::invalid(format_args!("{NAME}={value} is not a positive number"));
        value.trim().parse().map(NonZeroUsize::get).map_err(refuse)
    })?;
    let count = size.div_ceil(ranks_per_root).min(MOST_ROOTS);
    Ok((1..count).map(|index| index * size / count).collect())
}

/// Rank 0 chooses the roots. If there are others, it collects their ids and passes them on.
fn share_ids(bootstrap: &Bootstrap) -> Result<Vec<UniqueId>> {
    let Member { device, rank, size, .. } = bootstrap.member;
    let new_id = || Ok(device.nccl.unique_id()?.0.to_vec());
    let (first, others) = bootstrap.broadcast("roots", || Ok((new_id()?, other_roots(size)?)))?;
    if others.contains(&rank) {
        bootstrap.send(Some(0), "id", &new_id()?)?;
    }
    let mut ids = vec![first];
    if !others.is_empty() {
        let collect = || others.iter().map(|root| bootstrap.receive(*root, "id")).collect();
        ids.extend(bootstrap.broadcast::<Vec<Vec<u8>>>("ids", collect)?);
    }
    let malformed = |_| Error::system("reading NCCL's id", "it has the wrong length");
    ids.into_iter().map(|id| id.try_into().map(UniqueId).map_err(malformed)).collect()
}

impl Link for NcclLink {
    fn launch(&self, stream: Stream, steps: &[Step], _: &Signature) -> Result<()> {
        self.member.device.nccl.launch(self.comm, stream, steps)
    }

    fn nccl_comm(&self) -> Option<Comm> {
        Some(self.comm)
    }

    /// NCCL connects each direction on first use, and blocks until the peer connects the same ones in
    /// one call. So a batch could not meet single calls without this.
    fn warm_up(&self, stream: Stream, peers: &[Rank]) -> Result<()> {
        let (from, bytes, tag) = (self.member.device.spare_word()?, 1, 0);
        let both_ways = |&peer: &Rank| {
            [Step::Send { from, bytes, peer, tag }, Step::Recv { to: from + 1, bytes, peer, tag }]
        };
        let steps: Vec<_> = peers.iter().flat_map(both_ways).collect();
        self.member.device.nccl.launch(self.comm, stream, &steps)
    }

    fn async_error(&self) -> Option<Symptom> {
        self.member.device.nccl.async_error(self.comm)
    }

    fn abort(&self) -> Result<()> {
        self.member.device.nccl.abort(self.comm)
    }

    fn abort_in_use(&self, wait_for_them: &dyn Fn()) -> Result<()> {
        self.member.device.nccl.abort_in_use(self.comm, wait_for_them)
    }

    fn destroy(&self) -> Result<()> {
        self.member.device.nccl.destroy(self.comm)
    }
}
