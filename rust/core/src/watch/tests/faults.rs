use super::world::{Node, State, World, op, transfer};
use crate::DeviceKind::{Cpu, Gpu};
use crate::Kind::{AllReduce, Recv, Send};
use crate::watch::Elsewhere;
use crate::{Op, Rank};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::time::Duration;

const MANY: usize = 2048;

/// All but `absent` wait in an all_reduce, and time out at the same instant.
fn time_out_without(world: &mut World, absent: &[Rank]) {
    let (sum, size) = (op(AllReduce, 4), world.nodes.len());
    let waiting: Vec<_> = (0..size).filter(|rank| !absent.contains(rank)).collect();
    for &rank in &waiting {
        world.begin(rank, Cpu, &sum);
    }
    world.pass(200);
    waiting.iter().for_each(|&rank| world.time_out(rank, Cpu, &sum));
}

#[test]
fn thousands_hear_of_a_death_at_once_over_few_links() {
    let mut world = World::new(MANY);
    assert!(world.nodes.iter().all(|node| node.monitor.links().count() <= 22));
    world.kill(0);
    world.states[1] = State::Stopped;
    world.pass(200);
    world.expect(&["group g: rank 0, pid 0, died"]);
    assert!(world.nodes.iter().all(|node| node.sent <= 2 * 22));
}

#[test]
fn thousands_learn_of_every_rank_that_died_with_a_host() {
    let (mut world, dead) = (World::new(MANY), Vec::from_iter((0..8).chain([700, 1333])));
    dead.iter().for_each(|&rank| world.kill(rank));
    world.pass(200);
    for rank in world.running() {
        assert_eq!(world.nodes[rank].failure.as_ref().unwrap().lost_ranks(), dead);
    }
}

#[test]
fn the_first_rank_to_be_killed_is_logged_at_once() {
    let mut world = World::new(3);
    world.kill(2);
    world.pass(1);
    assert_eq!(world.nodes[0].warnings.len(), 1);
    world.kill(1);
    world.pass(200);
    let Node { warnings, failure, .. } = &world.nodes[0];
    assert_eq!(*warnings, [failure.clone().unwrap().with_lost_ranks([]).message]);
    world.expect(&["rank 2, pid 2, died", "(Lost ranks: 1, 2.)"]);
}

#[test]
fn thousands_that_time_out_together_hold_one_inquiry() {
    let mut world = World::new(MANY);
    (0..MANY).for_each(|rank| world.call(rank, Cpu, &Op::barrier()));
    world.states[0] = State::Stopped;
    time_out_without(&mut world, &[0, 1500]);
    world.pass(600);
    world.expect(&[
        "all_reduce(4 x float32, SUM) #2 timed out on rank 1 after 10.0s, waiting for ranks 0, 1500.",
        "rank 0, pid 0, is stopped or frozen",
        "its last known operation was barrier() #1",
        "rank 1500, pid 1500, is alive; its last operation here was barrier() #1",
    ]);
    assert!(world.nodes[1].failure.as_ref().unwrap().lost_ranks().is_empty());
    let sent: usize = world.nodes.iter().map(|node| node.sent).sum();
    assert!(sent < 400 * MANY, "{} messages a rank", sent / MANY);
}

#[test]
fn a_timeout_shows_where_the_missing_ranks_stand() {
    let mut world = World::new(100);
    (0..100).for_each(|rank| world.stand_at(rank, 10));
    [(7, 20), (8, 20), (50, 30)].into_iter().for_each(|(rank, line)| world.stand_at(rank, line));
    time_out_without(&mut world, &[7, 8, 50]);
    world.pass(50);
    world.expect(&[
        "Python stack of rank 50:\n    main thread: train.py:30 in f\n      called from main.py:2",
        "Python stack of ranks 7, 8:\n    main thread: train.py:20 in f",
        "Python stack of rank 0:\n    main thread: train.py:10 in f",
    ]);
}

#[test]
fn with_no_rank_missing_a_timeout_shows_where_all_stand() {
    let mut world = World::new(3);
    (0..3).for_each(|rank| world.stand_at(rank, 10 + rank as u32 % 2));
    time_out_without(&mut world, &[]);
    world.pass(50);
    world.expect(&[
        "of rank 1:\n    main thread: train.py:11",
        "of ranks 0, 2:\n    main thread: train.py:10",
    ]);
}

#[test]
fn each_side_of_a_partition_names_the_other() {
    let mut world = World::new(64);
    world.states[40..].fill(State::CutOff);
    time_out_without(&mut world, &[]);
    world.pass(1100);
    world.expect(&["waiting for ranks 40-63.", "is unreachable", "(Lost ranks: 40-63.)"]);
    assert!(world.nodes[63].failure.as_ref().unwrap().message.contains("waiting for ranks 0-39."));
}

