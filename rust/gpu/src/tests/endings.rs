//! Aborts and teardown.

use super::collectives::{Verdict, two_sums};
use super::fixture::*;
use crate::Mode;
use crate::device::poll_for;
use rsccl_core::*;
use std::time::Duration;

/// Rank 0 makes a call that its peers never make, and then aborts.
pub fn abort_a_lonely_call(job: &Job) -> Verdict {
    two_sums(job, false)?;
    let (me, error) = (&job.ranks[0], Error::new(ErrorKind::PeerLost, "rank 2 died"));
    let stuck = me.start(me.op(Kind::AllReduce, None));
    assert!(me.transport.fail(&error));
    assert_eq!(stuck.poll(), None);
    let (transport, channel) = (me.transport.clone(), me.transport.channels.all().remove(0));
    let has_nccl = me.gpu.paused().comms_made > 0;
    std::thread::spawn(move || transport.abort());
    let is_told = || channel.links.read().is_none() && (!has_nccl || me.gpu.paused().aborted > 0);
    assert!(poll_for(TIMEOUT, is_told));
    job.finish()?;
    assert_eq!(stuck.order_before(CALLER, &|| false), Err(error));
    Ok(())
}

#[test]
fn an_abort_ends_the_wait_on_every_link() {
    for layout in LAYOUTS {
        assert_eq!(abort_a_lonely_call(&Job::new(layout, 3)), Ok(()), "{layout:?}");
    }
}

/// The driver would keep the calls that cancel it waiting, for ever.
#[test]
fn no_memory_is_freed_while_a_mailbox_has_yet_to_be_cancelled() {
    let job = Job::new(Layout::SharedGpu, 2);
    let other = job.subgroup(&[0, 1]);
    assert_eq!([&job, &other].map(|group| two_sums(group, false)), [Ok(()), Ok(())]);
    let (me, error) = (&job.ranks[0], Error::new(ErrorKind::PeerLost, "rank 1 died"));
    let _stuck = me.start(me.op(Kind::AllReduce, None));
    let frees_within = |limit, rank: &Member| {
        rank.transport.fail(&error);
        rank.transport.abort();
        poll_for(limit, || job.gpu.paused().unmaps_begun > 0)
    };
    assert!(!frees_within(Duration::from_millis(200), &other.ranks[0]));
    assert!(frees_within(TIMEOUT, me));
    assert_eq!(job.finish(), Ok(()));
}

#[test]
fn a_symmetric_registration_that_a_rank_never_joins_times_out() {
    let me = Job::alone(&[]);
    let register = |addr, limit| me.transport.register(0, addr..addr + 8, true, limit, &|| false);
    assert_eq!(register(me.buffer(2).addr, TIMEOUT), Ok(()));
    me.hold("register");
    let error = register(me.buffer(2).addr, Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Timeout);
    me.transport.fail(&error);
    me.transport.abort();
    assert!(poll_for(TIMEOUT, || me.gpu.paused().aborted == 1));
}

#[test]
fn work_that_finished_before_an_abort_stands_and_later_calls_are_refused() {
    let me = Job::alone(&[]);
    let finished = me.start(me.op(Kind::AllReduce, None));
    me.hold("all_reduce");
    let stuck = me.start(me.op(Kind::AllReduce, None));
    let error = Error::new(ErrorKind::PeerLost, "rank 2 died");

    assert!(me.transport.fail(&error));
    me.transport.abort();
    assert_eq!(stuck.order_before(CALLER, &|| false), Err(error.clone()));
    assert_eq!(finished.order_before(CALLER, &|| false), Ok(()));
    let later = me.try_submit(&[me.op(Kind::AllReduce, None)], Mode::Inline, TIMEOUT);
    assert_eq!(later.err(), Some(error));
}

