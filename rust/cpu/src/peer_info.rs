//! What each rank publishes, and what every rank concludes from all of it.

use rsccl_core::schedule::{Layout, Sizes, Topology};
use rsccl_core::{Error, Rank, Result, Roster};
use rsccl_net::VERSION;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::io;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Stands for one kernel and network namespace, within which segments can be handed over.
    pub machine: u64,
    pub listener: rsccl_net::Endpoint,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Sharing {
    Off,
    Failed { errno: i32 },
    Ready { socket_id: u64, bytes: usize },
}

impl PeerInfo {
    /// A rank that could not prepare publishes why.
    pub fn encode(info: Result<&Self, &Error>) -> Vec<u8> {
        postcard::to_stdvec(&(VERSION, info)).expect("peer info has an encoding")
    }

    pub fn decode(rank: Rank, bytes: &[u8]) -> Result<Self> {
        let malformed =
            |cause| Error::system(format_args!("reading rank {rank}'s peer info"), cause);
        match postcard::take_from_bytes::<&str>(bytes).map_err(malformed)? {
            (VERSION, rest) => {
                let info: Result<Self> = postcard::from_bytes(rest).map_err(malformed)?;
                info.map_err(|cause| {
                    Error::system(format_args!("rank {rank} cannot take part"), cause)
                })
            }
            (theirs, _) => Err(Error::unsupported(format_args!(
                "rank {rank} runs rsccl {theirs} and this rank {VERSION}; all ranks need the same \
                 version"
            ))),
        }
    }
}

/// Who shares memory with whom. It follows from the roster alone, so all ranks agree on it.
pub struct Placement<'a> {
    roster: &'a Roster,
    pub peers: Vec<PeerInfo>,
    pub topology: Topology,
    /// Without its addresses.
    pub layout: Layout,
}

impl<'a> Placement<'a> {
    pub fn of(roster: &'a Roster) -> Result<Self> {
        let peers =
            roster.peer_info.iter().enumerate().map(|(rank, info)| PeerInfo::decode(rank, info));
        let peers = peers.collect::<Result<Vec<_>>>()?;
        let offer = |rank: Rank| match peers[rank].sharing {
            Sharing::Ready { bytes, .. } => {
                Some(((roster.hosts[rank], peers[rank].machine), bytes))
            }
            _ => None,
        };
        let mut places = HashMap::new();
        for (place, bytes) in (0..roster.size()).filter_map(offer) {
            let (least, members) = places.entry(place).or_insert((bytes, 0));
            (*least, *members) = (bytes.min(*least), *members + 1);
        }
        let domain = |rank| {
            let (place, _) = offer(rank)?;
            let (bytes, members) = places[&place];
            Some((place, Layout::new(bytes, members, Sizes::TUNED)?))
        };
        let keys = (0..roster.size()).map(|rank| domain(rank).map(|(place, _)| place));
        let topology = Topology::new(roster.rank, keys);
        let layout = domain(roster.rank).map_or(Layout::alone(Sizes::TUNED), |(_, layout)| layout);
        Ok(Self { roster, peers, topology, layout })
    }

    pub fn ranks_on_this_machine(&self) -> usize {
        let ours = self.peers[self.roster.rank].machine;
        self.peers.iter().filter(|info| info.machine == ours).count()
    }

    /// The members of this rank's domain, each with its socket id.
    pub fn socket_ids(&self) -> Vec<(Rank, u64)> {
        let with_socket_id = |&rank: &Rank| match self.peers[rank].sharing {
            Sharing::Ready { socket_id, .. } => Some((rank, socket_id)),
            _ => None,
        };
        self.topology.neighbours().iter().filter_map(with_socket_id).collect()
    }

    /// A line for each way in which this rank reaches some peers.
    pub fn describe(&self) -> String {
        let mut routes: BTreeMap<String, Vec<Rank>> = BTreeMap::new();
        for peer in (0..self.roster.size()).filter(|&peer| peer != self.roster.rank) {
            routes.entry(self.route(peer)).or_default().push(peer);
        }
        let lines = routes.iter().map(|(route, peers)| format!("{}: {route}", ranks(peers)));
        let lines: Vec<_> = lines.collect();
        if lines.is_empty() { "no peers".into() } else { lines.join("\n") }
    }

    fn route(&self, peer: Rank) -> String {
        let me = self.roster.rank;
        if self.topology.place(peer).0 == self.topology.domain() {
            return format!("shared memory ({} KiB per rank)", self.layout.segment_bytes() / 1024);
        }
        let obstacle = |sharing, whose: &str| match sharing {
            Sharing::Off => format!("{whose} shared-memory size is 0"),
            Sharing::Failed { errno } => {
                let cause = io::Error::from_raw_os_error(errno);
                format!("{whose} shared memory could not be reserved: {cause}")
            }
            Sharing::Ready { .. } => "the shared-memory size is too small for so many ranks".into(),
        };
        let reason = match (self.peers[me].sharing, self.peers[peer].sharing) {
            _ if self.roster.hosts[me] != self.roster.hosts[peer] => "the hosts differ".into(),
            _ if self.peers[me].machine != self.peers[peer].machine => {
                "the host ids are equal, but the machines or network namespaces differ".into()
            }
            (Sharing::Ready { .. }, theirs) => obstacle(theirs, "the peer's"),
            (ours, _) => obstacle(ours, "this rank's"),
        };
        format!("TCP from {}, because {reason}", self.peers[me].listener)
    }
}

/// "rank 1", or "ranks 1-3, 7".
fn ranks(ranks: &[Rank]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let plural = if ranks.len() == 1 { "" } else { "s" };
    format!("rank{plural} {}", runs.collect::<Vec<_>>().join(", "))
}
