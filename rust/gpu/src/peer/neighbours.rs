//! What the ranks of one host know of each other's GPUs, and what they choose by it.

use super::tuning;
use crate::exchange::Exchange;
use crate::platform::GpuInfo;
use rsccl_core::{Algorithm, Op, Result, Table};
use serde::{Deserialize, Serialize};

/// Above this, over all ranks, sending every element to every peer costs more than a barrier.
const LARGEST_BROADCAST_SUM: usize = 512 << 10;
/// Above this, over all ranks, reading every peer's whole input costs more than a second barrier.
const LARGEST_GATHER_SUM: usize = 16 << 20;
/// Up to this many ranks, reading whole inputs is the faster way at any size.
const FEW_RANKS: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
struct Card {
    gpu: GpuInfo,
    /// NCCL takes ranks with different values for different hosts, whatever GPU they use.
    nccl_host: String,
    /// Only the first rank's count, so that all agree.
    tables: Vec<Table>,
}

/// Equal on every rank.
pub struct Neighbours {
    /// NCCL would refuse these ranks.
    pub need_mailboxes: bool,
    /// How many blocks a kernel that waits for peers may have.
    pub waiting_blocks: usize,
    /// What a tuning table must have been measured on.
    pub hardware: String,
    /// Whether a kernel that waits for a peer leaves that peer free to run.
    kernels_overlap: bool,
    table: Option<Table>,
}

impl Neighbours {
    pub fn meet(exchange: &Exchange, is_tuned: bool) -> Result<Self> {
        let reads_tables = is_tuned && exchange.seat.rank == 0;
        let own = Card {
            gpu: exchange.seat.device.cuda.info()?,
            nccl_host: std::env::var("NCCL_HOSTID").unwrap_or_default(),
            tables: if reads_tables { tuning::load() } else { Vec::new() },
        };
        Ok(Self::of(exchange.gather("card", &own)?))
    }

    fn of(cards: Vec<Card>) -> Self {
        let sharers = |card: &Card| cards.iter().filter(|c| c.gpu.uuid == card.gpu.uuid).count();
        let are_twins = |a: &Card, b: &Card| a.gpu.uuid == b.gpu.uuid && a.nccl_host == b.nccl_host;
        let need_mailboxes =
            cards.iter().any(|card| cards.iter().filter(|c| are_twins(c, card)).count() > 1);
        let kernels_overlap = cards.iter().all(|card| card.gpu.under_mps || sharers(card) == 1);
        let blocks = cards.iter().map(|c| waiting_blocks(c.gpu.multiprocessors, sharers(c)));

        let name = |card: &Card| format!("{} {:08x}", card.gpu.name, card.gpu.uuid >> 96);
        let mut gpus: Vec<_> = cards.iter().map(name).collect();
        gpus.sort();
        gpus.dedup();
        let hardware = format!(
            "{} ranks on {}{}{}",
            cards.len(),
            gpus.join(", "),
            if kernels_overlap { "" } else { ", in time slices" },
            if need_mailboxes { ", without NCCL" } else { "" },
        );
        let table = cards[0].tables.iter().find(|table| table.hardware == hardware).cloned();
        let waiting_blocks = blocks.min().unwrap_or(1);
        Self { need_mailboxes, waiting_blocks, hardware, kernels_overlap, table }
    }

    /// The kernel that "auto" means for `op`, if it does not mean the channel's own link.
    #[inline]
    pub fn choose(&self, op: &Op, size: usize, deterministic: bool) -> Option<Algorithm> {
        let prefers_kernels = self.need_mailboxes && self.kernels_overlap;
        if self.table.is_none() && !prefers_kernels {
            return None;
        }
        let bytes = op.input.count() * op.dtype.size();
        let in_peer_memory = op.placement != 0;
        let tuned = self.table.as_ref().map(|table| table.choose(bytes as u64, in_peer_memory));
        let chosen = match tuned.filter(|tuned| tuned.is_deterministic() || !deterministic) {
            Some(tuned) if tuned != Algorithm::Auto => tuned,
            _ if !prefers_kernels => return None,
            _ => untuned_kernel(bytes, size, in_peer_memory),
        };
        (chosen.uses_peer_memory() && chosen.objection(op, size, true).is_none()).then_some(chosen)
    }
}

