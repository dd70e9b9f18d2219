use crate::Rank;

/// What the ranks of a group know of each other once all have joined. Only `rank` differs.
#[derive(Clone)]
pub struct Roster {
    /// Random, and new for every group, even one that reuses a name and a store.
    pub id: u128,
    /// Proves on a connection that its other end belongs to the group.
    pub secret: [u8; 32],
    pub rank: Rank,
    /// Each rank's host. Hosts are numbered from zero in order of first appearance.
    pub hosts: Vec<u32>,
    /// What each rank's CPU transport published about itself.
    pub peer_info: Vec<Vec<u8>>,
}

impl Roster {
    pub fn size(&self) -> usize {
        self.hosts.len()
    }
}
