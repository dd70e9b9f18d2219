//! Which callbacks may run now, given those ahead of them.
//!
//! Callbacks often call collectives, so all ranks must run them in one order, however long each
//! takes. A queue's callbacks run one at a time. Those that a callback sets up come right after it,
//! in the order that it set them up. They may run beside it, since it may be waiting for them. Others
//! pass it only while it is paused.

use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

/// A queue's number, then those of the callbacks that set this one up, then its own. Places sort in
/// running order.
pub type Place = SmallVec<[u64; 3]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its work has not finished yet.
    Reserved,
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
}

pub struct Order<J> {
    entries: BTreeMap<Place, Entry<J>>,
    reserved: u64,
    /// The jobs that count as running, and need a thread.
    pub ready: VecDeque<(Place, J)>,
}

impl<J> Default for Order<J> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), reserved: 0, ready: VecDeque::new() }
    }
}

impl<J> Order<J> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether a job that was posted under `parent` now would have nothing ahead of it there.
    pub fn is_clear(&self, parent: &[u64]) -> bool {
        self.after(parent).next().is_none_or(|(place, _)| !place.starts_with(parent))
    }

    pub fn stage(&self, place: &[u64]) -> Option<Stage> {
        self.entries.get(place).map(|entry| entry.stage)
    }

    /// Takes the next place under `parent`: a queue's number alone, or the place of a callback.
    pub fn reserve(&mut self, parent: &[u64]) -> Place {
        self.reserved += 1;
        let place: Place = parent.iter().copied().chain([self.reserved]).collect();
        self.entries.insert(place.clone(), Entry { stage: Stage::Reserved, job: None });
        place
    }

    pub fn fill(&mut self, place: &[u64], job: J) {
        self.entries.get_mut(place).expect("it is reserved").job = Some(job);
        self.set(place, Stage::Queued);
    }

    pub fn set(&mut self, place: &[u64], stage: Stage) {
        if stage == Stage::Returned {
            self.entries.remove(place);
        } else if let Some(entry) = self.entries.get_mut(place) {
            entry.stage = stage;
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
                Stage::Paused => {}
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
        for &(queue, job) in jobs {
            let place = order.reserve(&[queue]);
            order.fill(&place, job);
        }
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
        let places = [order.reserve(&a), order.reserve(&a)];
        order.fill(&places[0], "early");
        let [early] = started(order, ["early"]);
        order.set(&early, Returned);
        order.set(&a, Returned);
        started(order, []);
        order.fill(&places[1], "late");
        let [late] = started(order, ["late"]);
        order.set(&late, Returned);
        started(order, ["b"]);
    }

    #[test]
    fn a_callback_that_waits_for_its_own_work_is_not_passed() {
        let order = &mut posted(&[(1, "a"), (1, "b")]);
        let [a] = started(order, ["a"]);
        let place = order.reserve(&a);
        order.set(&a, Paused);
        order.fill(&place, "own");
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
