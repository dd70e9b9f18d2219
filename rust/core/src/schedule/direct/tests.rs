//! Runs all ranks' [`Plan`]s on simulated memory, and counts what crosses the network.

use super::{Exchange, Lossy, Part, Plan, Stage};
use crate::quantized::{BLOCK, Conversion, Format, Task};
use crate::schedule::{Span, Topology};
use crate::{DType, Rank};
use std::collections::{HashMap, VecDeque};

/// Elements have two bytes. A cell of memory stands for two bytes, and holds a whole value.
const ELEMENT: usize = 2;
const WORKSPACE: Span = Span { addr: 1 << 16, len: 1 << 16 };

const INT8: Lossy =
    Lossy { format: Format::INT8, dtype: DType::BF16, divisor: 1.0, keeps_loss: false };

/// What was never written holds a value that no sum has.
#[derive(PartialEq)]
struct Memory(Vec<u64>);

impl Memory {
    fn get(&self, addr: usize) -> u64 {
        self.0[addr / ELEMENT]
    }

    fn set(&mut self, addr: usize, value: u64) {
        self.0[addr / ELEMENT] = value;
    }

    fn read(&self, span: Span) -> &[u64] {
        &self.0[span.addr / ELEMENT..][..span.len / ELEMENT]
    }

    fn write(&mut self, addr: usize, values: &[u64]) {
        self.0[addr / ELEMENT..][..values.len()].copy_from_slice(values);
    }
}

#[derive(Debug, Default)]
struct Cost {
    /// What each host sends to the others.
    bytes: Vec<usize>,
    /// The most that any rank has of stages on the network, and of sends there.
    hops: usize,
    messages: usize,
    /// And of stages in all, each of which is a launch.
    stages: usize,
    /// And of times that it works within its host and between hosts at once.
    overlaps: usize,
}

fn value(rank: Rank, index: usize) -> u64 {
    ((rank as u64 + 1) * (index as u64 + 7)).pow(2) % 1_000_003
}

/// The stage with all that it moves as sends and receives between the group's ranks.
fn transfers(stage: &Stage, topology: &Topology) -> Exchange {
    let (me, members) = (topology.member(), topology.neighbours());
    let parts = match stage {
        Stage::Exchange(exchange) | Stage::Sum { exchange, .. } => return exchange.clone(),
        Stage::HostExchange(Exchange { sends, receives }) => {
            // A link may have to copy all that it sends.
            let sent: usize = sends.iter().map(|it| it.1.len.next_multiple_of(16)).sum();
            assert!(sent <= WORKSPACE.len / 2);
            let [sends, receives] =
                [sends, receives].map(|side| side.iter().map(|it| (members[it.0], it.1)).collect());
            return Exchange { sends, receives };
        }
        Stage::HostBroadcasts(parts) => parts.clone(),
        Stage::HostGathers(gathers) => {
            let part = |(from, Span { addr, len }), root| Part {
                root,
                from,
                to: Span { addr: addr + root * len, len },
            };
            gathers.iter().flat_map(|it| (0..members.len()).map(|root| part(*it, root))).collect()
        }
        _ => Vec::new(),
    };
    let mut exchange = Exchange::default();
    for Part { root, from, to } in parts {
        let sends = members.iter().map(|rank| (*rank, Span { addr: from, ..to }));
        exchange.sends.extend(sends.filter(|_| root == me));
        exchange.receives.push((members[root], to));
    }
    exchange
}

/// This codec loses nothing, and each of its cells holds two values.
fn convert(job: Conversion, memory: &mut Memory) {
    let cell = |index| index / BLOCK * job.format.bytes(BLOCK) + index % BLOCK / 2 * ELEMENT;
    if job.task != Task::Decode {
        memory.write(job.target, &vec![0; job.format.bytes(job.count) / ELEMENT]);
    }
    for index in 0..job.count {
        let (element, shift) = (job.elements + index * job.dtype.size(), index % 2 * 32);
        let term =
            |run| memory.get(job.sources + run * job.stride + cell(index)) >> shift & 0xffff_ffff;
        let value = if job.task == Task::Encode {
            memory.get(element)
        } else {
            (0..job.runs as usize).map(term).sum()
        };
        match job.task {
            Task::Decode => memory.set(element, value),
            _ => memory.0[(job.target + cell(index)) / ELEMENT] |= value << shift,
        }
        if job.keeps_loss && job.task == Task::Encode {
            memory.set(element, 0);
        }
    }
}

