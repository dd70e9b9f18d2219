use super::world::{World, op, transfer};
use crate::DeviceKind::Gpu;
use crate::Kind::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Recv, Scatter, Send};
use crate::{Buffer, DType, Op, Parts, Rank, ReduceOp};

fn parts(counts: impl IntoIterator<Item = usize>) -> Parts {
    Parts::PerRank(counts.into_iter().map(|count| Buffer { addr: 64, count }).collect())
}

/// Every rank makes its call on the GPU, and NCCL notices nothing.
fn after(size: usize, call: impl Fn(Rank) -> Op) -> World {
    let mut world = World::new(size);
    (0..size).for_each(|rank| world.call(rank, Gpu, &call(rank)));
    world.pass(200);
    world
}

#[test]
fn every_field_of_a_collective_is_compared() {
    let (sum, root) = (op(AllReduce, 1000), |root| Op { peer: Some(root), ..op(Broadcast, 4) });
    let uneven = |counts: [usize; 2]| Op { output: parts(counts), ..op(AllGather, 0) };
    for (usual, odd, shown) in [
        (sum.clone(), op(AllReduce, 1008), "all_reduce(1008 x float32, SUM)"),
        (
            sum.clone(),
            Op { reduce: ReduceOp::Max, ..sum.clone() },
            "all_reduce(1000 x float32, MAX)",
        ),
        (sum.clone(), Op { dtype: DType::I32, ..sum.clone() }, "all_reduce(1000 x int32, SUM)"),
        (sum.clone(), Op::barrier(), "barrier()"),
        (root(0), root(1), "broadcast(4 x float32, root 1)"),
        (uneven([2, 3]), uneven([3, 2]), "all_gather(5 x float32, uneven"),
    ] {
        let world = after(300, |rank| if rank == 77 { odd.clone() } else { usual.clone() });
        world.expect(&["ranks disagree", &format!("rank 77 called GPU {shown}")]);
    }
}

#[test]
fn parts_are_compared_pair_by_pair() {
    let exchange = |rank: Rank, extra| Op {
        input: parts((0..5).map(|to| 10 * rank + to)),
        output: parts((0..5).map(|from| 10 * from + rank + usize::from((from, rank) == extra))),
        ..op(AllToAll, 0)
    };
    after(5, |rank| exchange(rank, (9, 9))).expect_calm();
    after(5, |rank| exchange(rank, (3, 1)))
        .expect(&["rank 3 gives 31 x float32 to rank 1, which expects 32 x float32"]);

    for (kind, flow) in
        [(Gather, "rank 3 gives 5 x float32 to rank 1"), (Scatter, "rank 1 gives 4")]
    {
        let rooted = |rank, own| Op { peer: Some(1), ..op(kind, if rank == 1 { 16 } else { own }) };
        after(4, |rank| rooted(rank, 4)).expect_calm();
        after(4, |rank| rooted(rank, 4 + usize::from(rank == 3))).expect(&[flow]);
    }
}

#[test]
fn sends_and_receives_must_agree_in_bytes_and_tags() {
    let run = |receives: [Op; 2]| {
        let mut world = World::new(16);
        for (tag, receive) in (1..).zip(receives) {
            world.call(2, Gpu, &transfer(Send, 7, 8, tag));
            world.call(7, Gpu, &receive);
        }
        world.leave(7);
        world.pass(200);
        world
    };
    let receive = |count, tag| transfer(Recv, 2, count, tag);
    run([receive(8, 1), Op { dtype: DType::F64, ..receive(4, 2) }]).expect_calm();
    run([receive(8, 2), receive(8, 1)]).expect(&["to rank 7, tag 1) #1", "from rank 2, tag 2) #1"]);
    run([receive(8, 1), receive(9, 2)]).expect(&["send(8 x float32", "recv(9 x float32"]);
}

#[test]
fn a_difference_is_found_even_when_one_rank_runs_too_far_ahead_to_remember_it() {
    for bad in [None, Some(5)] {
        let mut world = World::new(2);
        for rank in 0..2 {
            for number in 0..140_000 {
                let count = 4 + usize::from(rank == 0 && Some(number) == bad);
                world.call(rank, Gpu, &op(AllReduce, count));
            }
            world.pass(200);
        }
        match bad {
            None => world.expect_calm(),
            Some(_) => world.expect(&["differ somewhere in their first"]),
        }
    }
}

#[test]
fn a_difference_is_found_even_when_all_who_could_compare_it_have_left() {
    let mut world = World::new(8);
    for rank in 0..8 {
        world.call(rank, Gpu, &op(AllReduce, if (2..6).contains(&rank) { 5 } else { 4 }));
    }
    [1, 2, 5, 6].into_iter().for_each(|rank| world.leave(rank));
    world.pass(500);
    world.expect(&["ranks disagree"]);
}
