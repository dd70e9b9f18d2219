#[allow(dead_code)]
mod fixture;

use fixture::{LONG, all_reduce, group};
use rsccl_control::Member;
use rsccl_core::watch::{Peers, Scope};
use rsccl_core::{DeviceKind, ErrorKind, Kind, Op, ReduceOp, Result, Signature};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

/// Makes a GPU call that finishes at once, and holds the thread for it.
fn blocking(member: &Member, op: &Op, limit: Duration) -> Result<()> {
    member.end(member.begin(DeviceKind::Gpu, op, limit));
    let scope = match op.peer.filter(|_| op.kind.is_point_to_point()) {
        Some(peer) => Scope { collectives: 0, transfers: Peers::One(peer) },
        None => Scope { collectives: member.gpu_collectives(), transfers: Peers::None },
    };
    member.await_comparison(scope, Signature::of(op), limit, &|| false)
}

#[test]
fn the_call_that_differs_raises_on_every_rank() {
    for size in [2, 7] {
        let (members, sound) = (group(size), &Barrier::new(size));
        thread::scope(|scope| {
            for (rank, member) in members.iter().enumerate() {
                scope.spawn(move || {
                    (0..20).for_each(|_| blocking(member, &all_reduce(4), LONG).unwrap());
                    sound.wait();
                    let reduce = if rank == 1 { ReduceOp::Max } else { ReduceOp::Sum };
                    let error =
                        blocking(member, &Op { reduce, ..all_reduce(4) }, LONG).unwrap_err();
                    let side = "rank 1 called GPU all_reduce(4 x float32, MAX) #21";
                    assert!(error.message.contains(side), "{error}");
                });
            }
        });
    }
}

#[test]
fn a_send_does_not_wait_for_its_receive_which_then_finds_the_difference() {
    let members = group(8);
    let transfer = |kind, peer, tag| Op { kind, peer: Some(peer), tag, ..all_reduce(4) };
    blocking(&members[0], &transfer(Kind::Send, 3, 1), LONG).unwrap();
    members[0].leave();
    let error = blocking(&members[3], &transfer(Kind::Recv, 0, 2), LONG).unwrap_err();
    assert!(error.message.contains("tag 1) #1") && error.message.contains("tag 2) #1"), "{error}");
}

#[test]
fn a_rank_that_made_the_call_and_left_holds_up_nobody() {
    let members = group(3);
    for member in &members[1..] {
        member.end(member.begin(DeviceKind::Gpu, &all_reduce(4), LONG));
        member.leave();
    }
    assert_eq!(blocking(&members[0], &all_reduce(4), LONG), Ok(()));
}

#[test]
fn a_rank_that_never_makes_the_call_is_named() {
    let members = group(3);
    members[1].end(members[1].begin(DeviceKind::Gpu, &all_reduce(4), LONG));
    let error = blocking(&members[0], &all_reduce(4), Duration::from_millis(200)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Timeout);
    assert!(error.message.contains("#1 timed out on rank 0"), "{error}");
    assert!(error.message.contains("waiting for rank 2"), "{error}");
}
