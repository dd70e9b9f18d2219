mod fixture;

use fixture::{LONG, Memory, all_reduce, attempt, group, joined};
use rsccl_control::{Member, dump_trace};
use rsccl_core::{
    DeviceKind, Error, ErrorKind, Op, Result, Roster, Signature, Store, Supervisor, Symptom,
};
use rsccl_net::{Claim, Endpoint, Handshake, Secret};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

fn errors(attempts: Vec<Result<(Member, Roster)>>) -> Vec<String> {
    attempts.into_iter().map(|attempt| attempt.err().expect("it joined").message).collect()
}

fn failure(member: &Member) -> Error {
    let (sender, receiver) = mpsc::channel();
    member.on_failure(Box::new(move |error| sender.send(error.clone()).unwrap()));
    receiver.recv_timeout(Duration::from_secs(20)).expect("the group did not fail")
}

#[test]
fn ranks_agree_on_a_fresh_roster_whatever_the_store_holds() {
    let (store, mut ids) = (Memory::default(), Vec::new());
    for size in [1, 2, 3, 13, 13, 5] {
        let (_members, rosters) = joined(&store, size);
        let peers: Vec<_> = (0..size).map(|rank| vec![rank as u8]).collect();
        for (rank, roster) in rosters.iter().enumerate() {
            assert_eq!((roster.id, roster.secret), (rosters[0].id, rosters[0].secret));
            assert_eq!(
                (roster.rank, &roster.peer_info, &roster.hosts),
                (rank, &peers, &vec![0; size])
            );
        }
        assert!(!ids.contains(&rosters[0].id));
        ids.push(rosters[0].id);
    }
}

#[test]
fn set_up_names_exactly_the_ranks_that_never_came() {
    let store = Memory::default();
    joined(&store, 8);
    for (missing, names) in [(vec![0], "rank 0"), (vec![4], "rank 4"), (vec![2, 7], "ranks 2, 7")] {
        let ranks: Vec<_> = (0..8).filter(|it| !missing.contains(it)).map(|it| (it, 8)).collect();
        for message in errors(attempt(&store, &ranks, Duration::from_secs(2))) {
            assert_eq!(
                message,
                format!("group g: set-up timed out after 2.0s: {names} did not join")
            );
        }
    }
}

#[test]
fn ranks_that_expect_different_sizes_are_told_so() {
    for message in errors(attempt(&Memory::default(), &[(0, 2), (1, 3)], LONG)) {
        assert_eq!(message, "group g: rank 0 expects 2 ranks, but rank 1 expects 3");
    }
}

#[test]
fn a_group_that_still_runs_ignores_the_next_one_under_its_name() {
    let store = Memory::default();
    let (old, _) = joined(&store, 4);
    errors(attempt(&store, &[(1, 4), (2, 4)], Duration::from_millis(300)));
    let (new, _) = joined(&store, 4);
    thread::sleep(Duration::from_millis(300));
    assert!(old.iter().chain(&new).all(|member| member.failure().is_none()));
    old[0].diagnose(Symptom::Known(Error::new(ErrorKind::Aborted, "aborted")));
    assert!(old[1..].iter().all(|member| failure(member).message.contains("rank 0 aborted")));
}

/// This also pins the layout of the key, which every release must be able to read.
#[test]
fn a_rank_of_another_version_is_named() {
    let store = Memory::default();
    let other_version = || {
        let bytes = loop {
            match store.get("rsccl/g/contact/0").unwrap() {
                Some(bytes) => break bytes,
                None => thread::yield_now(),
            }
        };
        let (_format, endpoint, group, key, member): (u8, Endpoint, u128, Secret, u64) =
            postcard::from_bytes(&bytes).unwrap();
        let claim = Claim { group, from: 1, to: member as usize };
        let mut handshake = Handshake::dial_as("0.0.1", claim, &key);
        let stream = rsccl_net::connect(&endpoint).unwrap();
        while let Ok(None) = handshake.advance(&*stream, |_| None) {
            thread::yield_now();
        }
    };
    let messages = thread::scope(|scope| {
        scope.spawn(other_version);
        errors(attempt(&store, &[(0, 2)], LONG))
    });
    assert!(messages[0].contains("but rank 1 runs rsccl 0.0.1; install"), "{messages:?}");
}

