//! Picks each operation's algorithm, only from facts that all ranks share.

use super::algorithm::Algorithm;
use super::broadcast_sum::BROADCAST_SUM;
use super::gather_sum::GATHER_SUM;
use super::native::Native;
use super::quantized::Quantized;
use super::rank_order::RankOrder;
use super::two_shot::TWO_SHOT;
use super::{registry, tuning};
use crate::bootstrap::{Bootstrap, LinkKind, Member, Topology};
use rsccl_core::{AlgorithmName, Op, Result, Table};

/// Above this, over all ranks, sending every element to every peer costs more than a barrier.
const LARGEST_BROADCAST_SUM: usize = 512 << 10;
/// Above this, over all ranks, reading every peer's whole input costs more than a second barrier.
const LARGEST_GATHER_SUM: usize = 16 << 20;
/// Up to this many ranks, reading whole inputs is the faster way at any size.
const FEW_RANKS: usize = 3;

/// The default is for a channel that only sends and receives.
#[derive(Default)]
pub struct Selector {
    /// Reductions must add in rank order, which NCCL does not.
    deterministic: bool,
    lacks_nccl: bool,
    /// The ranks share a GPU under MPS, where the kernels beat the mailboxes at any size.
    prefers_kernels: bool,
    table: Option<Table>,
}

impl Selector {
    /// All ranks call it. Only the first one's tuning table counts, so that all agree.
    pub fn agree(bootstrap: &Bootstrap, topology: &Topology, deterministic: bool) -> Result<Self> {
        let table = match topology.local() {
            Ok(local) => bootstrap.broadcast("table", || Ok(tuning::load(&local.hardware)))?,
            Err(_) => None,
        };
        Ok(Self::new(topology, deterministic, table))
    }

    fn new(topology: &Topology, deterministic: bool, table: Option<Table>) -> Self {
        let lacks_nccl = !topology.uses(LinkKind::Nccl);
        let prefers_kernels =
            topology.local().is_ok_and(|it| it.shares_openly && it.kernels_overlap);
        Self { deterministic, lacks_nccl, prefers_kernels, table }
    }

    /// The error is a refusal that all ranks share. What the call did not ask for itself gives way
    /// to [`plain`](Self::plain) if the ranks turn out not to share memory.
    #[inline]
    pub fn select(&self, op: &Op, member: &Member) -> Result<&'static dyn Algorithm> {
        Ok(match op.algorithm {
            AlgorithmName::AUTO => {
                self.preferred(op, member.size).unwrap_or_else(|| self.plain(op, member))
            }
            AlgorithmName::NCCL if self.lacks_nccl && !op.is_default_algorithm => {
                return Err(op.refusal(op.algorithm, "NCCL refuses ranks that share a GPU"));
            }
            AlgorithmName::NCCL => self.plain(op, member),
            name => registry::find(name).expect("the engine checked the name"),
        })
    }

    /// The algorithm for `op` among those that need nothing but the channel's links.
    #[inline]
    pub fn plain(&self, op: &Op, member: &Member) -> &'static dyn Algorithm {
        if op.codec.is_lossy() {
            &Quantized
        } else if !op.kind.reduces() || !self.deterministic && Native::reduces(op, member) {
            &Native
        } else {
            &RankOrder
        }
    }

    /// The kernel that "auto" means for `op`, if it means one.
    #[inline]
    fn preferred(&self, op: &Op, size: usize) -> Option<&'static dyn Algorithm> {
        if self.table.is_none() && !self.prefers_kernels || op.codec.is_lossy() {
            return None;
        }
        let bytes = op.input.count() * op.dtype.size();
        let in_peer_memory = op.placement != 0;
        let tuned = self.table.as_ref().map(|table| table.choose(bytes as u64, in_peer_memory));
        let is_allowed = |name: &_| !self.deterministic || registry::is_deterministic(*name);
        let chosen = match tuned.filter(is_allowed).unwrap_or_default() {
            AlgorithmName::AUTO if self.prefers_kernels => untuned(bytes, size, in_peer_memory),
            name => registry::find(name)?,
        };
        chosen.objection(op, size).is_none().then_some(chosen)
    }
}

