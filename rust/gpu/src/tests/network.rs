//! The TCP link, with its real kernels and real sockets.

use super::collectives::{collective, expect, part, sum_after_a_slow_producer, total, two_sums};
use super::fixture::*;
use super::frames::Random;
use crate::device::poll_for;
use crate::{Config, Mode};
use half::{bf16, f16};
use rsccl_core::*;
use std::time::Instant;

/// Hosts of one rank, of equally many, and of different numbers whose ranks are mixed.
const HOSTS: [&[u32]; 4] = [&[0, 1], &[0, 1, 2, 3], &[0, 0, 1, 1], &[0, 1, 0, 2, 0, 1]];

fn on_hosts(hosts: &[u32]) -> Job {
    with_paths(hosts, Paths::default())
}

fn with_paths(hosts: &[u32], paths: Paths) -> Job {
    let paths = Paths { network: NetworkTransport::Tcp, ..paths };
    Job::new(Layout::Gpus, hosts.len()).on_hosts(hosts, Config { paths, ..Config::default() })
}

fn noise(rank: Rank, count: usize) -> Vec<f32> {
    let mut random = Random(rank as u64);
    (0..count).map(|_| random.normal()).collect()
}

#[test]
fn every_collective_gives_the_right_values() {
    let on_nccl = HOSTS.map(|hosts| (hosts, LocalTransport::Nccl));
    let on_own_links = [(HOSTS[2], LocalTransport::Peer), (HOSTS[3], LocalTransport::Host)];
    for (hosts, local) in on_nccl.into_iter().chain(on_own_links) {
        let job = with_paths(hosts, Paths { local, ..Paths::default() });
        for kind in Kind::ALL.iter().filter(|it| !it.is_point_to_point() && **it != Kind::Barrier) {
            assert_eq!(collective(&job, *kind, Mode::Inline), Ok(()), "{kind} {hosts:?}");
        }
        assert_eq!(sum_after_a_slow_producer(&job), Ok(()));
        assert_eq!(two_sums(&job, true), Ok(()));
        assert!(job.ranks[0].ran().contains(&"exchange_and_sum"));
        assert!(!job.ranks[0].ran().contains(&"all_reduce"));
    }
}

/// The bytes of `values` in `dtype`, as the floats that the stand-in's buffers hold.
fn encoded(values: &[f32], dtype: DType) -> Vec<f32> {
    let half = |value| {
        u32::from(if dtype == DType::F16 {
            f16::from_f32(value).to_bits()
        } else {
            bf16::from_f32(value).to_bits()
        })
    };
    match dtype {
        DType::F32 => values.to_vec(),
        _ => values.chunks(2).map(|it| f32::from_bits(half(it[0]) | half(it[1]) << 16)).collect(),
    }
}

#[test]
fn long_sums_are_added_in_order_rounded_once_and_the_same_with_compression() {
    use {Compression::*, DType::*};
    // It takes every lane, and ends in the middle of a group.
    const COUNT: usize = 12 * 15_006;
    let cases =
        [(0, BF16, Auto), (0, F32, Off), (1, F16, Auto), (2, BF16, Lossless), (3, F32, Auto)];
    for (hosts, dtype, compression) in cases.map(|it| (HOSTS[it.0], it.1, it.2)) {
        let (job, size) =
            (with_paths(hosts, Paths { compression, ..Paths::default() }), hosts.len());
        let narrow = |it| match dtype {
            F16 => f16::from_f32(it).to_f32(),
            BF16 => bf16::from_f32(it).to_f32(),
            _ => it,
        };
        let inputs: Vec<_> = (0..size).map(|rank| noise(rank, COUNT)).collect();
        let mean = |index| {
            let of = |host| (0..size).filter(move |rank| hosts[*rank] == host);
            let in_host = |host| of(host).map(|rank| narrow(inputs[rank][index])).sum::<f32>();
            (0..4).map(in_host).sum::<f32>() / size as f32
        };
        let means = encoded(&(0..COUNT).map(mean).collect::<Vec<_>>(), dtype);
        let share = means.len() / size;
        let outputs = job.each(|me| {
            let whole = me.tensor(&encoded(&inputs[me.rank], dtype));
            let own = me.buffer(share);
            let typed = |it: Buffer| Buffer { count: 4 * it.count / dtype.size(), ..it };
            for (kind, output) in [(Kind::ReduceScatter, own), (Kind::AllReduce, whole)] {
                me.run(Op {
                    dtype,
                    reduce: ReduceOp::Avg,
                    ..apart(kind, typed(whole), typed(output))
                });
            }
            [whole, own]
        });
        assert_eq!(job.finish(), Ok(()));
        for (me, [whole, own]) in job.ranks.iter().zip(outputs) {
            let wanted = means.iter().chain(&means[me.rank * share..][..share]);
            let got = [me.values(whole), me.values(own)].concat();
            assert!(
                got.iter().map(|it| it.to_bits()).eq(wanted.map(|it| it.to_bits())),
                "{hosts:?} {dtype}"
            );
        }
    }
}

