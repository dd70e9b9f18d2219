//! Picks each operation's algorithm, only from facts that all ranks share.

use super::algorithm::{Algorithm, whole_bytes};
use super::native::Native;
use super::quantized::Quantized;
use super::rank_order::RankOrder;
use super::rms_norm::SumRmsNorm;
use super::through_nccl::ThroughNccl;
use super::untuned::Untuned;
use super::{registry, tuning};
use crate::bootstrap::{Bootstrap, LinkKind, MOST_HOSTS, Member, MemoryKind, Topology};
use crate::device::is_float;
use crate::link::program;
use rsccl_core::{AlgorithmName, Kind, LocalTransport, Op, ReduceOp, Result, Table, TunedLink};

pub struct Selector {
    /// Reductions must add in rank order, which NCCL does not.
    deterministic: bool,
    lacks_nccl: bool,
    /// The channel has no link but the peer link.
    has_only_peer_link: bool,
    /// Where the peer link is, or will be.
    pub memory: MemoryKind,
    /// Present where rsccl's kernels are the default.
    untuned: Option<Untuned>,
    /// Present where TCP joins the hosts, with whether its kernels may add up floats.
    tcp_sums: Option<bool>,
    /// And some of those hosts have several ranks.
    has_shared_hosts: bool,
    table: Option<Table>,
}

impl Selector {
    /// All ranks call it. Only the first one's tuning table counts, so that all agree.
    pub fn agree(
        bootstrap: &Bootstrap,
        topology: &Topology,
        deterministic: bool,
        asked: LocalTransport,
    ) -> Result<Self> {
        let table = match topology.local() {
            Ok(local) => bootstrap.broadcast("table", || Ok(tuning::load(local)))?,
            Err(_) => None,
        };
        Ok(Self::new(topology, deterministic, asked, table))
    }

    fn new(
        topology: &Topology,
        deterministic: bool,
        asked: LocalTransport,
        table: Option<Table>,
    ) -> Self {
        let has_only_peer_link = topology.uses(LinkKind::Peer) || topology.uses(LinkKind::Host);
        let memory_of = |is_host| if is_host { MemoryKind::Pinned } else { MemoryKind::Gpu };
        let tuned_on = |table: &Table| memory_of(table.link == TunedLink::Host);
        let table = table.filter(|_| asked != LocalTransport::Nccl);
        let memory = match has_only_peer_link {
            true => memory_of(topology.uses(LinkKind::Host)),
            false => table.as_ref().map(tuned_on).unwrap_or_default(),
        };
        let shares_gpu = topology.local().is_ok_and(|it| it.shares_multiprocessors);
        // There, they beat NCCL at any size.
        let shares_openly = shares_gpu && topology.local().is_ok_and(|it| it.shares_openly);
        let prefers_kernels = has_only_peer_link || shares_openly && asked != LocalTransport::Nccl;
        // Over two levels, the order of a sum is that of the hosts and not of the ranks.
        let tcp_sums = topology.network.as_ref().map(|it| {
            it.hosts.domains() <= MOST_HOSTS && (!deterministic || it.hosts.widest() == 1)
        });
        Self {
            tcp_sums,
            has_shared_hosts: topology.network.as_ref().is_some_and(|it| it.hosts.widest() > 1),
            deterministic,
            lacks_nccl: !topology.uses(LinkKind::Nccl),
            has_only_peer_link,
            memory,
            untuned: prefers_kernels.then_some(Untuned { memory, shares_gpu }),
            table: table.filter(|table| tuned_on(table) == memory),
        }
    }