#[test]
fn a_communicator_is_freed_once_and_only_after_a_blocked_call_has_left_it() {
    // The first blocks the callers' threads, and the second those that connect a pair.
    for kind in [Kind::AllReduce, Kind::Send] {
        let job = Job::new(Layout::Hosts, 2);
        job.gpu.paused().held.insert("launch");
        std::thread::scope(|scope| {
            let op = |me: &Member| me.op(kind, (kind == Kind::Send).then_some(1 - me.rank));
            let call = move |me: &Member| drop(me.try_submit(&[op(me)], Mode::Async, TIMEOUT));
            let job = &job;
            scope.spawn(move || job.each(call));
            assert!(poll_for(TIMEOUT, || job.gpu.paused().launching.len() == 2));
            job.each(|me| {
                me.transport.fail(&Error::new(ErrorKind::Mismatch, "ranks disagree"));
                me.transport.abort();
            });
        });
        assert!(poll_for(TIMEOUT, || job.gpu.paused().aborted == 2), "{kind:?}");
        assert!(!poll_for(Duration::from_millis(100), || job.gpu.paused().aborted > 2));
    }
}

#[test]
fn mailboxes_open_only_once_an_earlier_group_is_freed() {
    let job = Job::new(Layout::SharedGpu, 2);
    let alone = job.subgroup(&[0]).ranks.remove(0);
    alone.all_reduce();
    assert!(alone.transport.settle(TIMEOUT, true, &|| false));
    alone.hold("destroy");
    alone.transport.begin_to_destroy();
    let channels = job.each(|me| me.transport.channels.get(0, None).unwrap());
    assert!(!poll_for(Duration::from_millis(200), || !channels[0].is_connecting()));
    alone.release("destroy");
    job.each(|me| me.all_reduce());
    assert_eq!(job.finish(), Ok(()));
}

#[test]
fn a_connection_that_never_comes_times_out_and_is_freed_if_it_comes_late() {
    let (me, soon) = (Job::alone(&["connect"]), Duration::from_millis(10));
    let error = me.try_submit(&[me.op(Kind::AllReduce, None)], Mode::Inline, soon).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Timeout);
    assert!(!me.transport.fail(&error));
    me.transport.abort();
    me.release("connect");
    assert!(poll_for(TIMEOUT, || me.gpu.paused().aborted == 1));
}

#[test]
fn closing_waits_out_only_what_a_stream_relies_on() {
    let me = Job::alone(&["all_reduce"]);
    let work = me.start(me.op(Kind::AllReduce, None));
    assert!(!me.transport.settle(Duration::ZERO, true, &|| unreachable!()));
    work.order_before(CALLER, &|| false).unwrap();
    let release_late = || {
        me.release("all_reduce");
        false
    };
    assert!(me.transport.settle(Duration::ZERO, true, &release_late));
}

#[test]
fn a_rank_may_free_its_peer_memory_while_another_still_reads_it() {
    let job = Job::new(Layout::Gpus, 2);
    let mut regions = job.each(|me| me.transport.allocate(0, 64, TIMEOUT, &|| false).unwrap());
    job.ranks[1].fill(Buffer { addr: regions[1].addr(), count: 1 }, &[7.0]);
    regions.pop();
    assert_eq!(job.ranks[0].values(Buffer { addr: regions[0].addresses[1], count: 1 }), [7.0]);
    regions.pop();
    assert_eq!((job.finish(), job.gpu.paused().memory.mapped()), (Ok(()), 0));
}

#[test]
fn destroying_frees_every_link_but_only_once_its_graphs_are_gone() {
    for layout in LAYOUTS {
        let job = Job::new(layout, 3);
        let buffers = job.each(|me| me.buffer(4));
        let held = || {
            let world = job.gpu.paused();
            world.memory.mapped() - buffers.len() + world.comms_made - world.destroyed
        };
        let graphs =
            job.each(|me| me.capture(|| me.run(in_place(Kind::AllReduce, buffers[me.rank]))));
        let before = held();
        job.each(|me| {
            assert!(me.transport.settle(TIMEOUT, true, &|| false));
            me.transport.destroy();
        });
        job.ranks.iter().zip(&graphs).for_each(|(me, graph)| me.replay(graph));
        assert_eq!((job.finish(), held()), (Ok(()), before), "{layout:?}");
        drop(graphs);
        assert!(before > 0 && poll_for(TIMEOUT, || held() == 0), "{layout:?}");
    }
}