#[test]
fn a_long_broadcast_and_a_reduction_that_the_kernel_lacks_cross_the_hosts() {
    let (job, count) = (on_hosts(HOSTS[3]), 70_001);
    let buffers = job.each(|me| {
        let [copy, most] = [count, 100].map(|count| me.tensor(&noise(me.rank, count)));
        me.run(transfer(Kind::Broadcast, copy, 4));
        me.run(Op { reduce: ReduceOp::Max, ..in_place(Kind::AllReduce, most) });
        vec![copy, most]
    });
    let most = (0..6)
        .map(|rank| noise(rank, 100))
        .reduce(|a, b| a.iter().zip(b).map(|(a, b)| a.max(b)).collect());
    let wanted = [noise(4, count), most.unwrap()].concat();
    assert_eq!(expect(&job, &buffers, |_| wanted.clone()), Ok(()));
}

#[test]
fn a_batch_meets_single_calls_that_answer_only_when_all_has_come() {
    // More than the rings hold, so that they wrap around.
    let (job, values) = (on_hosts(HOSTS[0]), noise(0, 500_000));
    let buffers = job.each(|me| {
        let echo = me.buffer(values.len());
        if me.rank == 0 {
            let batch =
                [transfer(Kind::Recv, echo, 1), transfer(Kind::Send, me.tensor(&values), 1)];
            me.try_submit(&batch, Mode::Inline, TIMEOUT).unwrap();
        } else {
            [Kind::Recv, Kind::Send].into_iter().for_each(|kind| me.run(transfer(kind, echo, 0)));
        }
        vec![echo]
    });
    assert_eq!(expect(&job, &buffers, |_| values.clone()), Ok(()));
}

#[test]
fn short_sends_of_a_batch_may_be_received_after_a_later_collective() {
    let job = on_hosts(HOSTS[0]);
    let buffers = job.each(|me| {
        let buffers: Vec<_> = (0..3).map(|which| me.tensor(&part(me.rank, which))).collect();
        let kind = [Kind::Send, Kind::Recv][me.rank];
        let batch = [0, 1].map(|which| transfer(kind, buffers[which], 1 - me.rank));
        let sum = [in_place(Kind::AllReduce, buffers[2])];
        let (first, second) =
            if me.rank == 0 { (&batch[..], &sum[..]) } else { (&sum[..], &batch[..]) };
        for call in [&batch[..], first, second] {
            me.try_submit(call, Mode::Inline, TIMEOUT).unwrap();
        }
        buffers
    });
    assert_eq!(expect(&job, &buffers, |_| [part(0, 0), part(0, 1), total(2, 2)].concat()), Ok(()));
}

#[test]
fn nccl_makes_the_other_reductions_where_hosts_have_several_ranks() {
    for (hosts, is_nccls) in [(HOSTS[0], false), (HOSTS[2], true)] {
        let job = on_hosts(hosts);
        job.each(|me| {
            me.run(Op { reduce: ReduceOp::Product, ..in_place(Kind::AllReduce, me.buffer(4)) })
        });
        assert_eq!(job.finish(), Ok(()));
        assert_eq!(job.ranks[0].ran().contains(&"all_reduce"), is_nccls);
    }
}

#[test]
fn a_batch_too_large_for_one_kernel_reaches_every_rank() {
    let (job, each) = (on_hosts(HOSTS[2]), 40);
    let buffers = job.each(|me| {
        me.all_reduce();
        let (mut batch, mut buffers) = (Vec::new(), Vec::new());
        for (peer, which) in (0..4).flat_map(|peer| (0..each).map(move |which| (peer, which))) {
            let (sent, received) = (me.tensor(&part(me.rank, which)), me.tensor(&part(9, 9)));
            batch.extend([transfer(Kind::Send, sent, peer), transfer(Kind::Recv, received, peer)]);
            buffers.push(received);
        }
        me.try_submit(&batch, Mode::Inline, TIMEOUT).unwrap();
        buffers
    });
    let from = |peer| (0..each).flat_map(move |which| part(peer, which));
    assert_eq!(expect(&job, &buffers, |_| (0..4).flat_map(from).collect()), Ok(()));
}

#[test]
fn graphs_replay_with_no_word_to_the_pumps() {
    for hosts in [HOSTS[0], HOSTS[2]] {
        let job = on_hosts(hosts);
        let captured = job.each(|me| {
            me.transport.prepare(0, TIMEOUT, &|| false).unwrap();
            let buffer = me.buffer(5);
            (buffer, me.capture(|| me.run(in_place(Kind::AllReduce, buffer))))
        });
        let buffers: Vec<_> = captured.iter().map(|it| vec![it.0]).collect();
        for which in 0..3 {
            std::thread::sleep(std::time::Duration::from_millis(20));
            for (me, (buffer, graph)) in job.ranks.iter().zip(&captured) {
                me.fill(*buffer, &part(me.rank, which));
                me.replay(graph);
            }
            assert_eq!(expect(&job, &buffers, |_| total(hosts.len(), which)), Ok(()));
        }
    }
}

