//! Whether rsccl's own TCP link joins a channel's hosts. By default it does exactly where NCCL would
//! use its sockets. The first rank decides for all.

use super::exchange::Bootstrap;
use super::local::PeerInfo;
use crate::device::Device;
use crate::sys::GpuInfo;
use rsccl_core::{Compression, NetworkTransport, Paths, Result, schedule};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// A kernel adds up this many hosts' values at once.
pub const MOST_HOSTS: usize = 64;
/// The kernels are untried on older GPUs, whose threads are not scheduled independently.
const LEAST_CAPABILITY: i32 = 70;

/// Fails if the link cannot run on the device.
pub type Check = fn(&Device) -> Result<()>;

/// The ranks of a channel whose hosts the TCP link joins.
pub struct NetworkTopology {
    pub hosts: schedule::Topology,
    /// NCCL accepts the ranks too, so they get a communicator for those who ask for one.
    pub has_nccl: bool,
    /// How many blocks a kernel may have on every rank.
    pub blocks: usize,
    pub compression: Compression,
    /// As many of the job's ranks as are known to be on this host, in this channel or not.
    pub ranks_on_host: usize,
    /// The most ranks on one GPU. Containers that share it may count as different hosts.
    pub sharers: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct Finding {
    info: PeerInfo,
    /// Equal for the ranks that NCCL takes to be on one host.
    nccl_machine: String,
    objection: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Verdict {
    objection: Option<String>,
    has_nccl: bool,
    blocks: usize,
    sharers: usize,
}

impl NetworkTopology {
    /// None if NCCL joins the hosts. `hosts` has that of each rank, and they are several.
    pub fn discover(
        bootstrap: &Bootstrap,
        hosts: &[u32],
        ranks_on_host: usize,
        paths: Paths,
        check: Check,
    ) -> Result<Option<Self>> {
        let log = |path: &str, reason: &str| match bootstrap.member {
            member if member.rank == 0 && member.peer.is_none() => {
                tracing::info!("CUDA tensors move between hosts over {path}, because {reason}");
            }
            _ => {}
        };
        if paths.network == NetworkTransport::Nccl {
            log("NCCL", "the network transport is set so");
            return Ok(None);
        }
        let findings =
            bootstrap.collect("network", Finding::of(bootstrap, ranks_on_host, check)?)?;
        let Verdict { objection, has_nccl, blocks, sharers } =
            bootstrap.broadcast("path", || Ok(judge(hosts, &findings)))?;
        match objection {
            _ if paths.network == NetworkTransport::Tcp => {
                log("TCP", "the network transport is set so")
            }
            None => log("TCP", "NCCL would use its sockets"),
            Some(objection) => {
                log("NCCL", &objection);
                return Ok(None);
            }
        }
        Ok(Some(Self {
            hosts: schedule::Topology::new(bootstrap.member.rank, hosts.iter().map(Some)),
            has_nccl: has_nccl && bootstrap.member.peer.is_none(),
            blocks,
            compression: paths.compression,
            ranks_on_host,
            sharers,
        }))
    }
}

impl Finding {
    fn of(bootstrap: &Bootstrap, ranks_on_host: usize, check: Check) -> Result<Self> {
        let device = bootstrap.member.device;
        let info = PeerInfo::of(device, ranks_on_host)?;
        let nccl_machine = match info.nccl_host.as_str() {
            "" => rsccl_net::host_name() + rsccl_net::boot_id(),
            named => named.into(),
        };
        let objection = network_objection()
            .or_else(|| {
                (device.cuda.capability() < LEAST_CAPABILITY)
                    .then(|| "its GPU is older than Volta".into())
            })
            .or_else(|| check(device).err().map(|error| error.message));
        Ok(Self { info, nccl_machine, objection })
    }
}

fn judge(hosts: &[u32], findings: &[Finding]) -> Verdict {
    let (mut gpus, mut machines) = (HashSet::new(), HashMap::new());
    let has_nccl = findings
        .iter()
        .all(|it| gpus.insert((it.info.gpu.uuid, &it.nccl_machine)) || it.info.nccl_allows_sharing);
    let objection = (0..).zip(findings).zip(hosts).find_map(|((rank, finding), host)| {
        let (other, its_host) = *machines.entry(&finding.nccl_machine).or_insert((rank, host));
        match &finding.objection {
            Some(objection) => Some(format!("on rank {rank}, {objection}")),
            None => (its_host != host)
                .then(|| format!("NCCL takes ranks {other} and {rank} to be on one host")),
        }
    });
    let is_large = hosts.iter().collect::<HashSet<_>>().len() > MOST_HOSTS;
    let too_large = || is_large.then(|| format!("the group has more than {MOST_HOSTS} hosts"));
    let mut on_gpu = HashMap::new();
    findings.iter().for_each(|it| *on_gpu.entry(it.info.gpu.uuid).or_default() += 1);
    let (blocks, sharers) =
        (blocks(findings, &on_gpu), on_gpu.values().copied().fold(1, usize::max));
    Verdict { objection: objection.or_else(too_large), has_nccl, blocks, sharers }
}

/// A fifth of a GPU at most, so that the program goes on computing. Ranks that share one leave each
/// other room.
fn blocks(findings: &[Finding], sharers: &HashMap<u128, usize>) -> usize {
    let share = |gpu: &GpuInfo| gpu.multiprocessors / (sharers[&gpu.uuid] + 1).max(5);
    findings.iter().map(|it| share(&it.info.gpu)).min().unwrap_or(0)
}

/// Why NCCL might have something faster than sockets between this host and others.
pub fn network_objection() -> Option<String> {
    let is_filled =
        |folder: &str| Path::new(folder).read_dir().is_ok_and(|mut it| it.next().is_some());
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    objection_given(variable, is_filled, crate::sys::has_network_plugin).or_else(|| {
        match rsccl_net::interface_only_for_nccl() {
            Ok(other) => Some(format!(
                "NCCL may use {}, which RSCCL_SOCKET_IFNAME would have to name",
                other?
            )),
            Err(error) => Some(error.message),
        }
    })
}

fn objection_given(
    variable: impl Fn(&str) -> Option<String>,
    is_filled: impl Fn(&str) -> bool,
    has_plugin: impl Fn() -> bool,
) -> Option<String> {
    let is = |name, value: &str| variable(name).is_some_and(|it| it.eq_ignore_ascii_case(value));
    let named = |name| variable(name).map(|value| format!("{name}={value} is set"));
    if is_filled("/dev/nvidia-caps-imex-channels") && !is("NCCL_MNNVL_ENABLE", "0") {
        return Some("NVLink may reach other hosts".into());
    }
    // NCCL reads these files for the variables below.
    let user_file = variable("HOME").map(|home| home + "/.nccl.conf");
    let files = [variable("NCCL_CONF_FILE"), user_file, Some("/etc/nccl.conf".into())];
    let text = |file: &String| std::fs::read_to_string(file).unwrap_or_default();
    if variable("NCCL_NET").is_some() {
        return named("NCCL_NET").filter(|_| !is("NCCL_NET", "socket"));
    }
    if let Some(file) = files.iter().flatten().find(|file| text(file).contains("NCCL_NET")) {
        return Some(format!("{file} may name a network"));
    }
    if is_filled("/sys/class/infiniband") && !is("NCCL_IB_DISABLE", "1") {
        return Some("the host has RDMA devices".into());
    }
    let found = || has_plugin().then(|| "NCCL has a network plugin".into());
    named("NCCL_NET_PLUGIN").or_else(found).filter(|_| !is("NCCL_NET_PLUGIN", "none"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anything_that_may_be_faster_than_sockets_is_an_objection() {
        for (settings, hardware, objection) in [
            ("", "", None),
            ("", "infiniband", Some("RDMA")),
            ("NCCL_IB_DISABLE=1", "infiniband", None),
            ("NCCL_NET=Socket", "infiniband plugin", None),
            ("NCCL_NET=Socket", "imex", Some("NVLink")),
            ("NCCL_MNNVL_ENABLE=0", "imex", None),
            ("NCCL_NET=IB", "", Some("NCCL_NET=IB")),
            ("NCCL_IB_DISABLE=1", "plugin", Some("plugin")),
            ("NCCL_NET_PLUGIN=none", "plugin", None),
            ("NCCL_NET_PLUGIN=ofi", "", Some("NCCL_NET_PLUGIN=ofi")),
        ] {
            let variable =
                |name: &str| Some(settings.split_once('=').filter(|it| it.0 == name)?.1.into());
            let is_filled =
                |folder: &str| hardware.split_whitespace().any(|it| folder.contains(it));
            let found = objection_given(variable, is_filled, || hardware.contains("plugin"));
            assert_eq!(found.is_some(), objection.is_some(), "{settings} {hardware}");
            assert!(found.unwrap_or_default().contains(objection.unwrap_or_default()));
        }
    }

    #[test]
    fn one_ranks_objection_counts_and_so_does_nccls_view_of_the_hosts() {
        let finding = |uuid, machine: &str, objection: Option<&str>| {
            let gpu = GpuInfo { uuid, ..GpuInfo::default() };
            let info = PeerInfo {
                gpu,
                nccl_host: String::new(),
                nccl_allows_sharing: false,
                ranks_on_host: 1,
            };
            Finding { info, nccl_machine: machine.into(), objection: objection.map(Into::into) }
        };
        let beside = |other| {
            let Verdict { objection, has_nccl, .. } =
                judge(&[0, 1], &[finding(1, "a", None), other]);
            (objection.unwrap_or_default(), has_nccl)
        };
        let one_host = "NCCL takes ranks 0 and 1 to be on one host";
        assert_eq!(beside(finding(1, "b", None)), ("".into(), true));
        assert_eq!(beside(finding(2, "b", Some("RDMA"))), ("on rank 1, RDMA".into(), true));
        assert_eq!(beside(finding(2, "a", None)), (one_host.into(), true));
        assert_eq!(beside(finding(1, "a", None)), (one_host.into(), false));
    }
}
