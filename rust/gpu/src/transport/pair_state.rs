//! Which communicator carries the next send or receive between this rank and one peer.
//!
//! Both ends must choose alike, and neither knows whether the other makes a batch or single calls.
//! A pair *shares* the group's communicator once both have proposed that. Either may ask to *move*
//! to a communicator of their own, which is final. Both then say how many transfers they have put on
//! the shared one, and the one that is behind catches up there first.

use rsccl_core::Kind;
use serde::{Deserialize, Serialize};

/// Sends, then receives.
pub type Counts = [u64; 2];

/// What a rank reports once a graph holds a transfer, since replays cannot be counted.
const FOR_EVER: Counts = [u64::MAX; 2];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proposal {
    /// The batch that makes it sends to the peer and receives from it. Two such connect the pair.
    BothWays,
    OneWay,
}

#[derive(Default)]
pub struct PairState {
    pub proposal: Option<Proposal>,
    pub peer_proposal: Option<Proposal>,
    on_shared: Counts,
    is_in_a_graph: bool,
    /// What each end had put on the shared communicator when it learnt of the move.
    reported: Option<Counts>,
    pub peer_reported: Option<Counts>,
    /// Whether the peer has been asked to make its end of their own communicator.
    pub has_asked_to_connect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The first transfer there, before which the two must connect.
    FirstShared,
    Shared,
    Own,
}

impl PairState {
    pub fn is_moving(&self) -> bool {
        self.reported.is_some()
    }

    /// Whether [`next`](Self::next) can answer.
    pub fn is_settled(&self) -> bool {
        match self.reported {
            Some(_) => self.peer_reported.is_some(),
            None => self.proposal.is_some() && self.peer_proposal.is_some(),
        }
    }

    /// What to tell the peer, unless it has been told.
    pub fn start_move(&mut self) -> Option<Counts> {
        let counts = if self.is_in_a_graph { FOR_EVER } else { self.on_shared };
        (!self.is_moving()).then(|| *self.reported.insert(counts))
    }

    pub fn next(&mut self, kind: Kind, is_captured: bool) -> Route {
        let way = usize::from(kind == Kind::Recv);
        if let (Some(own), Some(peer)) = (self.reported, self.peer_reported)
            && self.on_shared[way] >= own[way].max(peer[1 - way])
        {
            return Route::Own;
        }
        let connects = [self.proposal, self.peer_proposal] == [Some(Proposal::BothWays); 2];
        let route =
            if self.on_shared == [0; 2] && !connects { Route::FirstShared } else { Route::Shared };
        self.on_shared[way] += 1;
        self.is_in_a_graph |= is_captured;
        route
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Kind::{Recv, Send};
    use Route::*;

    fn sharing() -> PairState {
        let (proposal, peer_proposal) = (Some(Proposal::BothWays), Some(Proposal::OneWay));
        PairState { proposal, peer_proposal, ..PairState::default() }
    }

    fn move_both(a: &mut PairState, b: &mut PairState) {
        b.peer_reported = a.start_move();
        assert!(!a.is_settled());
        a.peer_reported = b.start_move();
        assert!(a.is_settled() && b.is_settled() && a.start_move().is_none());
    }

    #[test]
    fn the_end_that_is_behind_catches_up_before_it_moves() {
        let (mut a, mut b) = (sharing(), sharing());
        assert_eq!([Send, Send, Recv].map(|it| a.next(it, false)), [FirstShared, Shared, Shared]);
        move_both(&mut b, &mut a);
        let routes = [Recv, Send, Send, Recv, Recv].map(|it| b.next(it, false));
        assert_eq!(routes, [FirstShared, Shared, Own, Shared, Own]);
        assert_eq!([Send, Recv].map(|it| a.next(it, false)), [Own, Own]);
    }

    #[test]
    fn a_pair_whose_transfer_is_in_a_graph_stays() {
        let (mut a, mut b) = (sharing(), sharing());
        a.next(Send, true);
        move_both(&mut b, &mut a);
        assert_eq!([Recv; 3].map(|it| b.next(it, false)), [FirstShared, Shared, Shared]);
        assert_eq!(a.next(Recv, false), Shared);
    }
}
