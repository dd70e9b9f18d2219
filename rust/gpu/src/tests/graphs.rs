//! Calls that CUDA graphs capture and replay.

use super::collectives::{COUNT, expect, part, total};
use super::fixture::*;
use crate::device::poll_for;
use crate::{Config, Mode, Stream};
use rsccl_core::*;
use std::time::{Duration, Instant};

#[test]
fn a_graph_replays_with_new_inputs_on_every_link() {
    for (seed, layout) in (0..).zip(LAYOUTS) {
        let job = Job::with(layout, 3, Config::default(), seed, None);
        let captured = job.each(|me| {
            let (buffer, gathered) = (me.buffer(COUNT), me.buffer(3 * COUNT));
            let graph = me.capture(|| {
                me.start(in_place(Kind::AllReduce, buffer))
                    .order_before(CALLER, &|| false)
                    .unwrap();
                me.run(apart(Kind::AllGather, buffer, gathered));
            });
            (buffer, vec![gathered], graph)
        });
        let outputs: Vec<_> = captured.iter().map(|it| it.1.clone()).collect();
        for round in 0..3 {
            for (me, (buffer, _, graph)) in job.ranks.iter().zip(&captured) {
                me.fill(*buffer, &part(me.rank, round));
                me.replay(graph);
            }
            assert_eq!(expect(&job, &outputs, |_| total(3, round).repeat(3)), Ok(()), "{layout:?}");
        }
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
            let events: Vec<_> = (0..10).map(|_| me.device().event(false).unwrap()).collect();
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
fn a_captured_call_may_be_waited_for_again_after_a_replay() {
    let me = Job::alone(&[]);
    let mut work = None;
    let graph = me.capture(|| {
        work.insert(me.start(me.op(Kind::AllReduce, None)))
            .order_before(CALLER, &|| false)
            .unwrap();
    });
    me.replay(&graph);
    assert_eq!(work.unwrap().order_before(CALLER, &|| false), Ok(()));
}

#[test]
fn replays_and_other_calls_keep_their_order_on_any_streams() {
    for (seed, layout) in (0..).zip([Layout::Mps, Layout::SharedGpu].repeat(8)) {
        let job = Job::with(layout, 3, Config::default(), seed, None);
        let buffers =
            job.each(|me| (0..4).map(|it| me.tensor(&part(me.rank, it))).collect::<Vec<_>>());
        job.finish().unwrap();
        let _graphs = job.each(|me| {
            let sum = |which: usize| in_place(Kind::AllReduce, buffers[me.rank][which]);
            me.start(sum(0));
            let graphs = [1, 2].map(|which| me.capture(|| me.run(sum(which))));
            me.replay_on(OTHER, &graphs[0]);
            me.replay_on(Stream(3), &graphs[1]);
            me.start(sum(3));
            graphs
        });
        let sums = |_| (0..4).flat_map(|which| total(3, which)).collect();
        assert_eq!(expect(&job, &buffers, sums), Ok(()), "{layout:?} {seed}");
    }
}

#[test]
fn a_blocking_call_on_a_side_stream_comes_before_the_next_call_or_replay() {
    for (seed, layout) in (0..).zip([Layout::Mps, Layout::SharedGpu].repeat(8)) {
        let mut job = Job::with(layout, 3, Config::default(), seed, None);
        let buffers =
            job.each(|me| (0..3).map(|it| me.tensor(&part(me.rank, it))).collect::<Vec<_>>());
        job.finish().unwrap();
        let sum = |me: &Member, which: usize| in_place(Kind::AllReduce, buffers[me.rank][which]);
        for (which, stream) in [CALLER, OTHER].into_iter().enumerate() {
            job.ranks.iter_mut().for_each(|me| me.caller = stream);
            job.each(|me| me.run(sum(me, which)));
        }
        // A program may capture on the group's own stream too.
        for me in job.ranks.iter_mut().filter(|_| seed % 4 < 2) {
            me.caller = me.transport.stream(0).unwrap();
        }
        let _graphs = job.each(|me| {
            let graph = me.capture(|| me.run(sum(me, 2)));
            me.replay_on(Stream(3), &graph);
            graph
        });
        let sums = |_| (0..3).flat_map(|which| total(3, which)).collect();
        assert_eq!(expect(&job, &buffers, sums), Ok(()), "{layout:?} {seed}");
    }
}

#[test]
fn one_replays_end_does_not_hide_that_another_is_stuck() {
    let (me, start) = (Job::alone(&["all_reduce", "all_gather"]), Instant::now());
    let graphs =
        [Kind::AllGather, Kind::AllReduce].map(|kind| me.capture(|| me.run(me.op(kind, None))));
    me.replay(&graphs[0]);
    me.replay_on(OTHER, &graphs[1]);
    me.release("all_gather");
    assert_eq!((me.ran(), me.transport.check(start)), (vec!["all_gather"], None));
    let symptom = me.transport.check(start + TIMEOUT).unwrap();
    assert!(symptom.into_error().message.starts_with("all_reduce"));
}

#[test]
fn the_marker_stays_off_the_default_stream_while_that_would_break_a_capture() {
    let mut me = Job::alone(&[]);
    me.caller = Stream::DEFAULT;
    me.all_reduce();
    let has_ended = || me.transport.check(Instant::now()).is_none() && me.unfinished() == 0;
    me.gpu.paused().blocks_default_stream = true;
    assert!(!poll_for(Duration::from_millis(50), has_ended));
    me.gpu.paused().blocks_default_stream = false;
    assert!(poll_for(TIMEOUT, has_ended) && me.gpu.paused().memory.faults.is_empty());
}

#[test]
fn a_call_that_blocks_while_it_is_captured_times_out() {
    let (me, start) = (Job::alone(&["launch"]), Instant::now());
    let op = me.op(Kind::AllReduce, None);
    std::thread::scope(|scope| {
        scope.spawn(|| drop(me.capture(|| drop(me.try_submit(&[op], Mode::Inline, TIMEOUT)))));
        assert!(poll_for(TIMEOUT, || !me.gpu.paused().launching.is_empty()));
        assert_eq!((me.transport.check(start), me.unfinished()), (None, 1));
        me.transport.fail(&me.transport.check(start + TIMEOUT).unwrap().into_error());
        me.transport.abort();
    });
}
