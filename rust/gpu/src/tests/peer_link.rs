//! The peer link's real kernels, on both kinds of memory.

use super::fixture::*;
use crate::{Config, Mode};
use rsccl_core::*;
use std::time::Instant;

/// Floats on either side of a tensor, which must stay as they are.
const MARGIN: usize = 4;
const UNWRITTEN: f32 = -1.0;

fn job(local: LocalTransport, size: usize, seed: u64) -> Job {
    let layout = if local == LocalTransport::Auto { Layout::Mps } else { Layout::Gpus };
    let config = Config { paths: Paths { local, ..Paths::default() }, ..Config::default() };
    Job::with(layout, size, config, seed, None)
}

fn all_links(size: usize) -> impl Iterator<Item = Job> {
    let links = [LocalTransport::Auto, LocalTransport::Peer, LocalTransport::Host];
    (0..).zip(links).map(move |(seed, local)| job(local, size, seed))
}

/// What the ranks agree on without talking.
#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u32,
    kind: Kind,
    algorithm: &'static str,
    size: usize,
    most: usize,
    /// Otherwise some tensors start off a vector's boundary.
    is_aligned: bool,
}

impl Case {
    fn random(self, what: [usize; 3], below: usize) -> usize {
        what.into_iter().fold(self.seed, |stamp, word| stamp_with(stamp, word as u64)) as usize
            % below
    }

    fn root(self) -> Rank {
        self.random([0; 3], self.size)
    }

    /// The part that `from` has for `to`. Parts differ in length wherever they may.
    fn part(self, from: Rank, to: Rank) -> Vec<f32> {
        let (length, to) = match self.kind {
            Kind::AllToAll | Kind::Send => ([from, to], to),
            Kind::AllGather | Kind::Gather => ([from, 0], 0),
            Kind::Scatter | Kind::ReduceScatter => ([0, to], to),
            _ => ([0, 0], 0),
        };
        let count = match self.random([1, length[0], length[1]], 8) {
            0 => 0,
            eighths => self.most * eighths / 7,
        };
        let first = self.random([2, from, to], 1000);
        (first..first + count).map(|it| (it % 1009) as f32).collect()
    }

    fn sum(self, to: Rank) -> Vec<f32> {
        let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        (0..self.size).map(|from| self.part(from, to)).reduce(add).unwrap()
    }
}

/// Tensors with what they should hold in the end, margins and all.
struct Tensors<'a>(&'a Member, Vec<(Buffer, Vec<f32>)>);

impl Tensors<'_> {
    fn add(&mut self, case: Case, before: Option<&[f32]>, after: &[f32]) -> Buffer {
        let is_shifted = !case.is_aligned && case.random([3, self.0.rank, self.1.len()], 5) > 2;
        let skipped = MARGIN + usize::from(is_shifted);
        let pad =
            |values: &[f32]| [&vec![UNWRITTEN; skipped], values, &[UNWRITTEN; MARGIN]].concat();
        let room = self.0.tensor(&pad(before.unwrap_or(&vec![UNWRITTEN; after.len()])));
        self.1.push((room, pad(after)));
        room.slice(skipped, after.len(), DType::F32)
    }

    fn operations(&mut self, case: Case) -> Vec<Op> {
        let (rank, root, all) = (self.0.rank, case.root(), 0..case.size);
        let inputs: Vec<_> = all.clone().map(|to| case.part(rank, to)).collect();
        let outputs: Vec<_> = match case.kind {
            Kind::Reduce | Kind::Gather if rank != root => vec![],
            Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter => vec![case.sum(rank)],
            Kind::Broadcast | Kind::Scatter => vec![case.part(root, rank)],
            _ => all.map(|from| case.part(from, rank)).collect(),
        };
        let is_in_place = matches!(case.kind, Kind::AllReduce | Kind::Broadcast)
            && case.random([4, rank, 0], 2) == 0;
        let is_per_rank =
            matches!(case.kind, Kind::Scatter | Kind::ReduceScatter | Kind::AllToAll | Kind::Send);
        let inputs = &inputs[..if is_per_rank { case.size } else { 1 }];
        let after = |own| if is_in_place { &outputs[0] } else { own };
        let inputs: Vec<_> = inputs.iter().map(|it| self.add(case, Some(it), after(it))).collect();
        let outputs: Vec<_> = match is_in_place {
            true => inputs.clone(),
            false => outputs.iter().map(|it| self.add(case, None, it)).collect(),
        };
        if case.kind == Kind::Send {
            let each = |kind, buffers: Vec<_>| {
                (0..).zip(buffers).map(move |(peer, it)| transfer(kind, it, peer))
            };
            return each(Kind::Send, inputs).chain(each(Kind::Recv, outputs)).collect();
        }
        let side = |buffers: Vec<_>| match buffers[..] {
            [] => Parts::default(),
            [whole] => Parts::Whole(whole),
            _ => Parts::PerRank(buffers),
        };
        let (algorithm, peer) =
            (AlgorithmName::new(case.algorithm), case.kind.is_rooted().then_some(root));
        vec![Op {
            input: side(inputs),
            output: side(outputs),
            algorithm,
            peer,
            ..Op::new(case.kind, DType::F32)
        }]
    }
}

