use crate::settings::setting;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

/// Equal for ranks that may share memory: `RSCCL_HOST_ID`, else `NCCL_HOSTID`, else [`machine_id`].
pub fn host_id() -> String {
    setting(&["RSCCL_HOST_ID", "NCCL_HOSTID"]).map_or_else(machine_id, |(_, id)| id)
}

/// Equal for processes on one running kernel and in one network namespace, whatever the settings
/// say. Such processes share a loopback interface.
pub fn machine_id() -> String {
    let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
    format!("{}/{network}", boot_id())
}

/// Equal for processes on one running kernel.
pub fn boot_id() -> &'static str {
    // Read once, so that the id does not change when the process runs out of descriptors.
    static BOOT: LazyLock<String> =
        LazyLock::new(|| read("/proc/sys/kernel/random/boot_id").unwrap_or_else(host_name));
    &BOOT
}

/// For messages only: it need not be unique, and need not resolve.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