/// The fastest kernel for ranks that share a GPU under MPS. All three give the same bits.
fn untuned_kernel(bytes: usize, ranks: usize, in_peer_memory: bool) -> Algorithm {
    let total = bytes.saturating_mul(ranks);
    if total <= LARGEST_BROADCAST_SUM {
        Algorithm::BroadcastSum
    } else if !in_peer_memory && (ranks <= FEW_RANKS || total <= LARGEST_GATHER_SUM) {
        Algorithm::GatherSum
    } else {
        Algorithm::TwoShot
    }
}

/// A late rank may have a kernel to run first that can share no multiprocessor with a waiting
/// block. So the other ranks' blocks leave a quarter of them empty, which has room for a cluster.
fn waiting_blocks(multiprocessors: usize, sharers: usize) -> usize {
    (multiprocessors * 3 / 4 / (sharers - 1).max(1)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rsccl_core::{Buffer, DType, Kind, Parts, Rule};

    fn meet(
        gpus: [u128; 2],
        nccl_hosts: [&str; 2],
        under_mps: bool,
        tables: &[Table],
    ) -> Neighbours {
        let card = |rank: usize| Card {
            gpu: GpuInfo {
                name: "G".into(),
                uuid: gpus[rank] << 96,
                multiprocessors: 10,
                under_mps,
            },
            nccl_host: nccl_hosts[rank].into(),
            tables: if rank == 0 { tables.to_vec() } else { Vec::new() },
        };
        Neighbours::of(vec![card(0), card(1)])
    }

    fn all_reduce(dtype: DType) -> Op {
        Op { input: Parts::Whole(Buffer { addr: 8, count: 4 }), ..Op::new(Kind::AllReduce, dtype) }
    }

    #[test]
    fn waiting_ranks_leave_a_late_one_empty_multiprocessors() {
        assert_eq!([1, 2, 3, 4, 8].map(|ranks| waiting_blocks(132, ranks)), [99, 99, 49, 33, 14]);
        assert_eq!(waiting_blocks(4, 8), 1);
    }

    #[test]
    fn untuned_kernels_are_the_default_only_on_a_shared_gpu_under_mps() {
        let auto = |n: Neighbours| (n.need_mailboxes, n.choose(&all_reduce(DType::F32), 2, false));
        assert_eq!(auto(meet([1, 2], ["", ""], true, &[])), (false, None));
        assert_eq!(auto(meet([1, 1], ["a", "b"], true, &[])), (false, None));
        assert_eq!(auto(meet([1, 1], ["", ""], false, &[])), (true, None));
        assert_eq!(auto(meet([1, 1], ["", ""], true, &[])), (true, Some(Algorithm::BroadcastSum)));
    }

    #[test]
    fn the_untuned_kernel_follows_the_size_the_ranks_and_the_memory() {
        use Algorithm::{BroadcastSum, GatherSum, TwoShot};
        let by_size = |ranks, in_peer_memory| {
            [64, 256, 1 << 10, 64 << 10].map(|kib| untuned_kernel(kib << 10, ranks, in_peer_memory))
        };
        assert_eq!(by_size(2, false), [BroadcastSum, BroadcastSum, GatherSum, GatherSum]);
        assert_eq!(by_size(4, false), [BroadcastSum, GatherSum, GatherSum, TwoShot]);
        assert_eq!(by_size(8, false), [BroadcastSum, GatherSum, GatherSum, TwoShot]);
        assert_eq!(by_size(2, true), [BroadcastSum, BroadcastSum, TwoShot, TwoShot]);
        assert_eq!(by_size(4, true), [BroadcastSum, TwoShot, TwoShot, TwoShot]);
    }

    #[test]
    fn a_table_holds_for_its_own_hardware_and_for_calls_that_its_choice_can_serve() {
        let tables = [Table {
            hardware: meet([1, 2], ["", ""], false, &[]).hardware,
            ordinary: vec![Rule { up_to_bytes: 64, algorithm: Algorithm::Ring }],
            peer_memory: Vec::new(),
        }];
        let (tuned, floats) = (meet([2, 1], ["", ""], false, &tables), all_reduce(DType::F32));
        assert_eq!(tuned.choose(&floats, 2, false), Some(Algorithm::Ring));
        assert_eq!(tuned.choose(&floats, 2, true), None);
        assert_eq!(tuned.choose(&all_reduce(DType::I64), 2, false), None);
        assert_eq!(meet([1, 3], ["", ""], false, &tables).choose(&floats, 2, false), None);
    }
}
