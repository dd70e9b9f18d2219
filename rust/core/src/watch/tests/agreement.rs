use super::world::{World, op, transfer};
use crate::DeviceKind::Gpu;
use crate::Kind::{AllReduce, AllToAll, Gather, Recv, Send};
use crate::watch::{Peers, Scope};
use crate::{Buffer, DType, Op, Parts, Rank, ReduceOp};

fn collectives(count: u64) -> Scope {
    Scope { collectives: count, transfers: Peers::None }
}

fn wait(world: &mut World, rank: Rank, scope: Scope) {
    world.drive(rank, |monitor, local| monitor.compare(0, scope, local));
}

fn released(world: &World) -> Vec<Rank> {
    (0..world.nodes.len()).filter(|&rank| world.nodes[rank].compared > 0).collect()
}

#[test]
fn a_wait_ends_in_log_n_rounds_whether_one_rank_waits_or_all() {
    for (size, waiters) in [(2, 0..2), (3, 1..2), (100, 0..100), (100, 41..42)] {
        let mut world = World::new(size);
        (0..size).for_each(|rank| world.call(rank, Gpu, &op(AllReduce, 4)));
        waiters.clone().for_each(|rank| wait(&mut world, rank, collectives(1)));
        world.pass(2 * size.ilog2() + 4);
        assert_eq!(released(&world), Vec::from_iter(waiters));
        world.expect_calm();
    }
}

#[test]
fn no_wait_ends_well_if_any_rank_differs() {
    let sum = op(AllReduce, 4);
    let odd =
        [Op { reduce: ReduceOp::Max, ..sum.clone() }, Op { dtype: DType::I32, ..sum.clone() }];
    for (size, culprit) in [2, 5, 21].into_iter().flat_map(|n| (0..n).map(move |rank| (n, rank))) {
        let mut world = World::new(size);
        for rank in 0..size {
            world.call(rank, Gpu, if rank == culprit { &odd[rank % 2] } else { &sum });
            wait(&mut world, rank, collectives(1));
            world.pass(1);
        }
        world.pass(10);
        assert!(released(&world).is_empty());
        world.expect(&["ranks disagree"]);
    }
}

#[test]
fn a_wait_needs_every_rank_to_make_its_call_but_no_later_one() {
    let mut world = World::new(9);
    (0..8).for_each(|rank| world.call(rank, Gpu, &op(AllReduce, 4)));
    world.call(3, Gpu, &op(AllReduce, 5));
    wait(&mut world, 2, collectives(1));
    wait(&mut world, 3, collectives(2));
    world.pass(500);
    assert!(released(&world).is_empty());
    world.call(8, Gpu, &op(AllReduce, 4));
    world.pass(70);
    assert_eq!(released(&world), [2]);
}

#[test]
fn a_wait_ends_though_other_ranks_leave_meanwhile() {
    for leavers in [vec![1], vec![1, 2, 4, 8], (1..60).collect(), (3..58).collect()] {
        let mut world = World::new(60);
        (0..60).for_each(|rank| world.call(rank, Gpu, &op(AllReduce, 4)));
        wait(&mut world, 0, collectives(1));
        leavers.into_iter().for_each(|rank| world.leave(rank));
        world.pass(1500);
        assert_eq!(released(&world), [0]);
        world.expect_calm();
    }
}

#[test]
fn a_wait_covers_the_parts_of_an_all_to_all() {
    let mut world = World::new(12);
    for rank in 0..12 {
        let part = |from| Buffer { addr: 64, count: 1 + usize::from((from, rank) == (2, 7)) };
        let output = Parts::PerRank((0..12).map(part).collect());
        world.call(rank, Gpu, &Op { output, ..op(AllToAll, 12) });
    }
    (0..12).for_each(|rank| wait(&mut world, rank, collectives(1)));
    world.pass(10);
    assert!(released(&world).is_empty());
    world.expect(&["rank 2 gives 1 x float32 to rank 7, which expects 2"]);
}

#[test]
fn a_transfer_is_compared_with_what_its_peer_has_posted() {
    let with = |peer| Scope { collectives: 0, transfers: Peers::One(peer) };
    let run = |receive: Option<Op>, waiter: Rank, peer_leaves: bool| {
        let mut world = World::new(16);
        world.call(2, Gpu, &transfer(Send, 7, 8, 1));
        receive.into_iter().for_each(|it| world.call(7, Gpu, &it));
        if peer_leaves {
            world.leave(9 - waiter);
        }
        wait(&mut world, waiter, with(9 - waiter));
        world.pass(if peer_leaves { 300 } else { 12 });
        world
    };
    for leaves in [false, true] {
        assert_eq!(released(&run(None, 2, leaves)), [2]);
        for waiter in [2, 7] {
            assert_eq!(released(&run(Some(transfer(Recv, 2, 8, 1)), waiter, leaves)), [waiter]);
            for (count, tag) in [(9, 1), (8, 2)] {
                let world = run(Some(transfer(Recv, 2, count, tag)), waiter, leaves);
                assert!(released(&world).is_empty());
                world.expect(&["ranks disagree"]);
            }
        }
    }
}

#[test]
fn comparing_with_a_thousand_peers_opens_no_link() {
    const SIZE: usize = 1100;
    let mut world = World::new(SIZE);
    let links = world.nodes[0].monitor.links().count();
    for rank in 0..SIZE {
        let count = if rank == 0 { SIZE } else { 1 + usize::from(rank == 683) };
        world.call(rank, Gpu, &Op { peer: Some(0), ..op(Gather, count) });
    }
    world.pass(150);
    world.expect(&["rank 683 gives 2 x float32 to rank 0"]);
    assert_eq!(world.nodes[0].monitor.links().count(), links);
}
