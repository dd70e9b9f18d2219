//! Where a rank's Python threads stand, cut down to what leads to a line of the user's own.

use super::Naming;
use crate::Rank;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

const MOST_THREADS: usize = 6;
const MOST_OWN_FRAMES: usize = 8;
const MOST_PACKAGE_FRAMES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// A thread as the interpreter has it.
#[derive(Clone, Debug)]
pub struct RawThread {
    pub is_main: bool,
    pub holds_gil: bool,
    /// The innermost first.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Thread {
    pub is_main: bool,
    pub holds_gil: bool,
    /// The frames outside installed packages and Python itself, the innermost first.
    pub own: Vec<Frame>,
    /// The most telling of the frames that the first of those has called, the innermost first.
    pub inside: Vec<Frame>,
}

/// It is empty for a rank that runs no Python.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Stack {
    pub threads: Vec<Thread>,
}

impl Frame {
    /// The path below the place of installation, unless the file is the user's own.
    fn installed_path(&self) -> Option<&str> {
        let file = self.file.as_str();
        let in_python = || {
            let (_, rest) =
                file.split_once("/lib/python3.").or(file.split_once("/lib64/python3."))?;
            Some(rest.split_once('/')?.1)
        };
        let frozen = file.starts_with("<frozen ").then_some(file);
        self.package_path().or_else(in_python).or(frozen)
    }

    fn package_path(&self) -> Option<&str> {
        let below = |folder| self.file.rsplit_once(folder).map(|(_, rest)| rest);
        below("/site-packages/").or_else(|| below("/dist-packages/"))
    }

    /// Whether it may be the training code itself, installed as a package.
    fn is_in_framework(&self) -> bool {
        self.package_path().is_some_and(|it| !it.starts_with("torch/") && !it.starts_with("rsccl/"))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} in {}", self.file, self.line, self.function)
    }
}

impl Thread {
    fn new(RawThread { is_main, holds_gil, frames }: RawThread) -> Self {
        let is_own = |frame: &&Frame| frame.installed_path().is_none();
        let own = frames.iter().filter(is_own).take(MOST_OWN_FRAMES).cloned().collect();
        let called: Vec<_> = frames.iter().take_while(|frame| !is_own(frame)).collect();
        // The innermost, then those of frameworks or else the one that the user called.
        let rest = called.get(1..).unwrap_or_default();
        let mut telling: Vec<_> = rest.iter().filter(|frame| frame.is_in_framework()).collect();
        if telling.is_empty() {
            telling.extend(rest.last());
        }
        let inside =
            called.first().into_iter().chain(telling.into_iter().take(MOST_PACKAGE_FRAMES));
        let shorten = |&frame: &&Frame| Frame {
            file: frame.installed_path().unwrap_or_default().into(),
            ..frame.clone()
        };
        Self { is_main, holds_gil, own, inside: inside.map(shorten).collect() }
    }

    /// At most `depth` of the user's frames, and about as many of the others.
    fn rows(&self, depth: usize) -> Vec<String> {
        let name = if self.is_main { "main thread" } else { "another thread" };
        let gil = if self.holds_gil { ", with the GIL" } else { "" };
        let (first, second) = match self.own.is_empty() {
            true => (&self.inside[..], &[][..]),
            false => (&self.own[..], &self.inside[..]),
        };
        let callers = first.iter().take(depth).enumerate().map(|(index, frame)| match index {
            0 => format!("{name}{gil}: {frame}"),
            _ => format!("  called from {frame}"),
        });
        callers.chain(second.iter().take(depth).map(|frame| format!("  inside {frame}"))).collect()
    }
}

