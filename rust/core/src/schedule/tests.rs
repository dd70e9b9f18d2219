use super::simulator::{DTYPE, Job, REDUCE, SMALL, World, add, round};
use super::*;
use crate::{Buffer, Codec, Kind, Op, Parts, Rank, Signature};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const COLLECTIVES: &[Kind] = Kind::ALL.split_at(Kind::Send as usize).0;
const UNTOUCHED: u32 = 0xeeee_eeee;

/// One collective, described for all ranks.
#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    count: usize,
    root: Rank,
    uneven: bool,
    in_place: bool,
}

impl Case {
    fn of(kind: Kind, count: usize) -> Self {
        Self { kind, count, root: 0, uneven: false, in_place: false }
    }

    /// The elements that go from one rank to another.
    fn len(self, from: Rank, to: Rank) -> usize {
        let key = match self.kind {
            Kind::AllGather | Kind::Gather => from,
            Kind::ReduceScatter | Kind::Scatter => to,
            Kind::AllToAll => 3 * from + to,
            _ => return self.count,
        };
        if self.uneven { self.count * (add(key as u32, 1) as usize % 4) / 3 } else { self.count }
    }

    fn splits(self, rank: Rank) -> (bool, bool) {
        let is_root = rank == self.root;
        match self.kind {
            Kind::AllToAll => (true, true),
            Kind::ReduceScatter => (true, false),
            Kind::AllGather => (false, true),
            Kind::Scatter => (is_root, false),
            Kind::Gather => (false, is_root),
            _ => (false, false),
        }
    }

    fn op(self, world: &mut World, rank: Rank, size: usize) -> Op {
        let (split_input, split_output) = self.splits(rank);
        let mut side = |split: bool, len: &dyn Fn(Rank) -> usize| {
            let peers = if split { 0..size } else { rank..rank + 1 };
            let mut buffer = |count| Buffer { addr: world.allocate(4 * count), count };
            peers.map(|peer| buffer(len(peer))).collect::<Vec<_>>()
        };
        let mut input = side(split_input, &|to| self.len(rank, to));
        let mut output = side(split_output, &|from| self.len(from, rank));
        match (self.in_place, split_input, split_output) {
            (true, false, false) => output = input.clone(),
            (true, true, false) => output = vec![input[rank]],
            (true, false, true) => input = vec![output[rank]],
            _ => {}
        }
        for (part, buffer) in input.iter().enumerate() {
            (0..buffer.count).for_each(|i| world.set(buffer.addr + 4 * i, value(rank, part, i)));
        }
        let parts = |split, side: Vec<Buffer>| match split {
            true => Parts::PerRank(side),
            false => Parts::Whole(side[0]),
        };
        let mut op = Op {
            reduce: REDUCE,
            peer: self.kind.is_rooted().then_some(self.root),
            input: parts(split_input, input),
            output: parts(split_output, output),
            ..Op::new(self.kind, DTYPE)
        };
        op.validate(rank, size).unwrap();
        op
    }

    /// Element `i` of part `part` of the output of `rank`, given the sums of whole inputs.
    fn expected(self, topology: &Topology, sums: &[u32], rank: Rank, part: Rank, i: usize) -> u32 {
        match self.kind {
            Kind::AllReduce => sums[i],
            Kind::Reduce if rank == self.root => sums[i],
            Kind::ReduceScatter => sum(topology, rank, i),
            Kind::Broadcast => value(self.root, 0, i),
            Kind::Scatter => value(self.root, rank, i),
            Kind::AllGather => value(part, 0, i),
            Kind::Gather if rank == self.root => value(part, 0, i),
            Kind::AllToAll => value(part, rank, i),
            _ if self.in_place => value(rank, 0, i),
            _ => UNTOUCHED,
        }
    }
}

fn value(rank: Rank, part: usize, index: usize) -> u32 {
    add(add(add(rank as u32, 1), part as u32), index as u32)
}

/// The one bracketing that a layout of ranks allows.
fn sum(topology: &Topology, part: usize, index: usize) -> u32 {
    let of_domain = |domain| {
        topology.members(domain).iter().map(|&rank| value(rank, part, index)).reduce(add).unwrap()
    };
    let mut sums: Vec<u32> = (0..topology.domains()).map(of_domain).collect();
    while sums.len() > 1 {
        let paired = 2 * (sums.len() - sums.len().next_power_of_two() / 2);
        let pairs = sums[..paired].chunks(2).map(|pair| add(pair[0], pair[1]));
        sums = pairs.chain(sums[paired..].iter().copied()).collect();
    }
    round(sums[0])
}

