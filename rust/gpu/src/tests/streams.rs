//! Stream order, events and timeouts.

use super::fixture::*;
use crate::Stream;
use crate::device::poll_for;
use rsccl_core::*;
use std::time::Instant;

#[test]
fn an_async_call_runs_between_its_producer_and_its_consumer_and_beside_the_rest() {
    let me = Job::alone(&["produce", "all_reduce"]);
    me.kernel(CALLER, "produce");
    let work = me.start(me.op(Kind::AllReduce, None));
    me.kernel(CALLER, "unrelated");
    work.order_before(OTHER, &|| false).unwrap();
    me.kernel(OTHER, "consume");

    me.release("all_reduce");
    assert!(me.ran().is_empty());
    me.gpu.world().held = ["all_reduce"].into();
    assert_eq!((me.ran(), work.poll()), (vec!["produce", "unrelated"], None));
    me.release("all_reduce");
    assert_eq!(me.ran(), ["produce", "unrelated", "all_reduce", "consume"]);
    assert_eq!(work.poll(), Some(&Ok(Done::default())));
}

#[test]
fn the_watchdog_ends_work_that_nobody_polls_and_events_are_reused() {
    let me = Job::alone(&[]);
    for _ in 0..100 {
        me.all_reduce();
        let work = me.start(me.op(Kind::AllReduce, None));
        assert_eq!(me.transport.check(Instant::now()), None);
        assert!(work.completion().outcome().is_some());
    }
    assert_eq!(me.unfinished(), 0);
    assert_eq!(me.gpu.world().events_made, 5);
}

#[test]
fn a_timeout_runs_from_when_the_call_is_the_oldest() {
    let (me, start) = (Job::alone(&["produce", "all_reduce"]), Instant::now());
    me.all_reduce();
    me.kernel(CALLER, "produce");
    me.all_reduce();
    assert_eq!(me.transport.check(start), None);
    me.release("all_reduce");
    assert_eq!(me.transport.check(start + TIMEOUT / 2), None);
    assert_eq!(me.transport.check(start + TIMEOUT), None);
    let symptom = me.transport.check(start + TIMEOUT * 3 / 2).unwrap();
    assert!(symptom.into_error().message.starts_with("all_reduce(4 x float32, SUM) timed out"));
}

#[test]
fn an_error_of_nccl_counts_only_while_work_is_in_flight() {
    let me = Job::alone(&[]);
    me.all_reduce();
    let lost = Symptom::LinkLost { peer: None, detail: "closed".into() };
    me.gpu.world().nccl_error = Some(lost.clone());
    assert_eq!(me.transport.check(Instant::now()), None);
    me.hold("all_reduce");
    me.all_reduce();
    assert_eq!(me.transport.check(Instant::now()), Some(lost));
}

#[test]
fn calls_on_the_default_stream_share_an_event_but_never_a_later_calls_wait() {
    let mut job = Job::new(Layout::Hosts, 2);
    job.ranks.iter_mut().for_each(|me| me.caller = Stream::DEFAULT);
    job.gpu.paused().held.insert("recv");
    job.each(|me| {
        (0..100).for_each(|_| me.all_reduce());
        assert!(me.gpu.paused().events_made < 20);
        let kind = [Kind::Recv, Kind::Send][me.rank];
        me.start(me.op(kind, Some(1 - me.rank))).order_before(me.caller, &|| false).unwrap();
    });
    assert_eq!(job.ranks[0].transport.check(Instant::now()), None);
    assert_eq!(job.ranks[0].unfinished(), 1);
}

#[test]
fn the_last_call_on_the_default_stream_ends_or_times_out_by_itself() {
    let (mut me, start) = (Job::alone(&[]), Instant::now());
    me.caller = Stream::DEFAULT;
    me.all_reduce();
    assert!(poll_for(TIMEOUT, || me.transport.check(start).is_none() && me.unfinished() == 0));
    me.hold("all_reduce");
    me.all_reduce();
    assert_eq!(me.transport.check(start), None);
    assert!(me.transport.check(start + TIMEOUT).is_some());
}

#[test]
fn a_call_on_a_side_stream_does_not_wait_for_a_receive_on_the_default_one() {
    let mut job = Job::new(Layout::Mps, 2);
    job.ranks[0].caller = Stream::DEFAULT;
    job.each(Member::all_reduce);
    let me = &mut job.ranks[0];
    me.run(me.op(Kind::Recv, Some(1)));
    me.caller = OTHER;
    job.each(Member::all_reduce);
    job.ranks[1].run(job.ranks[1].op(Kind::Send, Some(0)));
    assert_eq!(job.finish(), Ok(()));
}
