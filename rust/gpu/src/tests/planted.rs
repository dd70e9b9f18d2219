//! The scenarios have teeth: each of five faults makes one fail, on every link that it concerns.

use super::collectives::{Verdict, sum_after_a_slow_producer, sum_in_peer_memory, two_sums};
use super::endings::abort_a_lonely_call;
use super::fixture::{Job, LAYOUTS, Layout};
use super::stand_in::Planted;
use crate::Config;

#[track_caller]
fn is_caught(fault: Planted, layouts: &[Layout], scenario: fn(&Job) -> Verdict, symptom: &str) {
    for &layout in layouts {
        let run = |planted| scenario(&Job::with(layout, 3, Config::default(), 1, planted));
        assert_eq!(run(None), Ok(()), "{layout:?}");
        let verdict = run(Some(fault));
        assert!(verdict.as_ref().is_err_and(|it| it.contains(symptom)), "{layout:?}: {verdict:?}");
    }
}

#[test]
fn a_missing_event_wait() {
    is_caught(Planted::MissingWait, &LAYOUTS, sum_after_a_slow_producer, "got");
}

#[test]
fn an_early_free() {
    let layouts = [Layout::SharedGpu, Layout::Mps];
    is_caught(Planted::EarlyFree, &layouts, |job| two_sums(job, false), "was freed");
}

#[test]
fn a_wrong_peer_offset() {
    let fault = Planted::WrongPeerOffset;
    is_caught(fault, &[Layout::SharedGpu], |job| two_sums(job, false), "rank");
    is_caught(fault, &[Layout::Gpus], |job| sum_in_peer_memory(job, "two_shot"), "rank");
}

#[test]
fn a_lost_abort() {
    is_caught(Planted::LostAbort, &LAYOUTS, abort_a_lonely_call, "rank 0 is stuck");
}

#[test]
fn a_swapped_order() {
    is_caught(Planted::SwappedOrder, &LAYOUTS, |job| two_sums(job, false), "rank");
}
