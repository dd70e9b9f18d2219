//! Which callbacks may run now, given those ahead of them.
//!
//! Callbacks often call collectives, so all ranks must run them in one order, however long each
//! takes. A queue's callbacks run one at a time. Those that a callback sets up come right after it,
//! and may run beside it, since it may be waiting for them. Others pass it only while it is paused.

use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

/// A queue's number, then those of the callbacks that set this one up, then its own. Places sort in
/// running order.
pub type Place = SmallVec<[u64; 3]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Queued,
    Running,
    /// It waits for something that a later callback may have to do.
    Paused,
    /// That has happened, and it wants its turn back.
    Woken,
    Returned,
}

struct Entry<J> {
    stage: Stage,
    job: Option<J>,
    /// The callbacks that it has set up, whose work has not finished yet.
    expected: usize,
}

pub struct Order<J> {
    entries: BTreeMap<Place, Entry<J>>,
    posted: u64,
    /// The jobs that count as running, and need a thread.
    pub ready: VecDeque<(Place, J)>,
}

impl<J> Default for Order<J> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), posted: 0, ready: VecDeque::new() }
    }
}

impl<J> Order<J> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether a job that was posted under `parent` now would have nothing ahead of it there.
    pub fn is_clear(&self, parent: &[u64]) -> bool {
        self.entries.get(parent).is_none_or(|entry| entry.expected == 0)
            && self.after(parent).next().is_none_or(|(place, _)| !place.starts_with(parent))
    }

    pub fn stage(&self, place: &[u64]) -> Option<Stage> {
        self.entries.get(place).map(|entry| entry.stage)
    }

    /// Keeps the turn at a callback until one more job has been posted under it.
    pub fn expect(&mut self, parent: &[u64]) {
        self.entries.get_mut(parent).expect("the parent is running").expected += 1;
    }

    /// `parent` is a queue's number alone, or the place of a callback that expects this.
    pub fn post(&mut self, parent: &[u64], job: J) {
        self.posted += 1;
        let place = parent.iter().copied().chain([self.posted]).collect();
        self.entries.insert(place, Entry { stage: Stage::Queued, job: Some(job), expected: 0 });
        self.change(parent, |entry| entry.expected -= 1);
    }

    pub fn set(&mut self, place: &[u64], stage: Stage) {
        self.change(place, |entry| entry.stage = stage);
    }

    fn change(&mut self, place: &[u64], change: impl FnOnce(&mut Entry<J>)) {
        if let Some(entry) = self.entries.get_mut(place) {
            change(entry);
            if (entry.stage, entry.expected) == (Stage::Returned, 0) {
                self.entries.remove(place);
            }
        }
        while let Some(next) = self.next_in(place[0]) {
            let entry = self.entries.get_mut(&next).expect("just found");
            entry.stage = Stage::Running;
            self.ready.extend(entry.job.take().map(|job| (next, job)));
        }
    }

    fn next_in(&self, queue: u64) -> Option<Place> {
        let mut holder = &[queue][..];
        for (place, entry) in self.after(holder) {
            if !place.starts_with(holder) {
                break;
            }
            match entry.stage {
                Stage::Queued => return Some(place.clone()),
                Stage::Woken if !self.is_being_passed(place) => return Some(place.clone()),
                Stage::Paused if entry.expected == 0 => {}
                _ => holder = place,
            }
        }
        None
    }

    fn is_being_passed(&self, place: &[u64]) -> bool {
        let mut later = self.after(place).take_while(|(other, _)| other[0] == place[0]);
        later.any(|(other, entry)| entry.stage == Stage::Running && !other.starts_with(place))
    }

    fn after(&self, place: &[u64]) -> impl Iterator<Item = (&Place, &Entry<J>)> + use<'_, J> {
        self.entries.range::<[u64], _>((Excluded(place), Unbounded))
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;

    fn posted(jobs: &[(u64, &'static str)]) -> Order<&'static str> {
        let mut order = Order::default();
        jobs.iter().for_each(|&(queue, job)| order.post(&[queue], job));
        order
    }

    /// Checks that just these have started, and returns their places.
    #[track_caller]
    fn started<const N: usize>(order: &mut Order<&str>, jobs: [&str; N]) -> [Place; N] {
        let (places, found): (Vec<_>, Vec<_>) = order.ready.drain(..).unzip();
        assert_eq!(found, jobs);
        places.try_into().unwrap()
    }

    #[test]
    fn a_queue_runs_one_at_a_time_and_holds_up_no_other() {
        let order = &mut posted(&[(1, "a"), (1, "b"), (2, "other")]);
        let [a, other] = started(order, ["a", "other"]);
        order.set(&other, Returned);
        assert!(order.is_clear(&[2]) && !order.is_clear(&[1]));
        started(order, []);
        order.set(&a, Returned);
        started(order, ["b"]);
    }

    #[test]
    fn what_a_callback_sets_up_comes_next_whether_or_not_it_has_returned() {
        let order = &mut posted(&[(1, "a"), (1, "b")]);
        let [a] = started(order, ["a"]);
        (0..2).for_each(|_| order.expect(&a));
        order.post(&a, "early");
        let [early] = started(order, ["early"]);
        order.set(&early, Returned);
        order.set(&a, Returned);
        started(order, []);
        order.post(&a, "late");
        let [late] = started(order, ["late"]);
        order.set(&late, Returned);
        started(order, ["b"]);
    }

    #[test]
    fn a_callback_that_waits_for_its_own_work_is_not_passed() {
        let order = &mut posted(&[(1, "a"), (1, "b")]);
        let [a] = started(order, ["a"]);
        order.expect(&a);
        order.set(&a, Paused);
        order.post(&a, "own");
        let [own] = started(order, ["own"]);
        order.set(&a, Woken);
        order.set(&own, Returned);
        assert_eq!(order.stage(&a), Some(Running));
        started(order, []);
    }

    #[test]
    fn a_paused_callback_goes_on_right_after_the_one_that_woke_it() {
        let order = &mut posted(&[(1, "a"), (1, "b"), (1, "c")]);
        let [a] = started(order, ["a"]);
        order.set(&a, Paused);
        let [b] = started(order, ["b"]);
        order.set(&a, Woken);
        assert_eq!(order.stage(&a), Some(Woken));
        order.set(&b, Returned);
        assert_eq!(order.stage(&a), Some(Running));
        started(order, []);
        order.set(&a, Returned);
        started(order, ["c"]);
    }
}