/// The fastest kernel for ranks that share a GPU under MPS. All three give the same bits.
fn untuned(bytes: usize, ranks: usize, in_peer_memory: bool) -> &'static dyn Algorithm {
    let total = bytes.saturating_mul(ranks);
    if total <= LARGEST_BROADCAST_SUM {
        &BROADCAST_SUM
    } else if !in_peer_memory && (ranks <= FEW_RANKS || total <= LARGEST_GATHER_SUM) {
        &GATHER_SUM
    } else {
        &TWO_SHOT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::{LocalTopology, PeerInfo};
    use crate::sys::GpuInfo;
    use rsccl_core::{Buffer, DType, Kind, Parts, Rule};

    fn topology(gpus: [u128; 2], nccl_hosts: [&str; 2], under_mps: bool) -> Topology {
        let peer = |rank: usize| PeerInfo {
            gpu: GpuInfo {
                name: "G".into(),
                uuid: gpus[rank] << 96,
                multiprocessors: 10,
                under_mps,
            },
            nccl_host: nccl_hosts[rank].into(),
            nccl_allows_sharing: nccl_hosts[rank] == "allows",
            ranks_on_host: 2,
        };
        Topology::of(&[0, 0], Some(LocalTopology::of(&[peer(0), peer(1)])))
    }

    fn preferred(selector: &Selector, dtype: DType) -> Option<&'static str> {
        let input = Parts::Whole(Buffer { addr: 8, count: 4 });
        let op = Op { input, ..Op::new(Kind::AllReduce, dtype) };
        selector.preferred(&op, 2).map(|algorithm| algorithm.names()[0])
    }

    #[test]
    fn untuned_kernels_are_the_default_only_on_a_shared_gpu_under_mps() {
        let auto = |topology: Topology| {
            let selector = Selector::new(&topology, false, None);
            (topology.uses(LinkKind::Mailboxes), preferred(&selector, DType::F32))
        };
        assert_eq!(auto(topology([1, 2], ["", ""], true)), (false, None));
        assert_eq!(auto(topology([1, 1], ["a", "b"], true)), (false, None));
        assert_eq!(auto(topology([1, 1], ["", ""], false)), (true, None));
        assert_eq!(auto(topology([1, 1], ["", ""], true)), (true, Some("broadcast_sum")));
        assert_eq!(auto(topology([1, 1], ["allows"; 2], true)), (false, Some("broadcast_sum")));
    }

    #[test]
    fn the_untuned_kernel_follows_the_size_the_ranks_and_the_memory() {
        let (broadcast, gather, two_shot) = ("broadcast_sum", "gather_sum", "two_shot");
        let by_size = |ranks, in_peer_memory| {
            let name = |kib: usize| untuned(kib << 10, ranks, in_peer_memory).names()[0];
            [64, 256, 1 << 10, 64 << 10].map(name)
        };
        assert_eq!(by_size(2, false), [broadcast, broadcast, gather, gather]);
        assert_eq!(by_size(4, false), [broadcast, gather, gather, two_shot]);
        assert_eq!(by_size(8, false), [broadcast, gather, gather, two_shot]);
        assert_eq!(by_size(2, true), [broadcast, broadcast, two_shot, two_shot]);
        assert_eq!(by_size(4, true), [broadcast, two_shot, two_shot, two_shot]);
    }

    #[test]
    fn a_table_holds_for_the_calls_that_its_choice_can_serve() {
        let ordinary = vec![Rule { up_to_bytes: 64, algorithm: AlgorithmName::new("ring") }];
        let table = Table { ordinary, ..Table::default() };
        let topology = topology([1, 2], ["", ""], false);
        let tuned = |deterministic| Selector::new(&topology, deterministic, Some(table.clone()));
        assert_eq!(preferred(&tuned(false), DType::F32), Some("ring"));
        assert_eq!(preferred(&tuned(true), DType::F32), None);
        assert_eq!(preferred(&tuned(false), DType::I64), None);
    }

    #[test]
    fn a_table_is_for_the_same_gpus_in_any_order() {
        let hardware = |gpus| topology(gpus, ["", ""], false).local().unwrap().hardware.clone();
        assert_eq!(hardware([1, 2]), hardware([2, 1]));
        assert_ne!(hardware([1, 2]), hardware([1, 3]));
    }
}