fn ops(job: &Job, case_of: impl Fn(Rank) -> Vec<Case>) -> Vec<Vec<Op>> {
    let (size, mut world) = (job.topology.size(), job.world.borrow_mut());
    let mut of_rank = |rank| case_of(rank).iter().map(|c| c.op(&mut world, rank, size)).collect();
    (0..size).map(&mut of_rank).collect()
}

/// Runs the cases back to back, and compares every output.
fn check(hosts: &[usize], sizes: Sizes, cases: &[Case], seed: u32) -> Job {
    let mut job = Job::new(hosts, sizes);
    let ops = ops(&job, |_| cases.to_vec());
    for (rank, outcome) in job.run(&ops, seed).into_iter().enumerate() {
        assert_eq!(outcome, Some(Ok(())), "rank {rank}");
    }
    for (index, case) in cases.iter().enumerate() {
        let world = job.world.borrow();
        let sums: Vec<_> = (0..case.count).map(|i| sum(&job.topology, 0, i)).collect();
        for (rank, ops) in ops.iter().enumerate() {
            for (part, buffer) in ops[index].output.buffers().iter().enumerate() {
                for i in 0..buffer.count {
                    let expected = case.expected(&job.topology, &sums, rank, part, i);
                    let found = world.get(buffer.addr + 4 * i);
                    assert_eq!(found, expected, "{case:?}, rank {rank}, part {part}, index {i}");
                }
            }
        }
    }
    job
}

fn hosts() -> impl Strategy<Value = Vec<usize>> {
    (1..12usize).prop_flat_map(|hosts| prop::collection::vec(0..hosts, 1..14))
}

fn case(size: usize) -> impl Strategy<Value = Case> {
    let count = prop_oneof![0..6usize, 0..60usize, 0..900usize];
    (prop::sample::select(COLLECTIVES), count, 0..size, any::<bool>(), any::<bool>()).prop_map(
        |(kind, count, root, uneven, in_place)| Case { kind, count, root, uneven, in_place },
    )
}