/// The sums of `terms`, which have a value in every `step` cells.
fn add<'a>(terms: impl Iterator<Item = &'a [u64]>, step: usize) -> Vec<u64> {
    let terms: Vec<_> = terms.collect();
    (0..terms[0].len()).step_by(step).map(|cell| terms.iter().map(|it| it[cell]).sum()).collect()
}

fn finish(stage: &Stage, topology: &Topology, memory: &mut Memory, arrived: Vec<(Span, Vec<u64>)>) {
    let (output, values) = match *stage {
        Stage::Copy { from, to } => (to.addr, memory.read(Span { addr: from, ..to }).to_vec()),
        Stage::Sum { own, is_partial, output, .. } => {
            let terms = arrived.iter().map(|it| &it.1[..]).chain([memory.read(own)]);
            (output, add(terms, 1 + usize::from(is_partial)))
        }
        Stage::HostSums { terms, stride, ref own, output, step } => {
            for (offset, &own) in (0..).step_by(step).zip(own) {
                let theirs = |member| Span { addr: terms + offset + member * stride, ..own };
                let terms = (0..topology.neighbours().len())
                    .map(|it| memory.read(if it == topology.member() { own } else { theirs(it) }));
                let sums: Vec<_> = add(terms, 1).into_iter().flat_map(|sum| [sum, 0]).collect();
                memory.write(output + offset, &sums);
            }
            return;
        }
        Stage::Round { from: None, to } => (to.addr, vec![0; to.len / ELEMENT]),
        Stage::Round { from: Some(addr), to } => {
            (to.addr, add([memory.read(Span { addr, len: 2 * to.len })].into_iter(), 2))
        }
        Stage::Convert(conversion) => return convert(conversion, memory),
        _ => return arrived.iter().for_each(|(span, values)| memory.write(span.addr, values)),
    };
    memory.write(output, &values);
}

/// Stages that may run at once give the same values whichever come first.
fn in_turn(stage: Stage, is_host_first: bool) -> Vec<Stage> {
    match stage {
        Stage::Beside { network, host } if is_host_first => [host, network].concat(),
        Stage::Beside { network, host } => [network, host].concat(),
        stage => vec![stage],
    }
}

