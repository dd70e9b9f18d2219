//! The list of algorithms. Names, options, tuning and the compile check all follow it.

use super::algorithm::Algorithm;
use crate::device::Module;
use crate::link::{mailbox, queues, tcp};
use crate::sys::{Compiler, Nvrtc};
use rsccl_core::{AlgorithmName, DType, Op, Result};
use std::sync::LazyLock;

static REGISTRY: &[&dyn Algorithm] = &[
    &super::native::Native,
    &super::rank_order::RankOrder,
    &super::quantized::Quantized,
    &super::rms_norm::SumRmsNorm,
    &super::through_nccl::ThroughNccl,
    &super::ring::RING,
    &super::gather_sum::GATHER_SUM,
    &super::broadcast_sum::BROADCAST_SUM,
    &super::two_shot::TWO_SHOT,
    &super::direct::Direct,
    &super::relay::Relay,
    &super::copy_engines::CopyEngines,
];

/// The algorithms that can be asked for, under their own names.
static NAMED: LazyLock<Vec<(AlgorithmName, &dyn Algorithm)>> = LazyLock::new(|| {
    let named = |&it: &&'static dyn Algorithm| Some((AlgorithmName::new(it.names().first()?), it));
    REGISTRY.iter().filter_map(named).collect()
});

#[inline]
pub fn find(name: AlgorithmName) -> Option<&'static dyn Algorithm> {
    NAMED.iter().find(|(known, _)| *known == name).map(|(_, algorithm)| *algorithm)
}

/// Every word that asks for an algorithm, with the name that it stands for. Aliases come last.
pub fn algorithm_names() -> Vec<(&'static str, AlgorithmName)> {
    let own = NAMED.iter().map(|(name, algorithm)| (algorithm.names()[0], *name));
    let aliases = NAMED.iter().flat_map(|(name, it)| it.names()[1..].iter().map(|a| (*a, *name)));
    let left_to_selector = [("auto", AlgorithmName::AUTO), ("nccl", AlgorithmName::NCCL)];
    left_to_selector.into_iter().chain(own).chain(aliases).collect()
}

/// Why the algorithm cannot run `op` on `size` ranks, whatever the hardware.
pub fn objection(name: AlgorithmName, op: &Op, size: usize) -> Option<&'static str> {
    match name {
        AlgorithmName::AUTO => None,
        _ if op.codec.is_lossy() => Some("it takes no lossy codec"),
        AlgorithmName::NCCL => None,
        _ => find(name).map_or(Some("there is no such algorithm"), |it| it.objection(op, size)),
    }
}

/// The names of the algorithms that can run `op` over the peer link, on the host or on the GPUs.
pub fn tunable_algorithms(op: &Op, on_host: bool) -> Vec<&'static str> {
    let serves =
        |it: &&dyn Algorithm| it.objection(op, 2).is_none() && !(on_host && it.needs_gpu_memory());
    NAMED.iter().map(|(_, it)| *it).filter(serves).map(|it| it.names()[0]).collect()
}

/// Whether a deterministic group may ask for the algorithm.
pub fn is_deterministic(name: AlgorithmName) -> bool {
    name == AlgorithmName::AUTO || find(name).is_some_and(Algorithm::is_deterministic)
}

/// Compiles every source for each type that it is used with, and returns how many modules that is.
/// It needs NVRTC, but no GPU.
pub fn compile_kernels(capability: i32, ranks: usize) -> Result<usize> {
    let others = [
        &mailbox::SOURCE,
        &super::scaling::SOURCE,
        &queues::SOURCE,
        &tcp::job::SOURCE,
        &super::rms_norm::ALONE,
    ];
    let sources = REGISTRY.iter().filter_map(|it| it.source()).chain(others);
    let modules = sources.flat_map(|source| {
        let dtypes = DType::ALL.iter().filter(move |dtype| (source.takes)(**dtype));
        dtypes.map(move |&dtype| Module { source, dtype, ranks })
    });
    modules.map(|it| Nvrtc.compile(it.source.name, &it.text(), capability).map(|_| 1)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    #[test]
    fn each_word_names_one_algorithm_and_the_aliases_name_the_first_spellings() {
        let words: HashMap<_, _> = algorithm_names().into_iter().collect();
        assert_eq!(words.len(), algorithm_names().len());
        assert_eq!(words["one_shot"].as_str(), "gather_sum");
        assert_eq!(words["one_shot_ll"].as_str(), "broadcast_sum");
    }
}
