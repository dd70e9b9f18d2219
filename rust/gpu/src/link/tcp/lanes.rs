//! How many lanes and threads the link uses. A lane costs a block on the GPU, and a ring and a
//! connection for each peer and direction.

use super::job::MOST_LANES;
use rsccl_core::Rank;
use rsccl_core::schedule::Topology;

/// The connections that a rank makes to all the peers of one call, unless those are very many.
const CONNECTIONS: usize = 72;
const MOST_THREADS: usize = 8;

/// Equal on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lanes {
    /// For the calls in which a rank talks to one rank of each host.
    pub collectives: usize,
    /// For sends and receives, which may go to any rank.
    pub transfers: usize,
}

impl Lanes {
    pub fn new(hosts: &Topology, blocks: usize, is_pair: bool) -> Self {
        // A rank may have receives from many peers under way, each of which holds its blocks.
        let blocks = if is_pair { blocks / 3 } else { blocks };
        let among = |peers: usize| blocks.min(CONNECTIONS / peers).clamp(2, MOST_LANES);
        Self {
            collectives: among(hosts.domains() - 1),
            transfers: among(hosts.size() - hosts.widest()),
        }
    }

    /// The most that any call uses with `peer`.
    pub fn with(self, peer: Rank, hosts: &Topology) -> usize {
        let are_alike = hosts.size() == hosts.domains() * hosts.widest();
        let is_on_another_rail = are_alike && hosts.place(peer).1 != hosts.member();
        if is_on_another_rail { self.transfers } else { self.collectives }
    }

    /// The program keeps one of the rank's `cores`, and the threads get equally many lanes.
    pub fn threads(self, cores: usize) -> usize {
        let most = cores.saturating_sub(1).clamp(1, MOST_THREADS);
        self.collectives.div_ceil(self.collectives.div_ceil(most))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_stay_few_as_hosts_and_ranks_grow() {
        for (count, each, collectives, transfers) in
            [(2, 1, 24, 24), (4, 8, 24, 3), (16, 1, 4, 4), (64, 8, 2, 2)]
        {
            let hosts = Topology::new(0, (0..count * each).map(|rank| Some(rank / each)));
            let lanes = Lanes::new(&hosts, 26, false);
            assert_eq!(lanes, Lanes { collectives, transfers });
            assert_eq!(
                [each, hosts.size() - 1].map(|peer| lanes.with(peer, &hosts)),
                [collectives, transfers]
            );
        }
    }

    #[test]
    fn threads_keep_within_the_cores() {
        let lanes = Lanes { collectives: 24, transfers: 24 };
        assert_eq!([0, 1, 2, 4, 8, 64].map(|cores| lanes.threads(cores)), [1, 1, 1, 3, 6, 8]);
    }
}
