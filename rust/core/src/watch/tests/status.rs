use super::world::{State, World, op, transfer};
use crate::DeviceKind::Cpu;
use crate::Kind::{AllReduce, Recv};
use crate::{Op, Rank};

/// Rank 5 is stopped and the last rank is elsewhere. All others wait for the two.
fn stalled(size: usize) -> World {
    let mut world = World::new(size);
    (0..size).for_each(|rank| world.call(rank, Cpu, &Op::barrier()));
    world.pass(60);
    world.states[5] = State::Stopped;
    for rank in (0..size - 1).filter(|&rank| rank != 5) {
        world.begin(rank, Cpu, &op(AllReduce, 4));
        world.stand_at(rank, 10);
    }
    world.stand_at(size - 1, 20);
    world.pass(140);
    world.nodes.iter_mut().for_each(|node| (node.sent, node.bytes_sent) = (0, 0));
    world
}

#[test]
fn thousands_fold_into_a_few_lines_for_n_log_n_traffic() {
    let mut costs = Vec::new();
    for size in [64, 512, 4096] {
        let mut world = stalled(size);
        let (status, milliseconds) = world.status(3);
        let last = size - 1;
        let expected = format!(
            "{size} ranks in group g, asked through rank 3
rank 5: stopped or frozen: its host answers and it does not; HOLDS UP OTHERS
  pid 5, last known to have called barrier() #1 of group g
rank {last}: not waiting in rsccl; HOLDS UP OTHERS
  pid {last}, called barrier() #1 of group g, 201.0ms ago
  main thread: train.py:20 in f
    called from main.py:2 in f
    inside threading.py:1 in f
ranks 0-4, 6-{}: waiting for ranks 5, {last}
  rank 0, pid 0, for 142.0ms in all_reduce(4 x float32, SUM) #2 of group g
  main thread: train.py:10 in f
    inside threading.py:1 in f",
            last - 1
        );
        assert_eq!(status.to_string(), expected);
        assert!(milliseconds <= 500, "{milliseconds} ms");
        world.expect_calm();
        let n_log_n = size * size.ilog2() as usize;
        let messages: usize = world.nodes.iter().map(|node| node.sent).sum();
        let bytes: usize = world.nodes.iter().map(|node| node.bytes_sent).sum();
        println!("{size} ranks: {messages} messages, {bytes} bytes, {milliseconds} ms");
        costs.push((messages.div_ceil(n_log_n), bytes.div_ceil(n_log_n)));
    }
    assert!(costs.iter().all(|&(messages, bytes)| messages <= 3 && bytes <= 100), "{costs:?}");
}

#[test]
fn thousands_of_different_states_still_fit_one_screen() {
    let mut world = stalled(4096);
    (6..3000).for_each(|rank| world.stand_at(rank, 100 + rank as u32));
    let (status, _) = world.status(0);
    assert_eq!(status.states.iter().map(|state| state.ranks.len()).sum::<usize>(), 4096);
    let text = status.to_string();
    assert!(text.lines().count() <= 24 && text.lines().all(|line| line.len() <= 100), "{text}");
    for phrase in ["rank 5: stopped", "train.py:20", "ranks 0-4, 3000-4094: waiting", "see --json"]
    {
        assert!(text.contains(phrase), "{text}");
    }
}

#[test]
fn a_pipeline_folds_although_each_rank_waits_for_another() {
    let mut world = World::new(100);
    for rank in 1..100 {
        world.begin(rank, Cpu, &transfer(Recv, rank - 1, 8, 0));
    }
    world.pass(200);
    let text = world.status(99).0.to_string();
    let heads: Vec<_> = text.lines().skip(1).filter(|line| !line.starts_with(' ')).collect();
    let expected =
        ["rank 0: not waiting in rsccl; HOLDS UP OTHERS", "ranks 1-99: waiting for ranks 0-98"];
    assert_eq!(heads, expected);
}

/// Runs a collective for each of `late`, at which that rank comes 20 ms after the others.
fn arrive_late(world: &mut World, late: &[Rank]) {
    for &late in late {
        let prompt = (0..world.nodes.len()).filter(|&rank| rank != late);
        let tickets: Vec<_> =
            prompt.map(|rank| (rank, world.begin(rank, Cpu, &Op::barrier()))).collect();
        world.pass(20);
        world.call(late, Cpu, &Op::barrier());
        tickets.into_iter().for_each(|(rank, ticket)| world.end(rank, ticket));
        // Prompt calls in between must not push the telling ones out.
        for _ in 0..50 {
            (0..world.nodes.len()).for_each(|rank| world.call(rank, Cpu, &Op::barrier()));
        }
    }
}

#[test]
fn a_rank_is_usually_last_only_if_it_is_last_more_often_than_not() {
    let mut world = World::new(8);
    arrive_late(&mut world, &[6, 6, 6, 1, 2, 3]);
    assert_eq!(world.status(0).0.usually_last, []);
    arrive_late(&mut world, &[6]);
    let text = world.status(0).0.to_string();
    assert!(
        text.contains("usually last in group g: rank 6, by 20.0ms, in 4 of 7 recent"),
        "{text}"
    );
}

#[test]
fn a_failed_group_still_answers() {
    let mut world = World::new(8);
    world.leave(6);
    world.kill(2);
    world.pass(300);
    let text = world.status(0).0.to_string();
    for phrase in ["failed: group g: rank 2, pid 2, died", "\nrank 2: died", "\nrank 6: left ("] {
        assert!(text.contains(phrase), "{text}");
    }
}

#[test]
fn a_survey_names_the_far_side_of_a_partition() {
    let mut world = World::new(64);
    world.states[40..].fill(State::CutOff);
    let (status, _) = world.status(0);
    let unreachable = status
        .states
        .iter()
        .filter(|it| it.detail.as_ref().is_some_and(|it| it.contains("unreachable")));
    let mut ranks: Vec<_> = unreachable.flat_map(|state| state.ranks.clone()).collect();
    ranks.sort_unstable();
    assert_eq!(ranks, Vec::from_iter(40..64));
}