impl Stack {
    /// Leaves out the threads that only serve a library and hold nothing, and repeats.
    pub fn new(raw: Vec<RawThread>) -> Self {
        let mut threads: Vec<Thread> = Vec::new();
        for thread in raw.into_iter().map(Thread::new) {
            let matters = thread.is_main || thread.holds_gil || !thread.own.is_empty();
            if matters && !threads.contains(&thread) {
                threads.push(thread);
            }
        }
        threads.sort_by_key(|thread| (!thread.is_main, !thread.holds_gil));
        threads.truncate(MOST_THREADS);
        Self { threads }
    }

    /// Equal for ranks whose main threads stand at the same place.
    pub(super) fn place(&self) -> Option<(&[Frame], &[Frame])> {
        self.threads.first().map(|thread| (&thread.own[..], &thread.inside[..]))
    }

    /// As deep as fits in `most` rows.
    pub(super) fn rows(&self, most: usize) -> Vec<String> {
        let at = |depth| -> Vec<_> { self.threads.iter().flat_map(|it| it.rows(depth)).collect() };
        let fitting = (1..=MOST_OWN_FRAMES).rev().map(at).find(|rows| rows.len() <= most);
        fitting.unwrap_or_else(|| {
            self.threads.iter().filter_map(|it| it.rows(1).into_iter().next()).take(most).collect()
        })
    }
}

/// A block for each of the few rarest places at which ranks stand. The ranks come in order.
pub(super) fn describe_all<'a>(
    naming: &Naming,
    stacks: impl Iterator<Item = (Rank, &'a Stack)>,
    most_rows: usize,
) -> Vec<String> {
    const MOST_PLACES: usize = 3;
    let mut places = BTreeMap::new();
    for (rank, stack) in stacks.filter(|(_, stack)| !stack.threads.is_empty()) {
        places.entry(stack.place()).or_insert((Vec::new(), stack)).0.push(rank);
    }
    let mut places: Vec<_> = places.into_values().collect();
    places.sort_by_key(|(ranks, _)| (ranks.len(), ranks[0]));
    let block = |(ranks, stack): &(Vec<Rank>, &Stack)| {
        let rows = stack.rows(most_rows).into_iter().map(|row| format!("  {row}"));
        [format!("Python stack of {}:", naming.all(ranks))].into_iter().chain(rows)
    };
    places.iter().take(MOST_PLACES).flat_map(block).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thread(is_main: bool, files: &[&str]) -> RawThread {
        let frame = |file: &&str| Frame { file: (*file).into(), line: 7, function: "f".into() };
        RawThread { is_main, holds_gil: false, frames: files.iter().map(frame).collect() }
    }

    const WAIT: &str = "/usr/lib/python3.12/threading.py";
    const LOADER: &str = "/v/lib/python3.12/site-packages/torch/loader.py";

    #[test]
    fn the_users_frames_come_first_and_library_threads_not_at_all() {
        let main = thread(true, &[WAIT, WAIT, LOADER, "/w/step.py", LOADER, "/w/train.py"]);
        let helper = thread(false, &[WAIT, "/w/log.py", WAIT]);
        let stack = Stack::new(vec![main, thread(false, &[WAIT, LOADER]), helper.clone(), helper]);
        let rows = [
            "main thread: /w/step.py:7 in f",
            "  called from /w/train.py:7 in f",
            "  inside threading.py:7 in f",
            "  inside torch/loader.py:7 in f",
            "another thread: /w/log.py:7 in f",
            "  inside threading.py:7 in f",
        ];
        assert_eq!(stack.rows(20), rows);
        assert_eq!(stack.rows(3), [rows[0], rows[4]]);
    }

    #[test]
    fn training_code_that_is_installed_is_not_lost_among_torchs_frames() {
        let step = "/usr/lib/python3/dist-packages/trainer/step.py";
        let stack = Stack::new(vec![thread(true, &[WAIT, LOADER, step, LOADER, "<frozen runpy>"])]);
        let rows = ["main thread: threading.py:7 in f", "  called from trainer/step.py:7 in f"];
        assert_eq!(stack.rows(20), rows);
    }
}