#[test]
fn everyone_learns_who_aborted() {
    let members = group(9);
    let own = members[5].diagnose(Symptom::Known(Error::new(ErrorKind::Aborted, "aborted")));
    assert_eq!(own.message, "group g: aborted");
    assert_eq!(failure(&members[2]).message, "group g: rank 5 aborted the group");
}

#[test]
fn a_timeout_names_the_absent_rank_and_its_last_call() {
    let (members, op) = (group(3), all_reduce(4));
    members
        .iter()
        .for_each(|member| member.end(member.begin(DeviceKind::Cpu, &Op::barrier(), LONG)));
    members[0].begin(DeviceKind::Cpu, &op, LONG);
    members[2].begin(DeviceKind::Cpu, &op, LONG);
    let (call, after) = (Signature::of(&op), Duration::from_secs(1));
    let error = members[2].diagnose(Symptom::Stalled {
        device: DeviceKind::Cpu,
        call,
        after,
        waiting_for: vec![0],
    });
    assert!(
        error.message.contains("#2 timed out on rank 2 after 1.0s, waiting for rank 1"),
        "{error}"
    );
    assert!(error.message.contains("its last operation here was barrier() #1"), "{error}");
    assert_eq!(failure(&members[1]), error);
}

#[test]
fn leaving_fails_only_those_who_wait_for_the_leaver() {
    let members = group(2);
    members[1].end(members[1].begin(DeviceKind::Cpu, &all_reduce(4), LONG));
    members[1].leave();
    let ticket = members[0].begin(DeviceKind::Cpu, &all_reduce(4), LONG);
    thread::sleep(Duration::from_millis(400));
    members[0].end(ticket);
    assert_eq!(members[0].failure(), None);

    members[0].begin(DeviceKind::Cpu, &Op::barrier(), LONG);
    let error = failure(&members[0]);
    assert!(error.message.contains("rank 0 cannot finish barrier() #2: rank 1, pid "), "{error}");
}

#[test]
fn one_bad_gpu_call_among_many_is_found_though_its_rank_leaves_at_once() {
    let (members, began) = (group(3), Instant::now());
    for number in 1..=50_000 {
        for (rank, member) in members.iter().enumerate() {
            let count = if (rank, number) == (1, 49_999) { 1008 } else { 1000 };
            member.end(member.begin(DeviceKind::Gpu, &all_reduce(count), LONG));
        }
    }
    members[1].leave();
    let error = failure(&members[2]);
    let bad_call = "rank 1 called GPU all_reduce(1008 x float32, SUM) #49999";
    assert!(error.message.contains(bad_call), "{error} after {:?}", began.elapsed());
}

#[test]
fn the_trace_holds_finished_and_unfinished_calls() {
    let (members, rosters) = joined(&Memory::default(), 1);
    members[0].end(members[0].begin(DeviceKind::Cpu, &all_reduce(4), LONG));
    members[0].begin(DeviceKind::Gpu, &Op::barrier(), LONG);
    let path = dump_trace(Some(env!("CARGO_TARGET_TMPDIR").as_ref())).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    std::fs::remove_file(path).unwrap();
    let id = format!("{:032x}", rosters[0].id);
    let group = trace["groups"].as_array().unwrap().iter().find(|it| it["id"] == *id).unwrap();
    let calls = &group["operations"];
    assert_eq!(calls[0]["call"], "all_reduce(4 x float32, SUM)");
    assert!(calls[0]["ended_us"].is_u64() && calls[1]["ended_us"].is_null());
}
