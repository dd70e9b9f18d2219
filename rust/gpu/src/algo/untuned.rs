//! What "auto" means on the peer link where no tuning table says.

use super::algorithm::{Algorithm, whole_bytes};
use super::broadcast_sum::BROADCAST_SUM;
use super::direct::Direct;
use super::gather_sum::GATHER_SUM;
use super::relay::Relay;
use super::two_shot::TWO_SHOT;
use crate::bootstrap::MemoryKind;
use rsccl_core::{Kind, Op};

/// Above this, over all ranks, sending every element to every peer costs more than a barrier.
const LARGEST_BROADCAST_SUM: usize = 512 << 10;
/// Above this, over all pairs of ranks, reading whole inputs costs more than a second step.
const LARGEST_GATHER_SUM: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Untuned {
    pub memory: MemoryKind,
    /// The ranks share a GPU under MPS.
    pub shares_gpu: bool,
}

impl Untuned {
    /// All candidates give the same bits.
    pub fn choose(
        self,
        op: &Op,
        ranks: usize,
        serves: impl Fn(&&'static dyn Algorithm) -> bool,
    ) -> Option<&'static dyn Algorithm> {
        let total = whole_bytes(op).saturating_mul(ranks);
        let in_peer_memory = op.kind == Kind::AllReduce && op.placement != 0;
        let first_of =
            |candidates: &[&'static dyn Algorithm]| candidates.iter().copied().find(&serves);
        if total <= LARGEST_BROADCAST_SUM {
            first_of(&[&BROADCAST_SUM, &Direct])
        } else if in_peer_memory && serves(&(&TWO_SHOT as _)) {
            Some(&TWO_SHOT)
        } else if !self.shares_gpu || self.memory == MemoryKind::Pinned {
            // The bytes cross a link, which is then what takes the time.
            let candidates = [&Direct as &dyn Algorithm, &Relay].into_iter().filter(&serves);
            candidates.min_by_key(|it| it.link_bytes(op, ranks, self.memory))
        } else if total.saturating_mul(ranks) <= LARGEST_GATHER_SUM {
            first_of(&[&GATHER_SUM, &Direct])
        } else if op.kind == Kind::Broadcast || op.kind == Kind::Reduce && ranks == 2 {
            first_of(&[&Direct])
        } else {
            first_of(&[&Relay, &Direct])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algo::registry::{find, tunable_algorithms};
    use rsccl_core::{AlgorithmName, Buffer, DType, Parts};

    fn op(kind: Kind, kib: usize, placement: u64) -> Op {
        let side = Parts::Whole(Buffer { addr: 8, count: kib << 8 });
        Op { input: side.clone(), output: side, placement, ..Op::new(kind, DType::F32) }
    }

    fn choose(untuned: Untuned, op: &Op, ranks: usize) -> &'static dyn Algorithm {
        let has_memory =
            |it: &dyn Algorithm| untuned.memory == MemoryKind::Gpu || !it.needs_gpu_memory();
        untuned
            .choose(op, ranks, |it| it.objection(op, ranks).is_none() && has_memory(*it))
            .unwrap()
    }

    #[test]
    fn on_one_gpu_the_all_reduce_follows_the_size_the_ranks_and_the_memory() {
        let (broadcast, gather, two_shot) = ("broadcast_sum", "gather_sum", "two_shot");
        let by_size = |ranks, placement| {
            let untuned = Untuned { memory: MemoryKind::Gpu, shares_gpu: true };
            let name =
                |kib| choose(untuned, &op(Kind::AllReduce, kib, placement), ranks).names()[0];
            [64, 256, 1 << 10, 64 << 10].map(name)
        };
        assert_eq!(by_size(2, 0), [broadcast, broadcast, gather, "relay"]);
        assert_eq!(by_size(4, 0), [broadcast, gather, gather, "relay"]);
        assert_eq!(by_size(8, 0), [broadcast, gather, "relay", "relay"]);
        assert_eq!(by_size(2, 1), [broadcast, broadcast, two_shot, two_shot]);
        assert_eq!(by_size(4, 1), [broadcast, two_shot, two_shot, two_shot]);
    }

    #[test]
    fn on_separate_gpus_from_1_mib_no_algorithm_moves_fewer_bytes() {
        for (ranks, memory) in (2..=8).flat_map(|n| [(n, MemoryKind::Gpu), (n, MemoryKind::Pinned)])
        {
            for op in Kind::ALL.iter().flat_map(|it| [op(*it, 1 << 10, 0), op(*it, 64 << 10, 0)]) {
                let bytes = |it: &dyn Algorithm| it.link_bytes(&op, ranks, memory).unwrap();
                let names = tunable_algorithms(&op, memory == MemoryKind::Pinned);
                let least =
                    names.iter().map(|name| bytes(find(AlgorithmName::new(name)).unwrap())).min();
                let chosen = choose(Untuned { memory, shares_gpu: false }, &op, ranks);
                assert_eq!(Some(bytes(chosen)), least, "{} on {ranks} in {memory:?}", op.kind);
            }
        }
    }
}
