//! Model checks of the shared-memory protocols. Their own source files are compiled here on top of
//! loom's atomics and a model of the futex. A lost wake-up shows as a deadlock, and a missing
//! ordering as a race on a cell.

#[path = "../src/shm/cursors.rs"]
mod cursors;
#[expect(dead_code)]
#[path = "../src/shm/doorbell.rs"]
mod doorbell;
#[path = "../src/shm/rounds.rs"]
mod rounds;

mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
    use loom::sync::{Condvar, Mutex};
    use std::num::NonZeroU32;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    loom::lazy_static! {
        /// The word and bits of each sleeper.
        static ref SLEEPERS: (Mutex<Vec<(usize, u32)>>, Condvar) = Default::default();
    }

    /// Never times out.
    pub fn futex_wait(word: &AtomicU32, expected: u32, bits: NonZeroU32, _limit: Duration) {
        let (mut sleepers, me) =
            (SLEEPERS.0.lock().unwrap(), (&raw const *word as usize, bits.get()));
        if word.load(Relaxed) == expected {
            sleepers.push(me);
            while sleepers.contains(&me) {
                sleepers = SLEEPERS.1.wait(sleepers).unwrap();
            }
        }
    }

    pub fn futex_wake(word: &AtomicU32, bits: NonZeroU32) {
        let stays =
            |&(addr, wanted): &_| addr != &raw const *word as usize || bits.get() & wanted == 0;
        SLEEPERS.0.lock().unwrap().retain(stays);
        SLEEPERS.1.notify_all();
    }
}

use cursors::{Counter, Cursor};
use doorbell::{Doorbell, Topics};
use loom::cell::UnsafeCell;
use rounds::{Flag, Rounds};
use rsccl_core::schedule::RoundHeader;
use std::sync::Arc;
use std::time::Duration;

/// Explores `threads` threads that run `body` on a fresh `S`, with so many preemptions.
fn explore<S: Default + 'static>(threads: usize, preemptions: usize, body: fn(&S, usize)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let shared = Arc::new(S::default());
        let spawn = |index| {
            let shared = shared.clone();
            loom::thread::spawn(move || body(&shared, index))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        body(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// What a driver does once it has stopped spinning.
fn wait(doorbell: &Doorbell, topics: Topics, mut poll: impl FnMut() -> bool) {
    while !poll() {
        let listening = doorbell.listen(topics);
        if poll() {
            return;
        }
        listening.sleep(Duration::MAX);
    }
}

#[derive(Default)]
struct Place(UnsafeCell<u64>);

impl Place {
    fn swap(&self, value: u64) -> u64 {
        // SAFETY: loom panics unless this access is ordered with all others.
        self.0.with_mut(|place| unsafe { place.replace(value) })
    }

    fn get(&self) -> u64 {
        // SAFETY: loom panics unless this access is ordered with all writes.
        self.0.with(|place| unsafe { *place })
    }
}

#[derive(Default)]
struct Member {
    doorbell: Doorbell,
    flags: [Flag; 2],
    broadcast_slots: [Place; 2],
    slots: [Place; 3],
}

struct ShmDomain(Vec<Member>);

impl Rounds for ShmDomain {
    fn members(&self) -> usize {
        self.0.len()
    }

    fn flag(&self, member: usize, round: u64) -> &Flag {
        &self.0[member].flags[round as usize % 2]
    }

    fn doorbell(&self, member: usize) -> &Doorbell {
        &self.0[member].doorbell
    }
}

struct Of<const MEMBERS: usize>(ShmDomain);

impl<const MEMBERS: usize> Default for Of<MEMBERS> {
    fn default() -> Self {
        Self(ShmDomain((0..MEMBERS).map(|_| Member::default()).collect()))
    }
}

fn take_part(domain: &ShmDomain, me: usize, rounds: u64) {
    let value = |member: usize, round: u64| 10 * round + member as u64;
    let peers = (0..domain.members()).filter(|&peer| peer != me);
    let broadcast_slot =
        |member: usize, round: u64| &domain.0[member].broadcast_slots[round as usize % 2];
    let slot = |peer: usize, round: u64| match round % 2 {
        0 => &domain.0[me].slots[peer],
        _ => &domain.0[peer].slots[me],
    };
    for round in 1..=rounds {
        for peer in peers.clone() {
            let found = slot(peer, round).swap(value(me, round));
            assert_eq!(found, if round > 1 { value(peer, round - 1) } else { 0 });
        }
        broadcast_slot(me, round).swap(value(me, round));
        domain
            .flag(me, round)
            .publish(round, RoundHeader { word: value(me, round), ..RoundHeader::default() });
        wait(domain.doorbell(me), Topics::COLLECTIVES, || domain.has_finished(me, round));
        for peer in peers.clone() {
            assert_eq!(domain.flag(peer, round).header().word, value(peer, round));
            assert_eq!(broadcast_slot(peer, round).get(), value(peer, round));
        }
    }
}

#[test]
fn two_members_reuse_flags_broadcast_slots_and_slots_safely() {
    explore(2, 2, |Of::<2>(domain), me| take_part(domain, me, 3));
}

#[test]
fn whoever_sees_the_round_finish_wakes_all_sleepers() {
    explore(3, 1, |Of::<3>(domain), me| take_part(domain, me, 1));
}

#[derive(Default)]
struct Channel {
    counters: [Counter; 2],
    doorbells: [Doorbell; 2],
    bytes: [Place; 2],
}

#[test]
fn a_ring_delivers_in_order_across_its_wrap() {
    const LENGTH: u64 = 4;
    explore(2, 2, |channel: &Channel, end| {
        let mut cursor = [Cursor::writer, Cursor::reader][end](channel.bytes.len());
        let mut passed = 0;
        while passed < LENGTH {
            wait(&channel.doorbells[end], Topics::TRANSFERS, || {
                let stretch =
                    cursor.take(&channel.counters[1 - end], 1 + passed as usize % 2 * end);
                for byte in &channel.bytes[stretch.clone()] {
                    passed += 1;
                    assert_eq!(byte.swap([passed, 0][end]), [0, passed][end]);
                }
                !stretch.is_empty()
            });
            cursor.commit(&channel.counters[end]);
            channel.doorbells[1 - end].ring(Topics::TRANSFERS);
        }
    });
}

#[test]
fn sleepers_on_one_doorbell_each_hear_their_own_topic() {
    explore(3, 3, |(doorbell, news): &(Doorbell, [sync::AtomicU32; 2]), thread| {
        let topics = [Topics::COLLECTIVES, Topics::TRANSFERS];
        let relaxed = std::sync::atomic::Ordering::Relaxed;
        if thread < 2 {
            return wait(doorbell, topics[thread], || news[thread].load(relaxed) == 1);
        }
        for (news, topic) in news.iter().zip(topics) {
            news.store(1, relaxed);
            doorbell.ring(topic);
        }
    });
}