fn job(cases: std::ops::Range<usize>) -> impl Strategy<Value = (Vec<usize>, Vec<Case>)> {
    hosts().prop_flat_map(move |hosts| {
        (Just(hosts.clone()), prop::collection::vec(case(hosts.len()), cases.clone()))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_collective_is_right_on_any_layout((hosts, cases) in job(1..4), seed: u32) {
        check(&hosts, SMALL, &cases, seed);
    }

    #[test]
    fn a_different_call_is_found_and_nobody_finishes(
        (hosts, cases) in job(2..3),
        odd: prop::sample::Index,
        seed: u32,
    ) {
        let mut job = Job::new(&hosts, SMALL);
        let odd = odd.index(hosts.len());
        let ops = ops(&job, |rank| vec![cases[usize::from(rank == odd)]]);
        let signature = |rank: Rank| Signature::of(&ops[rank % hosts.len()][0]);
        let sizes_differ = |peer| {
            let (usual, unusual) = (cases[0], cases[1]);
            let linked = usual.kind == Kind::AllToAll || usual.root == peer || usual.root == odd;
            let pairwise = matches!(usual.kind, Kind::AllToAll | Kind::Gather | Kind::Scatter);
            pairwise && linked && peer != odd && usual.len(odd, peer) != unusual.len(odd, peer)
                && usual.len(peer, odd) != unusual.len(peer, odd)
        };
        prop_assume!(signature(odd) != signature(odd + 1) || (0..hosts.len()).any(sizes_differ));

        let faults: Vec<_> = job.run(&ops, seed).into_iter().flatten().collect();
        prop_assert!(!faults.is_empty());
        for fault in faults {
            let Err(Fault::Mismatch(error)) = fault.map_err(|fault| *fault) else {
                panic!("a rank did not report a mismatch");
            };
            prop_assert!(error.message.contains(&format!("rank {odd} ")), "{error}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_quantized_call_ends_unless_a_rank_asks_for_another_codec(
        hosts in hosts(),
        kind in prop::sample::select(&[Kind::AllReduce, Kind::ReduceScatter]),
        count in prop_oneof![0..3usize, 0..9000usize],
        last in prop::sample::select(&[Codec::Int8, Codec::Int4, Codec::Plain]),
        seed: u32,
    ) {
        let mut job = Job::new(&hosts, SMALL);
        let mut ops = ops(&job, |_| vec![Case { uneven: true, ..Case::of(kind, count) }]);
        ops.iter_mut().for_each(|ops| ops[0].codec = Codec::Int8);
        ops[hosts.len() - 1][0].codec = last;
        let ends: Vec<_> = job.run(&ops, seed).into_iter().flatten().collect();
        if last == Codec::Int8 || hosts.len() == 1 {
            prop_assert_eq!(ends, vec![Ok(()); hosts.len()]);
        } else {
            let is_mismatch = |end: Step| end.is_err_and(|f| matches!(*f, Fault::Mismatch(_)));
            prop_assert!(!ends.is_empty() && ends.into_iter().all(is_mismatch));
        }
    }
}

#[test]
fn a_part_of_the_wrong_size_stops_every_rank() {
    for hosts in [[0, 0, 0], [0, 0, 1], [0, 1, 2]] {
        let mut job = Job::new(&hosts, SMALL);
        let ops = ops(&job, |rank| vec![Case::of(Kind::Gather, if rank == 2 { 0 } else { 3 })]);
        let outcomes = job.run(&ops, 0);
        let message = "ranks disagree about the sizes in gather(int32, root 0): rank 2 sends 0 \
                       elements to rank 0, but rank 0 expects 3 from rank 2";
        let fault = Fault::Mismatch(crate::Error::new(crate::ErrorKind::Mismatch, message));
        assert_eq!(outcomes, [Some(Err(Box::new(fault))), None, None]);
    }
}

#[test]
fn no_rank_finishes_an_all_to_all_in_which_one_part_is_wrong() {
    for hosts in [[0, 0, 1, 1], [0, 1, 1, 2], [0, 1, 2, 3]] {
        for from in 1..4 {
            let mut job = Job::new(&hosts, SMALL);
            let mut ops = ops(&job, |_| vec![Case::of(Kind::AllToAll, 3)]);
            let Parts::PerRank(parts) = &mut ops[from][0].input else { unreachable!() };
            parts[0].count = 2;
            let outcomes = job.run(&ops, 0);
            assert!(matches!(outcomes[..], [Some(Err(_)), None, None, None]), "{outcomes:?}");
        }
    }
}

#[test]
fn a_small_call_sends_no_message_only_to_agree() {
    let messages =
        |kind| check(&blocks(8, 1), SMALL, &[Case::of(kind, 1)], 0).world.take().messages;
    assert_eq!([Kind::Barrier, Kind::Broadcast, Kind::ReduceScatter].map(messages), [8 * 3; 3]);
    // One for each part, and in an all-to-all one for the balance beside it.
    assert_eq!([Kind::AllGather, Kind::AllToAll].map(messages), [8 * 7, 2 * 8 * 7]);
}

fn blocks(ranks: usize, per_host: usize) -> Vec<usize> {
    (0..ranks).map(|rank| rank / per_host).collect()
}

#[test]
fn thousands_of_ranks_reduce_over_a_logarithmic_number_of_links() {
    for (ranks, per_host) in [(4096, 1), (4096, 8), (3001, 3)] {
        let cases = [(Kind::AllReduce, 1), (Kind::AllReduce, 150), (Kind::Barrier, 0)];
        let job = check(&blocks(ranks, per_host), SMALL, &cases.map(|(k, n)| Case::of(k, n)), 0);
        let links = job.world.borrow().links.iter().map(|links| links.len()).max().unwrap();
        assert!(links <= job.topology.domains().ilog2() as usize + 1, "{links} links");
    }
}

fn check_every_kind(ranks: usize, per_host: usize) {
    let sizes = Sizes { scratch: (8 * ranks / per_host).next_power_of_two(), ..SMALL };
    for &kind in COLLECTIVES {
        let case = Case { root: ranks / 3, ..Case::of(kind, 1) };
        check(&blocks(ranks, per_host), sizes, &[case], 0);
    }
}

#[test]
fn every_collective_is_right_on_hundreds_of_ranks() {
    check_every_kind(250, 4);
}

#[test]
#[cfg_attr(debug_assertions, ignore = "moves 16 million parts: run it with --release")]
fn every_collective_is_right_on_4096_ranks() {
    check_every_kind(4096, 8);
}

#[test]
fn bytes_cross_the_network_no_more_often_than_they_must() {
    let (domains, ranks, count) = (4, 12, 1920);
    let crossings = |kind| {
        let sizes = Sizes { halve_above: 0, ..SMALL };
        let job = check(&blocks(ranks, 3), sizes, &[Case::of(kind, count)], 0);
        job.world.borrow().network_bytes / (4 * count)
    };
    assert_eq!(crossings(Kind::Broadcast), domains - 1);
    assert_eq!(crossings(Kind::AllGather), ranks * (domains - 1));
    assert_eq!(crossings(Kind::AllToAll), ranks * (ranks - 3));
    // A partial sum is twice as wide as an element here.
    assert_eq!(crossings(Kind::ReduceScatter), 2 * ranks * (domains - 1));
    assert_eq!(crossings(Kind::AllReduce), (2 + 1) * (domains - 1));
}
