//! Names a group's hardware so that like machines get the same name, and share a tuning table.

use crate::sys::GpuInfo;
use std::collections::BTreeMap;

/// The GPUs' models, how their pairs are joined, and the driver.
pub fn describe(gpus: &[&GpuInfo]) -> String {
    let mut gpus = gpus.to_vec();
    gpus.sort_by_key(|gpu| gpu.uuid);
    gpus.dedup_by_key(|gpu| gpu.uuid);
    let pairs = (1..gpus.len()).flat_map(|one| (0..one).map(move |other| (one, other)));
    let mut parts = counted(gpus.iter().map(|gpu| &*gpu.name), "x");
    parts.extend(counted(pairs.map(|(one, other)| joint(gpus[one], gpus[other])), "pairs"));
    let driver = gpus[0].place.driver;
    format!("{}, CUDA driver {}.{}", parts.join(", "), driver / 1000, driver % 1000 / 10)
}

fn counted<'a>(names: impl Iterator<Item = &'a str>, unit: &str) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts.iter().map(|(name, count)| format!("{count} {unit} {name}")).collect()
}

fn joint(one: &GpuInfo, other: &GpuInfo) -> &'static str {
    let (near, far) = (&one.place, &other.place);
    match near.pci_path.iter().zip(&far.pci_path).take_while(|(a, b)| a == b).count() {
        _ if near.nvlink_peers.contains(&other.uuid) => "by NVLink",
        // The first step is the host's bridge, and the second one of its ports.
        2.. => "by a PCIe switch",
        _ if near.numa_node == far.numa_node => "by one NUMA node",
        _ => "across NUMA nodes",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::GpuPlace;

    fn machine(first_uuid: u128, paths: [&str; 4], has_nvlink: bool) -> String {
        let gpu = |(uuid, path): (u128, &str)| GpuInfo {
            name: "G".into(),
            uuid,
            place: GpuPlace {
                driver: 12080,
                numa_node: Some(path.starts_with('b').into()),
                pci_path: path.split('/').map(Into::into).collect(),
                nvlink_peers: (first_uuid..first_uuid + 2)
                    .filter(|_| has_nvlink && uuid < first_uuid + 2)
                    .collect(),
            },
            ..GpuInfo::default()
        };
        let gpus: Vec<_> = (first_uuid..).zip(paths).map(gpu).collect();
        describe(&gpus.iter().collect::<Vec<_>>())
    }

    #[test]
    fn like_machines_get_one_name_and_other_wiring_another() {
        let paths = ["a/1/1", "a/1/2", "a/2", "b/1"];
        let name = "4 x G, 3 pairs across NUMA nodes, 1 pairs by a PCIe switch, 2 pairs by one NUMA node, CUDA driver 12.8";
        assert_eq!(machine(0, paths, false), name);
        assert_eq!(machine(9, ["b/7", "a/5/2", "a/4", "a/5/1"], false), name);
        assert_eq!(machine(0, paths, true), name.replace("a PCIe switch", "NVLink"));
    }
}
