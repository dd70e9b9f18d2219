//! A call that asks for NCCL, in a group whose other calls take a link of rsccl's own.

use super::algorithm::Algorithm;
use super::launcher::{Launcher, Steps};
use super::native::Native;
use crate::bootstrap::Member;
use rsccl_core::{Op, Result};

pub struct ThroughNccl;

impl Algorithm for ThroughNccl {
    fn scratch_bytes(&self, op: &Op, member: &Member) -> usize {
        Native.scratch_bytes(op, member)
    }

    fn launch(&self, launcher: &Launcher, op: &Op, scratch: Option<usize>) -> Result<()> {
        let (links, mut steps) = (&launcher.links.only_nccl(), Steps::new());
        let launcher = &Launcher { links, ..*launcher };
        Native.plan(launcher, op, scratch, &mut steps)?;
        launcher.run(&steps)?;
        Native.launch(launcher, op, scratch)
    }
}
