//! A channel's links, one for each level of its topology.

use super::interface::Link;
use super::mailbox::Mailboxes;
use super::nccl::NcclLink;
use super::peer::PeerLink;
use crate::bootstrap::{Bootstrap, Level, LinkKind, MemoryKind, Topology};
use crate::sys::Comm;
use rsccl_core::Result;
use std::any::Any;
use std::sync::Arc;

/// Innermost first. One NCCL communicator serves all the levels that use NCCL.
#[derive(Clone)]
pub struct Links(Vec<(Level, Arc<dyn Link>)>);

impl Links {
    pub fn connect(
        bootstrap: &Bootstrap,
        topology: &Topology,
        connect_nccl: impl Fn() -> Result<NcclLink>,
    ) -> Result<Self> {
        let mut links: Vec<(Level, Arc<dyn Link>)> = Vec::new();
        for &(level, kind) in &topology.levels {
            let link: Arc<dyn Link> = match kind {
                LinkKind::Nccl => match links.iter().find(|(_, link)| link.nccl_comm().is_some()) {
                    Some((_, shared)) => shared.clone(),
                    None => Arc::new(connect_nccl()?),
                },
                LinkKind::Mailboxes => Arc::new(Mailboxes::share(bootstrap)?),
                LinkKind::Peer => {
                    Arc::new(PeerLink::share(bootstrap, topology.local()?, MemoryKind::Gpu)??)
                }
                LinkKind::Host => {
                    Arc::new(PeerLink::share(bootstrap, topology.local()?, MemoryKind::Pinned)??)
                }
            };
            links.push((level, link));
        }
        Ok(Self(links))
    }

    /// The link that reaches every rank.
    #[inline]
    pub fn outermost(&self) -> &dyn Link {
        &*self.0[self.0.len() - 1].1
    }

    /// The communicator of all the channel's ranks, if they have one.
    #[inline]
    pub fn nccl_comm(&self) -> Option<Comm> {
        self.outermost().nccl_comm()
    }

    /// The link that reaches every rank, if rsccl's own kernels meet through it.
    pub fn peer_link(&self) -> Option<Arc<PeerLink>> {
        (self.0[self.0.len() - 1].1.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Each link once, however many levels it serves.
    pub fn distinct(&self) -> impl Iterator<Item = &dyn Link> {
        self.0.chunk_by(|a, b| Arc::ptr_eq(&a.1, &b.1)).map(|levels| &*levels[0].1)
    }

    pub fn each(&self, act: impl FnMut(&dyn Link) -> Result<()>) -> Result<()> {
        self.distinct().try_for_each(act)
    }
}
