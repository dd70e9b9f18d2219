//! A channel's links, one for each level of its topology.

use super::interface::Link;
use super::mailbox::Mailboxes;
use super::nccl::NcclLink;
use super::peer::PeerLink;
use super::tcp::TcpLink;
use crate::bootstrap::{Bootstrap, Level, LinkKind, MemoryKind, Topology};
use crate::sys::{Comm, NcclConfig};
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
        config: &NcclConfig,
        connect_nccl: &dyn Fn() -> Result<NcclLink>,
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
                LinkKind::Tcp => {
                    let network = topology.network.as_ref().expect("it comes with the kind");
                    let among = &bootstrap.among(network.hosts.neighbours());
                    let connect = |host| {
                        Self::connect(among, host, config, &|| NcclLink::connect(among, config))
                    };
                    let within = topology.host.as_deref().map(connect).transpose()?;
                    let within = within.map_or(Vec::new(), |links| links.0);
                    let host = within.last().map(|(_, link)| link.clone());
                    links.splice(..0, within);
                    Arc::new(TcpLink::connect(bootstrap, network, host)?)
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
        self.of_all_ranks().find_map(|(_, link)| link.nccl_comm())
    }

    /// The same links as if that communicator were the only one.
    pub fn only_nccl(&self) -> Self {
        Self(self.of_all_ranks().filter(|(_, link)| link.nccl_comm().is_some()).cloned().collect())
    }

    #[inline]
    fn of_all_ranks(&self) -> impl Iterator<Item = &(Level, Arc<dyn Link>)> {
        self.0.iter().filter(|(level, _)| *level == self.0[self.0.len() - 1].0)
    }

    /// The link that reaches every rank, if rsccl's own kernels meet through it.
    pub fn peer_link(&self) -> Option<Arc<PeerLink>> {
        (self.0[self.0.len() - 1].1.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Each link once, however many levels it serves.
    pub fn distinct(&self) -> impl Iterator<Item = &dyn Link> {
        self.0.chunk_by(|a, b| Arc::ptr_eq(&a.1, &b.1)).map(|levels| &*levels[0].1)
    }

    /// As [`Link::abort_in_use`]. The threads may be in any link, so all are told before any waits.
    pub fn abort_in_use(&self, wait_for_them: &dyn Fn()) -> Result<()> {
        fn abort(links: &[&dyn Link], wait_for_them: &dyn Fn()) -> Result<()> {
            match links {
                [] => Ok(()),
                [last] => last.abort_in_use(wait_for_them),
                [first, rest @ ..] => first.abort_in_use(&|| drop(abort(rest, wait_for_them))),
            }
        }
        abort(&self.distinct().collect::<Vec<_>>(), wait_for_them)
    }

    pub fn each(&self, act: impl FnMut(&dyn Link) -> Result<()>) -> Result<()> {
        self.distinct().try_for_each(act)
    }
}
