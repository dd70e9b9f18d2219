use crate::Rank;
use crate::watch::{
    Action, Candidate, HealthMonitor, Loss, Message, Naming, Rendezvous, StoreRequest,
};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
struct Meeting {
    ranks: BTreeMap<Rank, Rendezvous>,
    /// The ranks whose keys it holds.
    store: BTreeSet<Rank>,
    waited: Duration,
    store_requests: usize,
    messages: usize,
    roll_calls: usize,
    /// A message or a request to the store takes one.
    rounds: usize,
}

fn naming(rank: Rank, members: &Arc<[Rank]>) -> Arc<Naming> {
    Arc::new(Naming::new("g", rank, members.clone()))
}

impl Meeting {
    /// Every rank but the `missing` comes at once.
    fn new(size: usize, missing: &[Rank]) -> Self {
        let mut meeting = Self::default();
        meeting.arrive((0..size).filter(|rank| !missing.contains(rank)), &(0..size).collect());
        meeting
    }

    fn arrive(&mut self, ranks: impl IntoIterator<Item = Rank>, members: &Arc<[Rank]>) {
        let mut active = BTreeSet::new();
        for rank in ranks {
            let rendezvous = Rendezvous::new(naming(rank, members), vec![], rank as u128, [0; 32]);
            self.ranks.insert(rank, rendezvous);
            active.insert(rank);
        }
        self.run(active);
    }

    fn settle(&mut self) {
        self.run(self.ranks.keys().copied().collect());
    }

    fn run(&mut self, mut active: BTreeSet<Rank>) {
        while !active.is_empty() {
            self.rounds += 1;
            let mut in_flight = Vec::new();
            for from in std::mem::take(&mut active) {
                let actions = std::mem::take(&mut self.rank(from).actions);
                in_flight.extend(actions.into_iter().map(|action| (from, action)));
                if self.use_store(from) {
                    active.insert(from);
                }
            }
            for (from, action) in in_flight {
                let Action::Send(to, message) = action else { continue };
                self.messages += 1;
                self.roll_calls += usize::from(matches!(message, Message::RollCall(_)));
                if let Some(receiver) = self.ranks.get_mut(&to) {
                    assert_eq!(receiver.receive(from, message), None);
                    active.insert(to);
                } else {
                    self.rank(from).lost(to, Loss::Absent);
                }
            }
        }
    }

    fn use_store(&mut self, rank: Rank) -> bool {
        let rendezvous = self.ranks.get_mut(&rank).unwrap();
        match rendezvous.store_request(self.waited) {
            None => return false,
            Some(StoreRequest::Publish) => _ = self.store.insert(rank),
            Some(StoreRequest::LookUp(other)) if self.store.contains(&other) => {
                rendezvous.greet(other)
            }
            Some(StoreRequest::LookUp(_)) => {}
            Some(StoreRequest::Withdraw) => {
                self.store.remove(&rank);
                rendezvous.withdrawn();
            }
        }
        self.store_requests += 1;
        true
    }

    fn expect_formed(&self) {
        for it in self.ranks.values() {
            let info = it.outcome.as_ref().unwrap().as_ref().unwrap();
            assert_eq!((info.id, info.peers.len()), (0, self.ranks.len()));
        }
        assert!(self.store.is_empty());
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

/// With `--nocapture` it prints the manual's table.
#[test]
fn start_up_grows_no_faster_than_n_log_n() {
    for size in [256_usize, 2048, 16_384] {
        let (meeting, members, log) =
            (Meeting::new(size, &[]), (0..size).collect(), size.ilog2() as usize);
        meeting.expect_formed();
        // A socket for each link that a rank opens or accepts. Two that cross count twice.
        let (mut sockets, mut hellos) = (vec![0; size], 0);
        for (&rank, rendezvous) in &meeting.ranks {
            let tree = rendezvous.neighbours();
            sockets[rank] += 2 * tree.len();
            for action in HealthMonitor::new(naming(rank, &members), &tree).actions() {
                let Action::Send(peer, _) = action else { continue };
                sockets[rank] += 1;
                sockets[peer] += 1;
                hellos += 2;
            }
        }
        let Meeting { store_requests, rounds, .. } = meeting;
        let (all, most) = (sockets.iter().sum::<usize>(), *sockets.iter().max().unwrap());
        let messages = meeting.messages + hellos;
        println!("| {size} | {store_requests} | {all} | {most} | {messages} | {rounds} |");
        assert!(store_requests < 4 * size && most <= 4 * log);
        assert!(messages <= 4 * size * log && rounds <= 4 * log);
    }
}

#[test]
fn ranks_meet_in_any_order_whatever_keys_were_left() {
    let members = (0..13).collect();
    for (stride, is_stale) in (1..13).flat_map(|stride| [(stride, false), (stride, true)]) {
        let store = (0..13).filter(|_| is_stale).collect();
        let mut meeting = Meeting { store, ..Meeting::default() };
        (1..=13).for_each(|turn| meeting.arrive([turn * stride % 13], &members));
        meeting.expect_formed();
    }
}

#[test]
fn a_long_wait_costs_the_store_next_to_nothing() {
    let mut meeting = Meeting::new(64, &[0]);
    let before = meeting.store_requests;
    for _ in 0..600 {
        meeting.waited += Duration::from_millis(100);
        meeting.settle();
    }
    // Only the six that lack their parent look again: after 1, 2, 4, 8, 16 and 32 seconds.
    assert_eq!(meeting.store_requests - before, 6 * 6);
}

#[test]
fn ranks_that_order_the_members_differently_are_shown_both_lists() {
    let mut meeting = Meeting::default();
    meeting.arrive([0], &[4, 5, 6].into());
    meeting.arrive([1], &[4, 6, 5].into());
    meeting.expect(
        "group g: ranks disagree on its members: global rank 4 lists [4-6], but global rank 6 \
         lists [4, 6, 5]. All ranks must make the same groups, in the same order",
    );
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
    meeting
        .rank(0)
        .receive(Rank::MAX, Message::JoinRequest(Candidate { rank: 1, members: (0..3).collect() }));
    meeting.settle();
    meeting.expect("group g: two processes joined as rank 1");
}
