#[allow(dead_code)]
mod fixture;

use fixture::{LONG, group};
use rsccl_core::{ErrorKind, SideChannel};
use std::time::Duration;

#[test]
fn blobs_wait_for_their_receiver_and_are_taken_once() {
    for size in [1, 2, 12] {
        let (members, large) = (group(size), vec![9; 64 << 10]);
        members[size - 1].broadcast("all", &large).unwrap();
        for (from, member) in members.iter().enumerate() {
            (0..size).for_each(|to| member.send(to, "one", &[from as u8, to as u8]).unwrap());
        }
        for (to, member) in members.iter().enumerate() {
            for from in 0..size {
                assert_eq!(member.receive(from, "one", LONG), Some(vec![from as u8, to as u8]));
                assert_eq!(member.receive(from, "one", Duration::ZERO), None);
            }
            if to != size - 1 {
                assert_eq!(member.receive(size - 1, "all", LONG).as_ref(), Some(&large));
            }
            assert_eq!(member.receive(size - 1, "all", Duration::from_millis(1)), None);
        }
    }
}

#[test]
fn a_blob_needs_a_rank_and_a_group() {
    let members = group(2);
    assert_eq!(members[0].send(2, "k", &[]).unwrap_err().kind, ErrorKind::InvalidArgument);
    members[0].leave();
    assert_eq!(members[0].send(1, "k", &[]).unwrap_err().kind, ErrorKind::Aborted);
}
