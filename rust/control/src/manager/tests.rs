//! Handshakes that are cut short.

use super::*;
use mio::{Events, Poll};

/// The link from the first node to the second.
const LINK: Link = (10, 1);

struct Node {
    poll: Poll,
    manager: ConnectionManager,
    contact: Contact,
    began: Instant,
}

impl Node {
    fn pair() -> [Self; 2] {
        [0, 1].map(|rank| {
            let (poll, member) = (Poll::new().unwrap(), LINK.0 + rank as MemberId);
            let mut manager = ConnectionManager::new(poll.registry().try_clone().unwrap()).unwrap();
            manager.add_member(member, rank);
            Self { poll, contact: manager.contact(member), manager, began: Instant::now() }
        })
    }

    fn run_briefly(&mut self) {
        assert!(self.began.elapsed() < Duration::from_secs(30), "it never happened");
        let mut events = Events::with_capacity(8);
        self.poll.poll(&mut events, Some(Duration::from_millis(1))).unwrap();
        events.iter().for_each(|event| self.manager.ready(event.token()));
        self.manager.flush();
    }

    fn next_event(&mut self, mut meanwhile: impl FnMut()) -> Event {
        while self.manager.events.is_empty() {
            meanwhile();
            self.run_briefly();
        }
        self.manager.events.pop_front().unwrap().1
    }
}

#[test]
fn a_process_that_dies_before_it_answers_is_absent_and_not_unreachable() {
    let [mut own, peer] = Node::pair();
    own.manager.send(LINK, Some(&peer.contact), Message::Hello);
    own.run_briefly();
    drop(peer);
    assert!(matches!(own.next_event(|| {}), Event::Lost(Loss::Absent)));
}

#[test]
fn a_process_that_hangs_up_once_still_gets_its_message() {
    let [mut own, mut peer] = Node::pair();
    own.manager.send(LINK, Some(&peer.contact), Message::Hello);
    while peer.manager.listener.accept().unwrap().is_none() {
        own.run_briefly();
    }
    assert!(matches!(peer.next_event(|| own.run_briefly()), Event::Received(Message::Hello)));
    assert!(own.manager.events.is_empty());
}

#[test]
fn a_dialer_that_is_slow_with_its_proof_is_not_swept_out_with_the_strays() {
    let [mut own, mut peer] = Node::pair();
    let _stray = connect(&peer.contact.endpoint).unwrap();
    own.manager.send(LINK, Some(&peer.contact), Message::Hello);
    while peer.manager.connections.values().all(Connection::is_stray) {
        own.run_briefly();
        peer.run_briefly();
    }
    peer.manager.connections.values_mut().for_each(|it| it.since -= 2 * IDLE_LIMIT);
    peer.manager.sweep();
    assert_eq!(peer.manager.connections.len(), 1);
    assert!(matches!(peer.next_event(|| own.run_briefly()), Event::Received(Message::Hello)));
}

#[test]
fn one_that_always_hangs_up_is_given_up() {
    let [mut own, peer] = Node::pair();
    own.manager.send(LINK, Some(&peer.contact), Message::Hello);
    let mut dials = 0;
    let event = own.next_event(|| dials += peer.manager.listener.accept().unwrap().iter().count());
    assert!(matches!(event, Event::Lost(Loss::Broken(_))));
    assert_eq!(dials, MOST_DIALS as usize);
}

#[test]
fn a_death_in_the_middle_of_a_second_handshake_is_a_death() {
    let [mut own, mut peer] = Node::pair();
    let unanswered = Listener::bind().unwrap();
    let contact = Contact { endpoint: unanswered.endpoint(), ..peer.contact };
    own.manager.send(LINK, Some(&contact), Message::Hello);
    peer.manager.send((peer.contact.member, 0), Some(&own.contact), Message::Hello);
    own.next_event(|| peer.run_briefly());
    drop(peer);
    while own.manager.connections.len() > 1 {
        own.run_briefly();
    }
    drop(unanswered);
    assert!(matches!(own.next_event(|| {}), Event::Lost(Loss::Closed)));
}
