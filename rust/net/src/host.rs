use crate::settings::setting;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Equal for ranks that may share memory: `RSCCL_HOST_ID`, else `NCCL_HOSTID`, else [`machine_id`].
pub fn host_id() -> String {
    setting(&["RSCCL_HOST_ID", "NCCL_HOSTID"]).map_or_else(machine_id, |(_, id)| id)
}

/// Equal for processes on one running kernel and in one network namespace, whatever the settings
/// say. Such processes share a loopback interface.
pub fn machine_id() -> String {
    let boot = read("/proc/sys/kernel/random/boot_id").unwrap_or_else(host_name);
    let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
    format!("{boot}/{network}")
}

/// For messages only: it need not be unique, and need not resolve.
pub fn host_name() -> String {
    read("/proc/sys/kernel/hostname").unwrap_or_else(|| "an unnamed host".into())
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
