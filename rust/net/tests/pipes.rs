//! Pumps between rings, with this thread as the device at both ends.

use rsccl_core::{Error, Roster, Supervisor, Symptom};
use rsccl_net::Listener;
use rsccl_net::tcp::{Client, Demand, Direction, Pumps, Ring};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

const LANES: usize = 3;
/// The words of a ring that hold its head, its tail and its first bytes.
const HEAD: usize = 0;
const TAIL: usize = 16;
const DATA: usize = 32;

struct Busy;

impl Supervisor for Busy {
    fn diagnose(&self, symptom: Symptom) -> Error {
        symptom.into_error()
    }
}

impl Client for Busy {
    fn demand(&self, _: usize) -> Demand {
        Demand::Pending
    }
}

/// Rank 0's rings lead to rank 1's, over two interfaces.
fn ends(secrets: [u8; 2]) -> [(Pumps, Vec<&'static [AtomicU64]>); 2] {
    let mut listeners = [0, 1].map(|_| [0, 1].map(|_| Listener::bind().unwrap()).into_iter());
    let endpoints =
        [0, 1].map(|at| listeners.each_ref().map(|it| it.as_slice()[at].endpoint()).to_vec());
    [(0, Direction::Out), (1, Direction::In)].map(|(rank, direction)| {
        let roster =
            Roster { id: 1, secret: [secrets[rank]; 32], rank, hosts: vec![], peer_info: vec![] };
        let interfaces = listeners[rank].by_ref().zip(endpoints.clone()).collect();
        let pumps = Pumps::start(interfaces, &roster, 2 - rank, Arc::new(Busy)).unwrap();
        let attach = |lane| {
            let words = &*Vec::leak((0..Ring::BYTES / 8).map(|_| AtomicU64::new(0)).collect());
            let ring = Ring { addr: words.as_ptr() as usize };
            // SAFETY: the ring is never freed.
            unsafe { pumps.attach(1 - rank, lane as u8, lane, direction, ring) }.unwrap();
            words
        };
        let rings = (0..LANES).map(attach).collect();
        (pumps, rings)
    })
}

fn eventually(is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn each_lane_keeps_its_own_bytes_and_shows_when_they_end() {
    let [(sender, outgoing), (receiver, incoming)] = ends([7, 7]);
    for (ring, word) in outgoing.iter().zip(100..) {
        ring[DATA].store(word, SeqCst);
        ring[HEAD].store(8, SeqCst);
        eventually(|| ring[TAIL].load(SeqCst) == 8);
    }
    drop(sender);
    for (ring, word) in incoming.iter().zip(100..) {
        eventually(|| ring[HEAD].load(SeqCst) == 1 << 63 | 8);
        assert_eq!(ring[DATA].load(SeqCst), word);
    }
    assert_eq!(receiver.end_of(0).unwrap(), "it closed the connection");
}

#[test]
fn nothing_is_sent_to_an_end_that_lacks_the_secret() {
    let [(sender, outgoing), (_receiver, incoming)] = ends([7, 8]);
    outgoing[0][HEAD].store(8, SeqCst);
    eventually(|| outgoing[0][TAIL].load(SeqCst) == 1 << 63);
    assert!(sender.end_of(1).unwrap().contains("does not belong to this job"));
    assert_eq!(incoming[0][HEAD].load(SeqCst), 0);
}