#[test]
fn a_long_sum_in_a_graph_gives_nccl_the_same_memory_at_both_ends() {
    let (job, count) = (on_hosts(HOSTS[2]), 200_001);
    let values = |rank| (0..count).map(|index| (index % 1000 * rank) as f32).collect::<Vec<_>>();
    let captured = job.each(|me| {
        me.run(in_place(Kind::AllReduce, me.buffer(count)));
        let buffer = me.tensor(&values(me.rank));
        let graph = me.capture(|| me.run(in_place(Kind::AllReduce, buffer)));
        me.replay(&graph);
        (buffer, graph)
    });
    let buffers: Vec<_> = captured.iter().map(|it| vec![it.0]).collect();
    assert_eq!(expect(&job, &buffers, |_| values(1 + 2 + 3)), Ok(()));
}

#[test]
fn nccl_is_still_there_for_a_call_or_a_caller_that_asks() {
    let job = on_hosts(HOSTS[2]);
    let buffers = job.each(|me| {
        assert_ne!(me.transport.connect(0, TIMEOUT, &|| false).unwrap(), 0);
        let buffer = me.tensor(&part(me.rank, 0));
        me.run(sum_by("nccl", buffer));
        vec![buffer]
    });
    assert_eq!(expect(&job, &buffers, |_| total(4, 0)), Ok(()));
    assert_eq!(job.ranks[0].ran(), ["produce", "all_reduce"]);
}

/// What the watchdog finds, after which all ranks abort.
fn failure(job: &Job, rank: Rank) -> String {
    let mut symptom = None;
    poll_for(TIMEOUT, || {
        symptom = job.ranks[rank].transport.check(Instant::now());
        symptom.is_some()
    });
    let error = symptom.unwrap().into_error();
    job.each(|me| {
        me.transport.fail(&error);
        me.transport.abort();
    });
    assert_eq!(job.finish(), Ok(()));
    error.message
}

#[test]
fn a_call_that_differs_is_reported_and_writes_nothing() {
    type Change = fn(Op) -> Op;
    let cases: [(Kind, Change, &str); 3] = [
        (
            Kind::AllReduce,
            |op| Op { reduce: ReduceOp::Avg, ..op },
            "rank 0 sent 20 bytes for all_reduce(5 x float32, SUM)",
        ),
        (Kind::Broadcast, |op| Op { dtype: DType::I32, ..op }, "broadcast(5 x int32"),
        (
            Kind::Send,
            |op| Op { kind: Kind::Recv, peer: Some(0), tag: 3, ..op },
            "20 bytes with tag 3",
        ),
    ];
    for (kind, change, words) in cases {
        let job = on_hosts(HOSTS[0]);
        let buffers = job.each(|me| {
            let buffer = me.tensor(&part(me.rank, 0));
            let peer = (kind != Kind::AllReduce).then_some(usize::from(kind == Kind::Send));
            let op = Op { peer, ..in_place(kind, buffer) };
            me.run(if me.rank == 1 { change(op) } else { op });
            buffer
        });
        let message = failure(&job, 1);
        assert!(message.contains(words), "{message}");
        assert_eq!(job.ranks[1].values(buffers[1]), part(1, 0));
    }
}

#[test]
fn a_peer_that_has_left_is_named_once_its_bytes_are_used_up() {
    let job = on_hosts(HOSTS[0]);
    let buffers = job.each(|me| {
        let buffer = me.tensor(&part(me.rank, 0));
        me.transport.prepare(0, TIMEOUT, &|| false).unwrap();
        if me.rank == 1 {
            me.run(transfer(Kind::Broadcast, buffer, 1));
            assert!(me.transport.settle(TIMEOUT, true, &|| false));
            me.transport.destroy();
        }
        vec![buffer]
    });
    let broadcast = || job.ranks[0].run(transfer(Kind::Broadcast, buffers[0][0], 1));
    broadcast();
    assert_eq!(expect(&job, &buffers, |_| part(1, 0)), Ok(()));
    broadcast();
    assert_eq!(failure(&job, 0), "lost the link to rank 1: it closed the connection");
}

#[test]
fn the_rings_are_given_back_and_work_again() {
    let job = on_hosts(HOSTS[2]);
    for _ in 0..2 {
        assert_eq!(two_sums(&job, false), Ok(()));
        let pinned = || job.gpu.paused().memory.pinned.len();
        let before = pinned();
        job.each(|me| me.transport.release_memory().unwrap());
        assert!(pinned() < before && pinned() == 4, "only the pages of reports stay");
        job.each(|me| me.transport.restore_memory().unwrap());
        job.each(|me| me.transport.reconnect_memory().unwrap());
    }
}