#[test]
fn a_pipeline_blames_its_first_stage_and_not_the_neighbour() {
    let mut world = World::new(100);
    for rank in 1..100 {
        world.begin(rank, Cpu, &transfer(Recv, rank - 1, 8, 0));
    }
    world.pass(200);
    world.time_out(99, Cpu, &transfer(Recv, 98, 8, 0));
    world.pass(50);
    world
        .expect(&["waiting for rank 98; the hold-up starts at rank 0.\n  rank 0, pid 0, is alive"]);
}

#[test]
fn a_deadlock_shows_both_calls() {
    let mut world = World::new(2);
    world.begin(1, Cpu, &transfer(Recv, 0, 8, 0));
    time_out_without(&mut world, &[1]);
    world.pass(50);
    world.expect(&["waiting for each other", "in recv(8 x float32, from rank 0, tag 0) #1"]);
}

#[test]
fn the_verdict_waits_for_the_cause_from_another_group() {
    let waiting = |cause: Option<&str>| {
        let (group, call, cause) = ("h".into(), "barrier() #1".into(), cause.map(Into::into));
        Some(Elsewhere::Waiting { group, call, age: Duration::from_secs(9), cause })
    };
    let mut world = World::new(3);
    world.nodes[2].elsewhere = waiting(None);
    time_out_without(&mut world, &[2]);
    world.pass(600);
    world.nodes[2].elsewhere = waiting(Some("rank 7 is stopped"));
    world.pass(100);
    world.expect(&["it has waited 9.0s in group h, in barrier() #1:\n    rank 7 is stopped"]);
}

#[test]
fn a_skipped_graph_replay_is_blamed_on_the_rank_that_did_not_time_out() {
    let (mut world, sum) = (World::new(3), op(AllReduce, 4));
    (0..3).for_each(|rank| world.call(rank, Gpu, &sum));
    world.time_out(0, Gpu, &sum);
    world.pass(100);
    world.time_out(2, Gpu, &sum);
    world.pass(500);
    world.expect(&["timed out on rank 0 after 10.0s, waiting for rank 1."]);
}

#[test]
fn a_slow_rank_earns_one_warning_and_no_failure() {
    let mut world = World::new(5);
    let tickets: Vec<_> = (0..4).map(|rank| world.begin(rank, Cpu, &Op::barrier())).collect();
    world.pass(4900);
    world.expect_calm();
    world.pass(5000);
    world.call(4, Cpu, &Op::barrier());
    tickets.into_iter().enumerate().for_each(|(rank, ticket)| world.end(rank, ticket));
    world.pass(2000);
    for (rank, node) in world.nodes.iter().enumerate() {
        assert_eq!((&node.failure, node.warnings.len()), (&None, usize::from(rank < 4)));
        assert!(node.warnings.iter().all(|warning| warning.contains("waiting for rank 4.")));
    }
}

#[test]
fn a_pause_brings_no_warning_nearer() {
    let mut world = World::new(2);
    world.begin(0, Cpu, &Op::barrier());
    world.pass(3000);
    world.pause(Duration::from_secs(3600));
    world.pass(1900);
    world.expect_calm();
    world.pass(300);
    assert!(world.nodes[0].warnings[0].contains("has taken 5.0s of its 10.0s"));
}

#[test]
fn a_departed_sender_fails_only_the_receive_that_it_never_served() {
    let mut world = World::new(32);
    world.call(13, Cpu, &transfer(Send, 0, 8, 0));
    world.leave(13);
    let ticket = world.begin(0, Cpu, &transfer(Recv, 13, 8, 0));
    world.pass(3000);
    world.end(0, ticket);
    world.expect_calm();
    world.begin(0, Cpu, &transfer(Recv, 13, 8, 0));
    world.pass(200);
    world.expect(&["rank 0 cannot finish recv(8 x float32, from rank 13, tag 0) #2: rank 13"]);
}

#[test]
fn a_rank_that_leaves_in_the_middle_of_a_call_is_named() {
    let mut world = World::new(3);
    for rank in 0..3 {
        world.begin(rank, Cpu, &Op::barrier());
    }
    world.leave(1);
    world.pass(1100);
    world.expect(&["rank 1, pid 1, left", "in the middle of barrier() #1"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

    /// However ranks leave, no alarm is raised and the last two still watch each other.
    #[test]
    fn the_overlay_outlasts_departures(
        order in (2..80usize).prop_flat_map(|size| Just(Vec::from_iter(0..size)).prop_shuffle()),
        pauses in prop::collection::vec(prop_oneof![4 => Just(0), 1 => 0..150u32], 80),
    ) {
        let mut world = World::new(order.len());
        (0..order.len()).for_each(|rank| world.call(rank, Gpu, &op(AllReduce, 4)));
        for (&rank, pause) in order[2..].iter().zip(pauses) {
            world.leave(rank);
            world.pass(pause);
        }
        world.pass(500);
        world.expect_calm();
        world.kill(order[0]);
        world.pass(200);
        world.expect(&[&format!("rank {0}, pid {0}, died", order[0])]);
    }
}
