//! Stream order, events and timeouts.

use super::fixture::*;
use crate::device::poll_for;
use crate::{Mode, Stream};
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
    assert_eq!(me.gpu.world().events_made, 4);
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
fn pairs_connect_in_the_background_and_do_not_hold_each_other_up() {
    for layout in LAYOUTS {
        let job = Job::new(layout, 3);
        let inboxes = job.each(|me| {
            let inbox = me.buffer(1);
            if me.rank == 0 {
                let received = me.start(transfer(Kind::Recv, inbox, 1));
                let sent = me.start(transfer(Kind::Send, me.tensor(&[7.0]), 2));
                [received, sent].iter().for_each(|it| it.order_before(CALLER, &|| false).unwrap());
            } else {
                me.run(transfer(Kind::Recv, inbox, (me.rank + 1) % 3));
                me.run(transfer(Kind::Send, inbox, me.rank - 1));
            }
            inbox
        });
        job.finish().unwrap();
        assert_eq!(job.ranks[0].values(inboxes[0]), [7.0], "{layout:?}");
    }
}

#[test]
fn only_a_replay_that_stays_times_out() {
    let (me, start) = (Job::alone(&[]), Instant::now());
    me.all_reduce();
    let graph = me.capture(|| me.all_reduce());

    // The watchdog finds a replay running every time, but never the same one.
    for round in 0..3 {
        me.release("all_reduce");
        me.hold("all_reduce");
        me.replay(&graph);
        drop(me.gpu.world());
        assert_eq!(me.transport.check(start + TIMEOUT * round), None);
    }
    assert!(matches!(me.transport.check(start + TIMEOUT * 3), Some(Symptom::Stalled { .. })));
}

#[test]
fn a_replay_that_waits_for_a_peer_times_out_on_every_link() {
    for layout in LAYOUTS {
        let (job, start) = (Job::new(layout, 2), Instant::now());
        let graphs = job.each(|me| (me.all_reduce(), me.capture(|| me.all_reduce())).1);
        let me = &job.ranks[0];
        me.replay(&graphs[0]);
        drop(me.gpu.world());
        assert_eq!(me.transport.check(start), None);
        assert!(me.transport.check(start + TIMEOUT).is_some(), "{layout:?}");
        me.gpu.paused().drop_work();
    }
}

#[test]
fn an_event_of_a_capture_returns_to_the_pool_only_with_its_graph() {
    for (mode, held) in [(Mode::Inline, 0), (Mode::InlineWithWork, 1), (Mode::Async, 1)] {
        let me = Job::alone(&[]);
        let captured_in_pool = || {
            let events: Vec<_> = (0..10).map(|_| me.device.event(false).unwrap()).collect();
            events.iter().filter(|event| me.gpu.world().captured.contains(&event.get())).count()
        };
        me.all_reduce();
        let op = me.op(Kind::AllReduce, None);
        let graph = me.capture(|| drop(me.try_submit(&[op], mode, TIMEOUT).unwrap()));
        assert_eq!(captured_in_pool(), 0, "{mode:?}");
        drop(graph);
        assert_eq!(captured_in_pool(), held, "{mode:?}");
    }
}

#[test]
fn a_barrier_refuses_a_capture_and_adds_nothing_to_it() {
    let me = Job::alone(&[]);
    me.capture(|| {
        let drained = me.with_call(Mode::Inline, TIMEOUT, |call| me.transport.drain(call));
        assert_eq!(drained.unwrap_err().kind, ErrorKind::Unsupported);
    });
    assert!(me.gpu.world().captured.is_empty());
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
