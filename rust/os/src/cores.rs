//! How many cores a rank may keep busy.

use crate::thread;
use rsccl_core::Result;
use rustix::process::getppid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use std::sync::mpsc::channel;

/// This rank's part, where `ranks` run on the machine. A launcher that binds each rank to some of
/// its own cores has divided them already.
pub fn fair_share(ranks: usize) -> Result<usize> {
    let own = usable();
    Ok(own.min(own.max(of_launcher()?) / ranks))
}

/// It counts the thread's affinity, and the container's cores and quota.
fn usable() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A thread takes on the parent's affinity, which the kernel cuts down to this container's cores.
fn of_launcher() -> Result<usize> {
    let (tell, count) = channel();
    let ask = move || {
        let _ = sched_getaffinity(getppid()).and_then(|cores| sched_setaffinity(None, &cores));
        let _ = tell.send(usable());
    };
    thread::join(thread::spawn("cores", ask, drop)?);
    Ok(count.recv().unwrap_or(1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::thread::{CpuSet, sched_getcpu};

    #[test]
    fn cores_are_divided_once_whether_or_not_a_rank_is_bound() {
        let (own, all) = (usable(), of_launcher().unwrap());
        let shares = || [1, all, all + 1].map(|ranks| fair_share(ranks).unwrap());
        assert_eq!(shares(), [own, 1, 0]);

        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        assert_eq!(shares(), [1, 1, 0]);
        assert_eq!(usable(), 1);
    }
}