    /// The error is a refusal that all ranks share. What the call did not ask for itself gives way
    /// to [`plain`](Self::plain) if the ranks turn out not to share memory.
    #[inline]
    pub fn select(&self, op: &Op, member: &Member) -> Result<&'static dyn Algorithm> {
        let auto = || self.preferred(op, member.size).unwrap_or_else(|| self.plain(op, member));
        let reason = match op.algorithm {
            AlgorithmName::AUTO => return Ok(auto()),
            AlgorithmName::NCCL if self.has_nccl_beside_tcp(op, member) => return Ok(&ThroughNccl),
            AlgorithmName::NCCL if !self.lacks_nccl => return Ok(self.plain(op, member)),
            AlgorithmName::NCCL => "the ranks share a GPU, or the local transport is not NCCL",
            name => match registry::find(name).expect("the engine checked the name") {
                found if self.has_memory_for(found) => return Ok(found),
                _ => "it needs peer memory, and the group uses host memory",
            },
        };
        if op.is_default_algorithm { Ok(auto()) } else { Err(op.refusal(op.algorithm, reason)) }
    }

    /// The algorithm for `op` among those that need nothing but the channel's links.
    #[inline]
    pub fn plain(&self, op: &Op, member: &Member) -> &'static dyn Algorithm {
        let link_reduces = || match self.tcp_sums {
            Some(sums) => {
                sums && is_float(op.dtype) && matches!(op.reduce, ReduceOp::Sum | ReduceOp::Avg)
            }
            None if self.has_only_peer_link => program::reduces(op),
            None => !self.deterministic && Native::reduces(op, member),
        };
        if op.codec.is_lossy() {
            &Quantized
        } else if !op.kind.reduces() || link_reduces() {
            &Native
        } else if self.has_shared_hosts
            && !self.deterministic
            && self.has_nccl_beside_tcp(op, member)
        {
            // In rank order, each of a host's ranks would send its own values over the network.
            &ThroughNccl
        } else {
            &RankOrder
        }
    }

    pub fn sends_over_peer_link(&self) -> bool {
        self.preferred(&Op { kind: Kind::Send, ..Op::barrier() }, 2).is_some()
    }

    fn has_nccl_beside_tcp(&self, op: &Op, member: &Member) -> bool {
        self.tcp_sums.is_some()
            && !self.lacks_nccl
            && op.kind.reduces()
            && Native::reduces(op, member)
    }

    fn has_memory_for(&self, algorithm: &dyn Algorithm) -> bool {
        self.memory == MemoryKind::Gpu || !algorithm.needs_gpu_memory()
    }

    /// The kernel that "auto" means for `op`, if it means one.
    #[inline]
    fn preferred(&self, op: &Op, size: usize) -> Option<&'static dyn Algorithm> {
        if self.table.is_none() && self.untuned.is_none() || op.codec.is_lossy() {
            return None;
        }
        let serves = |it: &&dyn Algorithm| {
            it.objection(op, size).is_none()
                && self.has_memory_for(*it)
                && (it.is_deterministic() || !self.deterministic)
        };
        let choose =
            |table: &Table| table.choose(op.kind, whole_bytes(op) as u64, op.placement != 0);
        let chosen = match self.table.as_ref().map(choose).unwrap_or_default() {
            AlgorithmName::NCCL if !self.lacks_nccl => return None,
            name => registry::find(name)
                .filter(serves)
                .or_else(|| self.untuned?.choose(op, size, serves))?,
        };
        // Tuning for version 1 did not check the fused kernel.
        let may_fuse = || self.untuned.is_some() || self.table.iter().all(Table::is_complete);
        let fused = op.epilogue.filter(|_| may_fuse()).map(|_| &SumRmsNorm as &dyn Algorithm);
        fused.filter(serves).or(Some(chosen))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::{LocalTopology, PeerInfo};
    use crate::sys::GpuInfo;
    use LocalTransport::Auto;
    use rsccl_core::{Buffer, DType, Parts, Rule};

    fn local(gpus: [u128; 2], nccl_hosts: [&str; 2], under_mps: bool) -> LocalTopology {
        let peer = |rank: usize| PeerInfo {
            gpu: GpuInfo {
                name: "G".into(),
                uuid: gpus[rank] << 96,
                multiprocessors: 10,
                under_mps,
                ..GpuInfo::default()
            },
            nccl_host: nccl_hosts[rank].into(),
            nccl_allows_sharing: nccl_hosts[rank] == "allows",
            ranks_on_host: 2,
        };
        LocalTopology::of(&[peer(0), peer(1)])
    }

    fn topology(gpus: [u128; 2], nccl_hosts: [&str; 2], under_mps: bool) -> Topology {
        Topology::of(&[0, 0], Some(local(gpus, nccl_hosts, under_mps)), Auto)
    }

    fn preferred(selector: &Selector, dtype: DType) -> Option<&'static str> {
        let input = Parts::Whole(Buffer { addr: 8, count: 4 });
        let op = Op { input, ..Op::new(Kind::AllReduce, dtype) };
        selector.preferred(&op, 2).map(|algorithm| algorithm.names()[0])
    }

    #[test]
    fn untuned_kernels_are_the_default_only_on_a_shared_gpu_under_mps() {
        let auto = |topology: Topology| {
            let selector = Selector::new(&topology, false, Auto, None);
            (topology.uses(LinkKind::Mailboxes), preferred(&selector, DType::F32))
        };
        assert_eq!(auto(topology([1, 2], ["", ""], true)), (false, None));
        assert_eq!(auto(topology([1, 1], ["a", "b"], true)), (false, None));
        assert_eq!(auto(topology([1, 1], ["", ""], false)), (true, None));
        assert_eq!(auto(topology([1, 1], ["", ""], true)), (false, Some("broadcast_sum")));
        assert_eq!(auto(topology([1, 1], ["allows"; 2], true)), (false, Some("broadcast_sum")));
    }

    #[test]
    fn a_table_holds_for_the_calls_that_its_choice_can_serve() {
        let ordinary = vec![Rule { up_to_bytes: 64, algorithm: AlgorithmName::new("ring") }];
        let table = Table { ordinary, ..Table::default() };
        let topology = topology([1, 2], ["", ""], false);
        let tuned =
            |deterministic| Selector::new(&topology, deterministic, Auto, Some(table.clone()));
        assert_eq!(preferred(&tuned(false), DType::F32), Some("ring"));
        assert_eq!(preferred(&tuned(true), DType::F32), None);
        assert_eq!(preferred(&tuned(false), DType::I64), None);
    }

    #[test]
    fn a_table_is_for_like_gpus_and_one_of_version_1_for_the_same_in_any_order() {
        let names = |gpus| {
            let topology = topology(gpus, ["", ""], false);
            topology.local().map(|it| (it.hardware.clone(), it.very_gpus.clone())).unwrap()
        };
        assert_eq!(names([1, 2]), names([2, 1]));
        assert_eq!(names([1, 2]).1, "2 ranks on G 00000001, G 00000002");
        assert_eq!(names([1, 2]).0, names([1, 3]).0);
        assert_ne!(names([1, 2]).0, names([1, 1]).0);
    }

    #[test]
    fn a_table_says_which_link_to_make_unless_a_setting_does() {
        let ordinary = vec![Rule { up_to_bytes: 64, algorithm: AlgorithmName::new("relay") }];
        let table = Table { link: TunedLink::Host, ordinary, ..Table::default() };
        let under = |asked| {
            let local = Some(local([1, 2], ["", ""], false));
            let selector = Selector::new(
                &Topology::of(&[0, 0], local, asked),
                false,
                asked,
                Some(table.clone()),
            );
            (selector.memory, preferred(&selector, DType::F32))
        };
        assert_eq!(under(Auto), (MemoryKind::Pinned, Some("relay")));
        assert_eq!(under(LocalTransport::Host), (MemoryKind::Pinned, Some("relay")));
        assert_eq!(under(LocalTransport::Peer), (MemoryKind::Gpu, Some("broadcast_sum")));
        assert_eq!(under(LocalTransport::Nccl), (MemoryKind::Gpu, None));
    }
}