/// Even ranks make one batch of the collectives, and odd ones separate calls.
fn check(job: &Job, cases: &[Case]) {
    let expected = job.each(|me| {
        let mut tensors = Tensors(me, Vec::new());
        let mut calls: Vec<_> = cases.iter().map(|case| tensors.operations(*case)).collect();
        if me.rank % 2 == 0
            && cases.iter().all(|it| it.kind != Kind::Send && it.algorithm != "copy_engines")
        {
            calls = vec![calls.concat()];
        }
        calls.iter().for_each(|ops| drop(me.try_submit(ops, Mode::Inline, TIMEOUT).unwrap()));
        tensors.1
    });
    assert_eq!(job.finish(), Ok(()), "{cases:?}");
    for (me, tensors) in job.ranks.iter().zip(expected) {
        for (index, (room, wanted)) in tensors.into_iter().enumerate() {
            assert!(me.values(room) == wanted, "tensor {index} of rank {} in {cases:?}", me.rank);
        }
    }
}

fn served() -> impl Iterator<Item = (Kind, &'static str)> + Clone {
    let kinds = Kind::ALL.iter().copied().filter(|it| ![Kind::Barrier, Kind::Recv].contains(it));
    kinds.flat_map(|kind| {
        let names = crate::tunable_algorithms(&Op::new(kind, DType::F32), true);
        names.into_iter().map(move |name| (kind, name))
    })
}

