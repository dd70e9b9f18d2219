//! The levels that a channel's ranks span, and the kind of link that serves each.

use super::exchange::Bootstrap;
use super::local::LocalTopology;
use super::network::{Check, NetworkTopology};
use rsccl_core::{Error, LocalTransport, MOST_PEERS, Paths, Result};
use std::collections::HashSet;
use std::fmt;
use strum::Display;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum Level {
    #[strum(to_string = "within a host")]
    Host,
    #[strum(to_string = "between hosts")]
    Network,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum LinkKind {
    #[strum(to_string = "NCCL")]
    Nccl,
    #[strum(to_string = "mailboxes")]
    Mailboxes,
    #[strum(to_string = "peer memory")]
    Peer,
    #[strum(to_string = "pinned host memory")]
    Host,
    #[strum(to_string = "TCP")]
    Tcp,
}

/// Equal on every rank.
pub struct Topology {
    /// One or two, innermost first.
    pub levels: Vec<(Level, LinkKind)>,
    /// Known if the ranks are few and on one host.
    local: Option<LocalTopology>,
    /// Present where TCP joins the hosts. It is then the only link of `levels` that calls use.
    pub network: Option<NetworkTopology>,
    /// With that, the topology of this rank's host alone, if it has several ranks. Hosts may differ.
    pub host: Option<Box<Topology>>,
}

impl Topology {
    /// `hosts` has the host of each of the channel's ranks.
    pub fn discover(
        bootstrap: &Bootstrap,
        hosts: &[u32],
        ranks_on_host: usize,
        paths: Paths,
        check_tcp: Check,
    ) -> Result<Self> {
        if hosts.iter().any(|host| *host != hosts[0])
            && let Some(network) =
                NetworkTopology::discover(bootstrap, hosts, ranks_on_host, paths, check_tcp)?
        {
            return Self::over_tcp(bootstrap, network, paths);
        }
        Self::without_tcp(bootstrap, hosts, ranks_on_host, paths.local)
    }

    fn without_tcp(
        bootstrap: &Bootstrap,
        hosts: &[u32],
        ranks_on_host: usize,
        asked: LocalTransport,
    ) -> Result<Self> {
        let is_local = hosts.len() <= MOST_PEERS && hosts.iter().all(|host| *host == hosts[0]);
        let local =
            is_local.then(|| LocalTopology::discover(bootstrap, ranks_on_host)).transpose()?;
        if asked == LocalTransport::Nccl && local.as_ref().is_some_and(|local| local.nccl_refuses) {
            return Err(Error::unsupported(
                "the local transport is set to nccl, but NCCL refuses ranks that share a GPU",
            ));
        }
        Ok(Self::of(hosts, local, asked))
    }

    fn over_tcp(bootstrap: &Bootstrap, network: NetworkTopology, paths: Paths) -> Result<Self> {
        let ranks = network.hosts.neighbours();
        let (bootstrap, hosts) = (&bootstrap.among(ranks), &vec![0; ranks.len()]);
        // The waiting kernels within all hosts must leave room for those between them.
        let on_host = network.ranks_on_host.max(network.sharers);
        let discover = || Self::without_tcp(bootstrap, hosts, on_host, paths.local);
        let host = (ranks.len() > 1).then(discover).transpose()?.map(Box::new);
        let kinds = network.has_nccl.then_some(LinkKind::Nccl).into_iter().chain([LinkKind::Tcp]);
        let levels = kinds.map(|kind| (Level::Network, kind)).collect();
        Ok(Self { levels, local: None, network: Some(network), host })
    }

    pub fn of(hosts: &[u32], local: Option<LocalTopology>, asked: LocalTransport) -> Self {
        let host_count = hosts.iter().collect::<HashSet<_>>().len();
        let mut levels = Vec::new();
        if host_count == 1 || host_count < hosts.len() {
            let kind = match (local.as_ref().filter(|_| hosts.len() > 1), asked) {
                (Some(_), LocalTransport::Peer) => LinkKind::Peer,
                (Some(_), LocalTransport::Host) => LinkKind::Host,
                (Some(local), _) if local.nccl_refuses && local.kernels_overlap => LinkKind::Peer,
                (Some(local), _) if local.nccl_refuses => LinkKind::Mailboxes,
                _ => LinkKind::Nccl,
            };
            levels.push((Level::Host, kind));
        }
        if host_count > 1 {
            levels.push((Level::Network, LinkKind::Nccl));
        }
        Self { levels, local, network: None, host: None }
    }

    pub fn uses(&self, kind: LinkKind) -> bool {
        self.levels.iter().any(|level| level.1 == kind)
    }

    /// What the ranks know of each other's GPUs, or why they cannot share memory.
    pub fn local(&self) -> Result<&LocalTopology> {
        let apart = || Error::unsupported("peer memory needs at most 8 ranks, all on one host");
        self.local.as_ref().ok_or_else(apart)
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.network.is_some() {
            self.host.iter().try_for_each(|host| write!(f, "{host} and "))?;
            return write!(f, "{} {}", LinkKind::Tcp, Level::Network);
        }
        let levels: Vec<_> = self.levels.iter().map(|(at, kind)| format!("{kind} {at}")).collect();
        f.write_str(&levels.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::Topology;

    #[test]
    fn a_level_exists_where_two_ranks_meet_at_it() {
        let of = |hosts: &[u32]| Topology::of(hosts, None, Default::default()).to_string();
        assert_eq!(of(&[0]), "NCCL within a host");
        assert_eq!(of(&[0, 0]), "NCCL within a host");
        assert_eq!(of(&[0, 1, 2]), "NCCL between hosts");
        assert_eq!(of(&[0, 1, 0]), "NCCL within a host and NCCL between hosts");
    }
}
