//! What the kernel says about another rank on the same machine.
//!
//! A killed process keeps its sockets until it has given back its memory and its GPU, which can
//! take seconds. Its flags change at once.

use serde::{Deserialize, Serialize};
use std::fs;
use std::sync::LazyLock;

const EXITING: u64 = 0x4;
const SIGNALED: u64 = 0x400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Tells it from a later process with the same number.
    started: u64,
    /// Equal for processes that see each other under the same numbers.
    view: Option<(u128, u64)>,
}

#[derive(Debug, PartialEq)]
pub enum Health {
    Running,
    Stopped,
    Dead,
}

impl Process {
    pub fn this() -> Self {
        use std::os::unix::fs::MetadataExt;
        static BOOT: LazyLock<Option<u128>> = LazyLock::new(|| {
            let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
            u128::from_str_radix(&id.trim().replace('-', ""), 16).ok()
        });
        let pid = std::process::id();
        // A /proc that belongs to another namespace would describe strangers.
        let is_ours =
            fs::read_link("/proc/self").is_ok_and(|it| *it.as_os_str() == *pid.to_string());
        let namespace = fs::metadata("/proc/self/ns/pid").ok().filter(|_| is_ours);
        let started = stat(pid).ok().flatten().map(|stat| stat.started);
        let view = BOOT.zip(namespace.map(|it| it.ino())).filter(|_| started.is_some());
        Self { pid, started: started.unwrap_or(0), view }
    }

    /// Whether [`Process::health`] means anything for `other`. Ask while it is alive.
    pub fn can_see(&self, other: &Self) -> bool {
        self.shares_view(other) && other.health() != Health::Dead
    }

    /// Whether `other`'s pid means the same here.
    pub fn shares_view(&self, other: &Self) -> bool {
        self.view.is_some() && self.view == other.view
    }

    pub fn health(&self) -> Health {
        match stat(self.pid) {
            Ok(Some(stat)) if stat.started != self.started => Health::Dead,
            Ok(Some(stat)) if stat.flags & (EXITING | SIGNALED) != 0 => Health::Dead,
            Ok(Some(Stat { state: 'T' | 't', .. })) => Health::Stopped,
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                Health::Dead
            }
            _ => Health::Running,
        }
    }

    /// Whether a signal ended it. That is known only until its parent reaps it.
    pub fn was_killed(&self) -> bool {
        let stat = stat(self.pid).ok().flatten();
        stat.is_some_and(|stat| stat.started == self.started && stat.flags & SIGNALED != 0)
    }
}

struct Stat {
    state: char,
    flags: u64,
    started: u64,
}

fn stat(pid: u32) -> std::io::Result<Option<Stat>> {
    let bytes = fs::read(format!("/proc/{pid}/stat"))?;
    Ok(parse(&String::from_utf8_lossy(&bytes)))
}

fn parse(text: &str) -> Option<Stat> {
    // The command's name comes before these, in parentheses, and may hold anything.
    let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
    let number = |index: usize| fields.get(index)?.parse().ok();
    Some(Stat { state: fields.first()?.chars().next()?, flags: number(6)?, started: number(19)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    #[test]
    fn a_child_is_seen_running_then_stopped_then_dead_before_it_is_reaped() {
        let mut child = std::process::Command::new("sleep").arg("30").spawn().unwrap();
        let started = stat(child.id()).unwrap().unwrap().started;
        let process = Process { pid: child.id(), started, ..Process::this() };
        assert!(Process::this().can_see(&process));
        for (signal, health) in [(libc::SIGSTOP, Health::Stopped), (libc::SIGKILL, Health::Dead)] {
            // SAFETY: the child is ours and has not been reaped.
            unsafe { libc::kill(child.id() as i32, signal) };
            let deadline = Instant::now() + Duration::from_secs(10);
            while process.health() != health {
                assert!(Instant::now() < deadline, "never {health:?}");
                std::thread::yield_now();
            }
            assert_eq!(process.was_killed(), signal == libc::SIGKILL);
        }
        child.wait().unwrap();
        assert_eq!(process.health(), Health::Dead);
    }
}
