//! An NCCL communicator as a link.

use super::interface::Link;
use crate::bootstrap::{Bootstrap, Member};
use crate::sys::{Comm, NcclConfig, Step, Stream};
use rsccl_core::{Error, Result, Symptom};
use rsccl_nccl_sys::UniqueId;

pub struct NcclLink {
    member: Member,
    comm: Comm,
}

impl NcclLink {
    /// Blocks until every rank has come, with no way to give up.
    pub fn connect(bootstrap: &Bootstrap, config: &NcclConfig) -> Result<Self> {
        let member @ Member { device, rank, size } = bootstrap.member;
        Ok(Self { member, comm: device.nccl.connect(share_id(bootstrap)?, rank, size, config)? })
    }
}

fn share_id(bootstrap: &Bootstrap) -> Result<UniqueId> {
    let id =
        bootstrap.broadcast("id", || Ok(bootstrap.member.device.nccl.unique_id()?.0.to_vec()))?;
    let malformed = |_| Error::system("reading NCCL's id", "it has the wrong length");
    id.try_into().map(UniqueId).map_err(malformed)
}

impl Link for NcclLink {
    fn launch(&self, stream: Stream, steps: &[Step]) -> Result<()> {
        self.member.device.nccl.launch(self.comm, stream, steps)
    }

    fn nccl_comm(&self) -> Option<Comm> {
        Some(self.comm)
    }

    /// NCCL connects each direction of a pair on first use, and blocks until the peer does the same.
    fn warm_up(&self, stream: Stream) -> Result<()> {
        let (from, peer) = (self.member.device.spare_word()?, 1 - self.member.rank);
        let (send, to) = (Step::Send { from, bytes: 1, peer }, from + 1);
        self.launch(stream, &[send, Step::Recv { to, bytes: 1, peer }])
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