/// Each rank starts with `count` elements at address zero.
fn simulate(
    hosts: &[usize],
    count: usize,
    lossy: Option<Lossy>,
    is_host_first: bool,
    call: impl Fn(&mut Plan, Rank),
) -> (Vec<Memory>, Cost) {
    let (first, size) = (Topology::new(0, hosts.iter().map(Some)), hosts.len());
    let mut cost = Cost { bytes: vec![0; first.domains()], ..Cost::default() };
    let start = |rank| {
        let topology = first.seen_from(rank);
        let quantized = |lossy| Plan::quantized(&topology, WORKSPACE, lossy);
        let mut plan = lossy.map_or_else(|| Plan::new(&topology, WORKSPACE), quantized);
        call(&mut plan, rank);
        let overlaps = plan.stages.iter().filter(|it| matches!(it, Stage::Beside { .. })).count();
        cost.overlaps = cost.overlaps.max(overlaps);
        let stages: VecDeque<_> =
            plan.stages.into_iter().flat_map(|it| in_turn(it, is_host_first)).collect();
        cost.stages = cost.stages.max(stages.len());
        let remote =
            stages.iter().filter(|it| matches!(it, Stage::Exchange(_) | Stage::Sum { .. }));
        let sends: Vec<_> = remote.clone().flat_map(|it| transfers(it, &topology).sends).collect();
        cost.bytes[topology.domain()] += sends.iter().map(|it| it.1.len).sum::<usize>();
        (cost.hops, cost.messages) =
            (cost.hops.max(remote.count()), cost.messages.max(sends.len()));
        let mut memory = Memory(vec![1 << 40; (WORKSPACE.addr + WORKSPACE.len) / ELEMENT]);
        memory.write(0, &(0..count).map(|index| value(rank, index)).collect::<Vec<_>>());
        (topology, stages, memory, false)
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    let mut wires = HashMap::<_, VecDeque<Vec<u64>>>::new();
    let mut has_progressed = true;
    while std::mem::take(&mut has_progressed) {
        for (rank, (topology, stages, memory, has_sent)) in ranks.iter_mut().enumerate() {
            let Some(stage) = stages.front() else { continue };
            let Exchange { sends, receives } = transfers(stage, topology);
            if !std::mem::replace(has_sent, true) {
                for (peer, span) in sends {
                    wires.entry((rank, peer)).or_default().push_back(memory.read(span).to_vec());
                }
                has_progressed = true;
            }
            let wanted = |peer| receives.iter().filter(|it| it.0 == peer).count();
            if receives
                .iter()
                .all(|it| wires.get(&(it.0, rank)).map_or(0, VecDeque::len) >= wanted(it.0))
            {
                let take = |&(peer, span): &(Rank, Span)| {
                    let values = wires.get_mut(&(peer, rank)).unwrap().pop_front().unwrap();
                    assert_eq!(ELEMENT * values.len(), span.len);
                    (span, values)
                };
                finish(stage, topology, memory, receives.iter().map(take).collect());
                stages.pop_front();
                (*has_sent, has_progressed) = (false, true);
            }
        }
    }
    assert!(ranks.iter().all(|it| it.1.is_empty()) && wires.values().all(VecDeque::is_empty));
    (ranks.into_iter().map(|it| it.2).collect(), cost)
}

fn elements(first: usize, count: usize) -> Span {
    Span { addr: ELEMENT * first, len: ELEMENT * count }
}

/// Checks all-reduce, reduce-scatter, all-gather and broadcast in place, and gives their costs.
fn costs(hosts: &[usize], each: usize, lossy: Option<Lossy>) -> [Cost; 4] {
    let (size, count) = (hosts.len(), hosts.len() * each);
    let (whole, part) = (elements(0, count), |rank| elements(rank * each, each));
    let sums: Vec<u64> =
        (0..count).map(|index| (0..size).map(|rank| value(rank, index)).sum()).collect();
    let check = |call: &dyn Fn(&mut Plan, Rank), wanted: &dyn Fn(Rank, usize) -> u64| {
        let (memories, cost) = simulate(hosts, count, lossy, false, call);
        assert!(cost.overlaps == 0 || memories == simulate(hosts, count, lossy, true, call).0);
        for (rank, memory) in memories.iter().enumerate() {
            assert!(
                (0..count).all(|index| memory.get(ELEMENT * index) == wanted(rank, index)),
                "{hosts:?}"
            );
        }
        cost
    };
    let parts: Vec<_> =
        (0..size).map(|root| Part { root, from: part(root).addr, to: part(root) }).collect();
    let from_last = [Part { root: size - 1, from: 0, to: whole }];
    [
        check(&|plan, _| plan.all_reduce(whole, whole, ELEMENT), &|_, index| sums[index]),
        check(
            &|plan, rank| plan.reduce_scatter(part, Some(whole), part(rank), ELEMENT),
            &|rank, index| {
                if index / each == rank { sums[index] } else { value(rank, index) }
            },
        ),
        check(&|plan, _| plan.broadcast(&parts, true), &|_, index| value(index / each, index)),
        check(&|plan, _| plan.broadcast(&from_last, false), &|_, index| value(size - 1, index)),
    ]
}

#[test]
fn hosts_may_hold_any_numbers_of_ranks_in_any_order() {
    let layouts: [&[usize]; 6] = [
        &[0, 1],
        &[0, 1, 2],
        &[0, 1, 0],
        &[0, 1, 1, 0],
        &[0, 0, 0, 1, 1, 2, 2],
        &[0, 1, 2, 1, 1, 3, 1, 0],
    ];
    for hosts in layouts {
        for each in [1, 65, 700, 3_001] {
            costs(hosts, each, None);
            if hosts.iter().any(|host| hosts.iter().filter(|it| *it == host).count() > 1) {
                costs(hosts, each, Some(INT8));
            }
        }
    }
}

#[test]
fn on_64_hosts_a_call_has_two_hops_and_a_host_sends_no_value_twice() {
    for (ranks_a_host, each) in [(1, 128), (2, 64)] {
        let hosts: Vec<_> = (0..64 * ranks_a_host).map(|rank| rank / ranks_a_host).collect();
        // A ring sends this much from each host in each of its two phases.
        let ring = ELEMENT * hosts.len() * each * 63 / 64;
        let terms = if ranks_a_host == 1 { ring } else { 2 * ring };
        let [all_reduce, reduce_scatter, all_gather, broadcast] = costs(&hosts, each, None);
        for (cost, hops, bytes) in
            [(all_reduce, 2, terms + ring), (reduce_scatter, 1, terms), (all_gather, 1, ring)]
        {
            assert_eq!((cost.hops, cost.messages, cost.bytes), (hops, 63 * hops, vec![bytes; 64]));
        }
        assert!(
            broadcast.hops == 2 && broadcast.bytes.iter().all(|bytes| *bytes <= ring + 64 * 68)
        );
    }
}

#[test]
fn the_launches_of_a_short_call_do_not_grow_with_the_hosts() {
    for count in [2, 64] {
        let hosts: Vec<_> = (0..2 * count).map(|rank| rank / 2).collect();
        let [all_reduce, reduce_scatter, all_gather, _] = costs(&hosts, 64, None);
        assert!(all_reduce.stages <= 5);
        assert_eq!([reduce_scatter.stages, all_gather.stages], [3, 2]);
    }
}

#[test]
fn a_short_all_reduce_needs_no_stage_after_the_network() {
    let stages = |hosts: &[usize], each| costs(hosts, each, None)[0].stages;
    assert_eq!(stages(&[0, 0, 1, 1], 100), 3);
    // The last rank of the larger host carries nothing, and must be given the result.
    assert_eq!(stages(&[0, 0, 0, 1, 1], 100), 4);
}

#[test]
fn a_long_sum_works_within_the_hosts_while_it_crosses_the_network() {
    let overlaps = |each| costs(&[0, 0, 1, 1], each, None).map(|cost| cost.overlaps);
    assert_eq!(overlaps(64)[..2], [0, 0]);
    assert_eq!(overlaps(8_000)[..2], [4, 3]);
}

#[test]
fn a_codec_keeps_its_saving_with_8_ranks_a_host() {
    let hosts: Vec<_> = (0..24).map(|rank| rank / 8).collect();
    let ring = ELEMENT * 24 * 512 * 2 / 3;
    let [all_reduce, reduce_scatter, ..] = costs(&hosts, 512, Some(INT8));
    assert_eq!(all_reduce.bytes, [2 * ring * 132 / 256; 3]);
    assert_eq!(reduce_scatter.bytes, [ring * 132 / 256; 3]);
}

#[test]
fn what_a_codec_has_lost_replaces_the_whole_input() {
    let (count, lossy) = (7_001, Some(Lossy { keeps_loss: true, ..INT8 }));
    let call =
        |plan: &mut Plan, _| plan.all_reduce(elements(0, count), elements(count, count), ELEMENT);
    for memory in simulate(&[0, 1, 0], count, lossy, false, call).0 {
        assert!(memory.read(elements(0, count)).iter().all(|lost| *lost == 0));
        let sum = |index| (0..3).map(|rank| value(rank, index)).sum::<u64>();
        assert!(memory.read(elements(count, count)).iter().copied().eq((0..count).map(sum)));
    }
}
