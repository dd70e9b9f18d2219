//! Values, on every link and by every algorithm. The scenarios that return a verdict are also run
//! with faults planted.

use super::fixture::*;
use crate::{Config, Mode, algorithm_names, objection};
use rsccl_core::*;

pub type Verdict = std::result::Result<(), String>;

pub const COUNT: usize = 5;

/// Element `index` of the part that `from` has for `to`. Sums of these are exact.
fn element(from: Rank, to: Rank, index: usize) -> f32 {
    (100 * (from + 1) + 10 * to + index) as f32
}

pub fn part(from: Rank, to: Rank) -> Vec<f32> {
    (0..COUNT).map(|index| element(from, to, index)).collect()
}

pub fn total(size: usize, to: Rank) -> Vec<f32> {
    (0..COUNT).map(|index| (0..size).map(|from| element(from, to, index)).sum()).collect()
}

/// Runs the GPU, and compares each rank's buffers, end to end, with what it should have.
pub fn expect(job: &Job, buffers: &[Vec<Buffer>], wanted: impl Fn(Rank) -> Vec<f32>) -> Verdict {
    job.finish()?;
    job.ranks.iter().zip(buffers).try_for_each(|(me, buffers)| {
        let got: Vec<_> = buffers.iter().flat_map(|buffer| me.values(*buffer)).collect();
        (got == wanted(me.rank)).then_some(()).ok_or(format!("rank {} got {got:?}", me.rank))
    })
}

/// One call of `kind` with rank 1 as its root, and each side's parts apart in memory.
pub fn collective(job: &Job, kind: Kind, mode: Mode) -> Verdict {
    use Kind::*;
    let (size, root) = (job.ranks.len(), 1);
    let outputs = job.each(|me| {
        let side = |is_per_rank: bool, make: &dyn Fn(Rank) -> Buffer| match is_per_rank {
            true => Parts::PerRank((0..size).map(make).collect()),
            false => Parts::Whole(make(0)),
        };
        let input = side(matches!(kind, Scatter | ReduceScatter | AllToAll), &|to| {
            me.tensor(&part(me.rank, to))
        });
        let output = side(matches!(kind, Gather | AllGather | AllToAll), &|_| me.buffer(COUNT));
        let peer = kind.is_rooted().then_some(root);
        let op = Op { input, output: output.clone(), peer, ..Op::new(kind, DType::F32) };
        me.try_submit(&[op], mode, TIMEOUT).unwrap();
        output.buffers().to_vec()
    });
    let from_all = |to| (0..size).flat_map(|from| part(from, to)).collect();
    expect(job, &outputs, |rank| match kind {
        Reduce if rank != root => vec![0.0; COUNT],
        Gather if rank != root => vec![0.0; COUNT * size],
        AllReduce | Reduce => total(size, 0),
        ReduceScatter => total(size, rank),
        Broadcast => part(root, 0),
        Scatter => part(root, rank),
        AllGather | Gather => from_all(0),
        _ => from_all(rank),
    })
}

#[test]
fn every_collective_gives_the_right_values_on_every_link() {
    let kinds =
        Kind::ALL.iter().filter(|kind| !kind.is_point_to_point() && **kind != Kind::Barrier);
    for (seed, layout) in (0..).zip(LAYOUTS.repeat(3)) {
        let config = Config { deterministic: seed % 3 == 0, ..Config::default() };
        let job = Job::with(layout, 2 + seed as usize / 4, config, seed, None);
        for (&kind, mode) in kinds.clone().flat_map(|it| [(it, Mode::Inline), (it, Mode::Async)]) {
            assert_eq!(collective(&job, kind, mode), Ok(()), "{kind} {mode:?} {layout:?} {seed}");
        }
    }
}

/// An async all-reduce whose input is written late.
pub fn sum_after_a_slow_producer(job: &Job) -> Verdict {
    job.gpu.paused().held.insert("produce");
    let buffers = job.each(|me| {
        let buffer = me.tensor(&part(me.rank, 0));
        me.start(in_place(Kind::AllReduce, buffer));
        vec![buffer]
    });
    job.ranks[0].release("produce");
    expect(job, &buffers, |_| total(job.ranks.len(), 0))
}

/// Two all-reduces of one size. The first is async, so they are on different streams.
pub fn two_sums(job: &Job, is_async: bool) -> Verdict {
    let buffers = job.each(|me| {
        let buffers = [0, 1].map(|which| me.tensor(&part(me.rank, which)));
        let modes = [if is_async { Mode::Async } else { Mode::Inline }, Mode::Inline];
        for (buffer, mode) in buffers.into_iter().zip(modes) {
            me.try_submit(&[in_place(Kind::AllReduce, buffer)], mode, TIMEOUT).unwrap();
        }
        buffers.to_vec()
    });
    expect(job, &buffers, |_| [0, 1].map(|which| total(job.ranks.len(), which)).concat())
}

