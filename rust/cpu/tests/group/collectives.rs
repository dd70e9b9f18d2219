use crate::fixture::*;
use half::{bf16, f16};
use rsccl_core::{DType, Factor, Kind, Op, Parts, Rank, ReduceOp};
use std::time::Duration;

/// Nothing, a payload beside its flag, one round, several pieces, several network chunks.
const COUNTS: [usize; 5] = [0, 3, 1001, 70_001, 300_007];

fn sum(parts: impl Iterator<Item = Vec<u32>>) -> Vec<u32> {
    parts.reduce(|a, b| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect()).unwrap()
}

/// Runs `kind` with uneven parts, and compares this rank's output with what it should be.
fn check(me: &Member, kind: Kind, count: usize, queued: bool) {
    let (rank, size, root) = (me.rank, me.size, me.size / 2);
    let uneven = |key: usize| count * ((key + 2) % 3) / 2;
    let part = |from: Rank, to: Rank| match kind {
        Kind::AllGather | Kind::Gather => pattern(from, uneven(from)),
        Kind::ReduceScatter | Kind::Scatter => pattern(from * size + to, uneven(to)),
        Kind::AllToAll => pattern(from * size + to, uneven(2 * from + to)),
        _ => pattern(from, count),
    };
    let (everyone, is_root) = (0..size, rank == root);
    let to_all =
        matches!(kind, Kind::ReduceScatter | Kind::AllToAll) || kind == Kind::Scatter && is_root;
    let from_all =
        matches!(kind, Kind::AllGather | Kind::AllToAll) || kind == Kind::Gather && is_root;
    let inputs: Vec<_> =
        everyone.clone().take(if to_all { size } else { 1 }).map(|to| part(rank, to)).collect();
    let expected = match kind {
        _ if from_all => everyone.map(|from| part(from, rank)).collect(),
        Kind::Broadcast | Kind::Scatter => vec![part(root, rank)],
        Kind::Reduce | Kind::Gather if !is_root => vec![vec![7; count]],
        _ => vec![sum(everyone.map(|from| part(from, rank)))],
    };
    let mut outputs: Vec<_> = expected.iter().map(|part| vec![7u32; part.len()]).collect();
    let side = |split, buffers: Vec<_>| {
        if split { Parts::PerRank(buffers) } else { Parts::Whole(buffers[0]) }
    };
    let op = Op {
        peer: kind.is_rooted().then_some(root),
        input: side(to_all, inputs.iter().map(|part| buffer(part)).collect()),
        output: side(from_all, outputs.iter_mut().map(|part| buffer_mut(part)).collect()),
        ..Op::new(kind, DType::U32)
    };
    if queued { me.wait(&me.submit([op])) } else { me.run(op) }.unwrap();
    assert!(outputs == expected, "{kind} of {count} on rank {rank} of {size}");
}

fn check_everything(group: &Group, counts: &[usize]) {
    group.each(|me| {
        for (index, &kind) in Kind::ALL[..Kind::Barrier as usize].iter().enumerate() {
            for (turn, &count) in counts.iter().enumerate() {
                check(me, kind, count, (index + turn + me.rank) % 2 == 0);
            }
            me.run(Op::barrier()).unwrap();
        }
    });
}

#[test]
fn every_collective_on_every_layout() {
    for hosts in LAYOUTS {
        check_everything(&Group::on(hosts), &COUNTS);
    }
}

#[test]
fn ranks_that_cannot_share_memory_use_tcp_and_say_why() {
    let sizes = [Some(16 << 10), Some(usize::MAX), Some(0), Some(100), Some(100)];
    let group = Group::of(&[0, 0, 0, 1, 1], sizes.map(endpoint).into());
    check_everything(&group, &COUNTS[..4]);
    let routes = |rank: Rank| group.members[rank].transport.describe();
    for (rank, route) in [
        (0, "rank 1: shared memory (16 KiB per rank)"),
        (0, "because the peer's shared-memory size is 0"),
        (0, "ranks 3-4: TCP from 127.0.0.1:"),
        (2, "because this rank's shared-memory size is 0"),
        (3, "because the shared-memory size is too small"),
    ] {
        assert!(routes(rank).contains(route), "{}", routes(rank));
    }
}

fn reduced<T: Clone>(me: &Member, dtype: DType, reduce: ReduceOp, value: T) -> Vec<T> {
    let mut values = vec![value; 20_000];
    let factor = Factor::Host(0.5 * (me.rank + 1) as f64);
    me.run(Op { reduce, factor, ..in_place(Kind::AllReduce, dtype, &mut values) }).unwrap();
    values
}

#[test]
fn narrow_types_round_once_and_averages_do_not_overflow() {
    for hosts in [[0, 0, 0], [0, 0, 1], [0, 1, 2]] {
        Group::on(&hosts).each(|me| {
            let term = bf16::from_f32([256.0, 1.0, 1.0][me.rank]);
            assert!(
                reduced(me, DType::BF16, ReduceOp::Sum, term).iter().all(|x| x.to_f32() == 258.0)
            );
            let large = f16::from_f32(60_000.0);
            assert!(reduced(me, DType::F16, ReduceOp::Avg, large).iter().all(|&x| x == large));
            let near_max = i64::MAX - me.rank as i64;
            assert!(
                reduced(me, DType::I64, ReduceOp::Avg, near_max).iter().all(|&x| x == i64::MAX - 1)
            );
            let scaled = reduced(me, DType::BF16, ReduceOp::PreMulSum, bf16::from_f32(3.0));
            assert!(scaled.iter().all(|x| x.to_f32() == 9.0));
        });
    }
}

#[test]
fn bits_do_not_depend_on_size_rank_or_collective() {
    const COUNT: usize = 240_000;
    for hosts in &LAYOUTS[2..] {
        let sums = Group::on(hosts).each(|me| {
            let noise = pattern(me.rank, COUNT).into_iter().map(|bits| bits as i32 as f32);
            let input: Vec<f32> = noise.collect();
            let (mut whole, mut pieces) = (input.clone(), input.clone());
            me.run(in_place(Kind::AllReduce, DType::F32, &mut whole)).unwrap();
            for range in [0..1, 1..700, 700..30_000, 30_000..COUNT] {
                me.run(in_place(Kind::AllReduce, DType::F32, &mut pieces[range])).unwrap();
            }
            let mut share = vec![0f32; COUNT / me.size];
            let scatter = in_place(Kind::ReduceScatter, DType::F32, &mut share);
            me.run(Op { input: Parts::Whole(buffer(&input)), ..scatter }).unwrap();
            assert!(whole == pieces && whole[me.rank * share.len()..].starts_with(&share));
            whole
        });
        assert!(sums.iter().all(|sum| *sum == sums[0]));
    }
}

#[test]
fn submitted_work_finishes_in_order_without_a_waiter() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            let mut values = vec![1u32; 50_000];
            let mut double = || in_place(Kind::AllReduce, DType::U32, &mut values);
            me.wait(&me.submit([double()])).unwrap();
            let (batch, last) = (me.submit([double(), double()]), me.submit([double()]));
            assert!(last.sleep(TIMEOUT).unwrap().is_ok() && batch.outcome().is_some());
            std::thread::sleep(Duration::from_millis(50));
            let queued = me.submit([double()]);
            me.run(double()).unwrap();
            assert!(queued.outcome().is_some() && values.iter().all(|&value| value == 64));
        });
    }
}
