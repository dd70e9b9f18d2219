use super::world::naming;
use crate::Rank;
use crate::watch::{Action, Loss, Message, Rendezvous};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

struct Meeting {
    ranks: BTreeMap<Rank, Rendezvous>,
    roll_calls: usize,
}

impl Meeting {
    /// Every rank but the `missing` asks to join its parent, if that has come.
    fn new(size: usize, missing: &[Rank]) -> Self {
        let come = (0..size).filter(|rank| !missing.contains(rank));
        let arrive =
            |rank| (rank, Rendezvous::new(naming(rank, size), vec![], rank as u128, [0; 32]));
        let mut meeting = Self { ranks: come.map(arrive).collect(), roll_calls: 0 };
        for it in meeting.ranks.values_mut() {
            it.sought().into_iter().for_each(|parent| it.request_join(parent));
        }
        meeting.settle();
        meeting
    }

    fn settle(&mut self) {
        let mut active: VecDeque<_> = self.ranks.keys().copied().collect();
        while let Some(from) = active.pop_front() {
            let sender = self.ranks.get_mut(&from).unwrap();
            sender.report();
            for action in std::mem::take(&mut sender.actions) {
                let Action::Send(to, message) = action else { continue };
                self.roll_calls += usize::from(message == Message::RollCall);
                if let Some(receiver) = self.ranks.get_mut(&to) {
                    assert_eq!(receiver.receive(from, message), None);
                    active.push_back(to);
                } else {
                    self.rank(from).lost(to, Loss::Absent);
                }
            }
        }
    }

    fn rank(&mut self, rank: Rank) -> &mut Rendezvous {
        self.ranks.get_mut(&rank).unwrap()
    }

    fn expect(&self, message: &str) {
        for it in self.ranks.values() {
            assert_eq!(it.outcome.clone().unwrap().unwrap_err().message, message);
        }
    }
}

#[test]
fn thousands_meet_with_few_links_each() {
    for it in Meeting::new(2000, &[]).ranks.values() {
        let info = it.outcome.as_ref().unwrap().as_ref().unwrap();
        assert_eq!((info.id, info.peers.len()), (0, 2000));
        assert!(it.neighbours().len() <= 11);
    }
}

#[test]
fn one_short_roll_call_tells_thousands_who_is_missing() {
    let mut meeting = Meeting::new(2000, &[0, 1024, 1999]);
    meeting.rank(700).time_up(Duration::from_secs(9));
    meeting.settle();
    let callers = meeting.ranks.iter().filter(|(_, it)| it.must_call_roll());
    assert_eq!(callers.map(|(rank, _)| *rank).collect::<Vec<_>>(), [512]);
    for rank in 0..2000 {
        if !meeting.rank(512).is_present(rank) {
            meeting.rank(512).call(rank);
            meeting.settle();
        }
    }
    meeting.rank(512).give_up(2000, |_| None);
    meeting.settle();
    meeting.expect("group g: set-up timed out after 9.0s: ranks 0, 1024, 1999 did not join");
    assert!(meeting.roll_calls < 30);
}

#[test]
fn a_death_during_set_up_reaches_all_who_have_come() {
    let mut meeting = Meeting::new(8, &[7]);
    meeting.ranks.remove(&3);
    meeting.rank(2).lost(3, Loss::Closed);
    meeting.settle();
    meeting.expect("group g: rank 3 died during set-up");
}

#[test]
fn a_rank_that_is_claimed_twice_is_reported() {
    let mut meeting = Meeting::new(3, &[2]);
    meeting.rank(0).receive(1, Message::JoinRequest { size: 3, nonce: 99 });
    meeting.settle();
    meeting.expect("group g: two processes joined as rank 1");
}