#[test]
fn every_operation_of_any_length_and_alignment_is_right_by_every_algorithm() {
    let jobs = all_links(2).chain(all_links(3)).chain([job(LocalTransport::Auto, 8, 0)]);
    for (index, job) in (0..).zip(jobs) {
        for (seed, (kind, algorithm)) in (1000 * index..).step_by(3).zip(served()) {
            let size = job.ranks.len();
            let case = |(seed, most)| Case { seed, kind, algorithm, size, most, is_aligned: false };
            check(&job, &(seed..).zip([9, 10_000 / size, 700]).map(case).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_rank_that_runs_one_step_meets_one_that_runs_rounds() {
    // The longer parts are whole vectors, and a queue's four slots are used more than once.
    for (entry, most, calls) in [("transfer_packets", 300, 10), ("transfer_slots", 49 * 256, 6)] {
        let job = job(LocalTransport::Auto, 3, 0);
        for (kind, algorithm) in served().filter(|it| it.0 != Kind::Send && it.1 != "copy_engines")
        {
            // With one root, a rank that only sends runs ahead until its queue is full.
            for seed in 0..if kind.is_rooted() { 3 } else { 1 } {
                let case = Case { seed, kind, algorithm, size: 3, most, is_aligned: most > 300 };
                check(&job, &vec![case; calls]);
            }
        }
        let runs_it = job.ranks.iter().map(|me| me.ran().contains(&entry));
        assert_eq!(runs_it.collect::<Vec<_>>(), [false, true, false]);
    }
}

#[test]
fn every_operation_is_right_in_one_step_on_all_ranks() {
    for (size, most) in [(2, 84 * 256), (5, 28 * 256)] {
        let job = job(LocalTransport::Auto, size, 0);
        for (kind, algorithm) in served().filter(|it| it.1 != "copy_engines") {
            for seed in 0..2 {
                check(&job, &[Case { seed, kind, algorithm, size, most, is_aligned: true }]);
            }
        }
        assert!(job.ranks.iter().all(|me| me.ran().contains(&"transfer_slots")));
    }
}

#[test]
fn in_one_step_no_peer_holds_up_another_nor_one_direction_the_other() {
    // How often a rank makes each batch. A queue has four slots, so a fifth send needs one freed.
    type Batches = &'static [(usize, &'static [(Kind, Rank)])];
    use Kind::{Recv, Send};
    let directions: [Batches; 3] = [
        &[(4, &[(Send, 1)]), (1, &[(Send, 1), (Recv, 1)]), (4, &[(Recv, 1)])],
        &[(5, &[(Send, 0)]), (5, &[(Recv, 0)])],
        &[],
    ];
    let peers: [Batches; 3] = [
        &[(1, &[(Recv, 1), (Recv, 2)]), (4, &[(Recv, 1)])],
        &[(5, &[(Send, 0)]), (1, &[(Send, 2)])],
        &[(1, &[(Recv, 1)]), (1, &[(Send, 0)])],
    ];
    let ways = [("transfer_packets", 100), ("transfer_slots", 7000)];
    for (programs, (entry, count)) in
        [directions, peers].into_iter().flat_map(|it| ways.map(|way| (it, way)))
    {
        let job = job(LocalTransport::Auto, 3, 0);
        job.each(|me| me.transport.prepare(0, TIMEOUT, &|| false).unwrap());
        let received = job.each(|me| {
            let mut received = Vec::new();
            for ends in programs[me.rank].iter().flat_map(|(times, ends)| vec![*ends; *times]) {
                // A copy to itself makes it a batch, which runs on the group's link.
                let ends = ends.iter().copied().chain([(Send, me.rank), (Recv, me.rank)]);
                let end =
                    |(kind, peer)| transfer(kind, me.tensor(&vec![me.rank as f32; count]), peer);
                let batch: Vec<_> = ends.map(end).collect();
                me.try_submit(&batch, Mode::Inline, TIMEOUT).unwrap();
                received.extend(batch.into_iter().filter(|op| op.kind == Recv));
            }
            received
        });
        assert_eq!(job.finish(), Ok(()));
        for (me, received) in job.ranks.iter().zip(received) {
            assert!(me.ran().iter().all(|name| ["produce", entry].contains(name)));
            for op in received {
                assert_eq!(me.values(op.output.whole()), vec![op.peer.unwrap() as f32; count]);
            }
        }
    }
}

#[test]
fn transfers_that_fill_the_slots_many_times_are_right() {
    // Earlier groups leave this one a single lane, behind a gate.
    let first = job(LocalTransport::Auto, 3, 0);
    let jobs = [first.subgroup(&[0, 1, 2]), first.subgroup(&[0, 1, 2]), first];
    jobs.iter().for_each(|job| drop(job.each(|me| me.transport.prepare(0, TIMEOUT, &|| false))));
    for (seed, (kind, algorithm)) in (0..).zip(served()) {
        check(
            &jobs[2],
            &[Case { seed, kind, algorithm, size: 3, most: 70_000, is_aligned: false }],
        );
    }
    assert!(jobs[2].ranks[0].ran().contains(&"await_transfers"));
}

#[test]
fn a_call_or_a_batch_is_one_launch_and_a_very_long_one_still_meets_its_peer() {
    let job = job(LocalTransport::Peer, 2, 0);
    for (pairs, launches) in [(1, 1), (48, 1), (100, 3)] {
        let before = job.ranks[0].ran().len();
        let received = job.each(|me| {
            let send = |at| transfer(Kind::Send, me.tensor(&[at as f32]), 1 - me.rank);
            let rooms: Vec<_> = (0..pairs).map(|_| me.buffer(1)).collect();
            let receives = rooms.iter().map(|room| transfer(Kind::Recv, *room, 1 - me.rank));
            me.try_submit(
                &(0..pairs).map(send).chain(receives).collect::<Vec<_>>(),
                Mode::Inline,
                TIMEOUT,
            )
            .unwrap();
            rooms
        });
        assert_eq!(job.finish(), Ok(()));
        let values = received[1].iter().map(|room| job.ranks[1].values(*room)[0] as usize);
        assert!(values.eq(0..pairs));
        let ran = job.ranks[0].ran();
        assert_eq!(ran[before..].iter().filter(|name| **name != "produce").count(), launches);
    }
}

#[test]
fn no_launch_of_a_long_batch_ends_between_a_send_and_the_receive_of_its_turn() {
    // Earlier groups leave this one a single lane, whose slots the last sends overfill.
    let first = job(LocalTransport::Auto, 2, 0);
    let jobs = [first.subgroup(&[0, 1]), first.subgroup(&[0, 1]), first];
    jobs.iter().for_each(|job| drop(job.each(|me| me.transport.prepare(0, TIMEOUT, &|| false))));
    let rooms = jobs[2].each(|me| {
        let (mut batch, mut rooms) = (Vec::new(), Vec::new());
        for turn in 0..49 {
            let peer = if turn == 0 { me.rank } else { 1 - me.rank };
            let count = if turn == 48 { 150_000 } else { 1 };
            rooms.push(me.buffer(count));
            batch.push(transfer(Kind::Send, me.tensor(&vec![turn as f32; count]), peer));
            batch.push(transfer(Kind::Recv, rooms[turn], peer));
        }
        me.try_submit(&batch, Mode::Inline, TIMEOUT).unwrap();
        rooms
    });
    assert_eq!(jobs[2].finish(), Ok(()));
    for (turn, room) in rooms[1].iter().enumerate() {
        assert!(jobs[2].ranks[1].values(*room).iter().all(|it| *it == turn as f32));
    }
}

#[test]
fn a_call_takes_nothing_of_an_earlier_one_whose_root_differed() {
    for (job, is_batch) in all_links(2).zip([false, true, false]) {
        let outputs = job.each(|me| {
            let buffers = [1.0, 2.0].map(|value| me.tensor(&[value + 10.0 * me.rank as f32; 8]));
            let ops = [(0, me.rank), (1, 0)]
                .map(|(at, root)| transfer(Kind::Broadcast, buffers[at], root));
            for call in ops.chunks(if is_batch { 2 } else { 1 }) {
                me.try_submit(call, Mode::Inline, TIMEOUT).unwrap();
            }
            buffers[1]
        });
        assert_eq!(job.ranks[1].values(outputs[1]), [12.0; 8]);
        let error = job.ranks[1].transport.check(Instant::now()).expect("it is found").into_error();
        assert_eq!(error.kind, ErrorKind::Mismatch);
        job.each(|me| (me.transport.fail(&error), me.transport.abort()));
        assert_eq!(job.finish(), Ok(()));
    }
}

#[test]
fn calls_that_differ_yield_no_data_and_name_the_peer_and_end_on_abort() {
    type Change = fn(Op) -> Op;
    let changes: [(Kind, &str, Change); 5] = [
        (Kind::AllReduce, "direct", |op| Op { reduce: ReduceOp::Max, ..op }),
        (Kind::AllReduce, "relay", |op| Op { reduce: ReduceOp::Avg, ..op }),
        (Kind::AllToAll, "direct", |op| Op { dtype: DType::I32, ..op }),
        (Kind::AllToAll, "copy_engines", |op| Op { dtype: DType::I32, ..op }),
        (Kind::Broadcast, "direct", |op| Op { dtype: DType::I32, ..op }),
    ];
    for ((kind, name, change), count) in changes.into_iter().flat_map(|it| [(it, 8), (it, 10_000)])
    {
        for job in all_links(2) {
            let outputs = job.each(|me| {
                let (input, output) =
                    (me.tensor(&vec![me.rank as f32 + 1.0; count]), me.buffer(count));
                let (algorithm, peer) = (AlgorithmName::new(name), kind.is_rooted().then_some(0));
                let op = Op { algorithm, peer, ..apart(kind, input, output) };
                me.run(if me.rank == 1 { change(op.clone()) } else { op.clone() });
                // This one is like the other rank's first.
                me.run(if me.rank == 0 { change(op) } else { op });
                output
            });
            let me = &job.ranks[1];
            let only_its_own = || me.values(outputs[1]).iter().all(|it| [0.0, 2.0].contains(it));
            assert!(only_its_own(), "{kind} by {name}");
            let error = me.transport.check(Instant::now()).expect("it is found").into_error();
            assert!(
                error.kind == ErrorKind::Mismatch && error.message.contains("rank 0"),
                "{error}"
            );
            job.each(|me| (me.transport.fail(&error), me.transport.abort()));
            assert_eq!(job.finish(), Ok(()));
            // Copies that are on the stream cannot be called off.
            assert!(only_its_own() || name == "copy_engines", "{kind} by {name}");
        }
    }
}

#[test]
fn a_send_to_oneself_that_has_no_receive_is_refused() {
    let job = job(LocalTransport::Peer, 2, 0);
    for error in job.each(|me| {
        let ends = [(Kind::Send, 0), (Kind::Send, 1), (Kind::Recv, 1 - me.rank)];
        me.try_submit(&ends.map(|(kind, peer)| me.op(kind, Some(peer))), Mode::Inline, TIMEOUT)
            .err()
    }) {
        assert!(error.unwrap().message.contains("with this rank itself"));
    }
}