#[test]
fn calls_on_different_streams_keep_their_order() {
    for (seed, layout) in (0..).zip(LAYOUTS.repeat(8)) {
        let job = Job::with(layout, 3, Config::default(), seed, None);
        assert_eq!(sum_after_a_slow_producer(&job), Ok(()), "{layout:?} {seed}");
        assert_eq!(two_sums(&job, true), Ok(()), "{layout:?} {seed}");
    }
}

/// An all-reduce in the middle of memory that the ranks allocated together.
pub fn sum_in_peer_memory(job: &Job, algorithm: &str) -> Verdict {
    let regions = job.each(|me| me.transport.allocate(0, 256, TIMEOUT, &|| false).unwrap());
    let buffers = job.each(|me| {
        let buffer = Buffer { addr: regions[me.rank].addr() + 64, count: COUNT };
        me.run(sum_by(algorithm, me.fill(buffer, &part(me.rank, 0))));
        vec![buffer]
    });
    expect(job, &buffers, |_| total(job.ranks.len(), 0))
}

#[test]
fn every_algorithm_in_the_registry_sums_ordinary_and_peer_memory() {
    let job = Job::new(Layout::Gpus, 3);
    let sums = |name| objection(name, &Op::new(Kind::AllReduce, DType::F32), 3).is_none();
    for (word, name) in algorithm_names().into_iter().filter(|(_, name)| sums(*name)) {
        let buffers = job.each(|me| {
            let buffer = me.tensor(&part(me.rank, 0));
            me.run(sum_by(name.as_str(), buffer));
            vec![buffer]
        });
        assert_eq!(expect(&job, &buffers, |_| total(3, 0)), Ok(()), "{word}");
        assert_eq!(sum_in_peer_memory(&job, name.as_str()), Ok(()), "{word}");
    }
    let ran = job.ranks[0].ran();
    for kernel in ["all_reduce", "ring", "gather_sum", "gather_sum_direct", "two_shot_direct"] {
        assert!(ran.contains(&kernel), "{kernel} is not among {ran:?}");
    }
}

#[test]
fn an_algorithm_that_the_links_cannot_serve_is_refused_and_the_group_goes_on() {
    for (layout, name, reason) in
        [(Layout::Hosts, "ring", "all on one host"), (Layout::Mps, "nccl", "share a GPU")]
    {
        let job = Job::new(layout, 3);
        for refusal in
            job.each(|me| me.try_submit(&[sum_by(name, me.buffer(1))], Mode::Inline, TIMEOUT).err())
        {
            assert!(refusal.unwrap().message.contains(reason));
        }
        assert_eq!(job.ranks[0].unfinished(), 0);
        assert_eq!(two_sums(&job, false), Ok(()));
    }
}

#[test]
fn a_groups_own_algorithm_is_skipped_where_its_links_cannot_serve_it() {
    for (layout, name) in [(Layout::Hosts, "two_shot"), (Layout::Mps, "nccl")] {
        let job = Job::new(layout, 3);
        let buffers = job.each(|me| {
            let buffer = me.tensor(&part(me.rank, 0));
            me.run(Op { is_default_algorithm: true, ..sum_by(name, buffer) });
            vec![buffer]
        });
        assert_eq!(expect(&job, &buffers, |_| total(3, 0)), Ok(()), "{name}");
    }
}

#[test]
fn an_even_all_to_all_is_nccls_own_and_meets_a_rank_whose_parts_lie_apart() {
    let job = Job::new(Layout::Hosts, 3);
    let outputs = job.each(|me| {
        let (parts, output) = ((0..3).map(|to| part(me.rank, to)), me.buffer(3 * COUNT));
        let input = match me.rank {
            1 => Parts::PerRank(parts.map(|part| me.tensor(&part)).collect()),
            _ => Parts::Whole(me.tensor(&parts.flatten().collect::<Vec<_>>())),
        };
        me.run(Op { input, ..in_place(Kind::AllToAll, output) });
        vec![output]
    });
    assert_eq!(
        expect(&job, &outputs, |to| (0..3).flat_map(|from| part(from, to)).collect()),
        Ok(())
    );
    assert_eq!(job.ranks[0].ran(), ["produce", "all_to_all"]);
}
