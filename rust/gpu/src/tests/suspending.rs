//! A group that gives its memory back, and takes it again.

use super::collectives::{COUNT, expect, part, total};
use super::fixture::*;
use crate::device::poll_for;
use crate::memory::Pinned;
use rsccl_core::*;
use std::os::fd::AsFd;

fn release(job: &Job) {
    job.each(|me| me.transport.wait_until_idle(TIMEOUT, &|| false).unwrap());
    job.each(|me| me.transport.release_memory().unwrap());
}

fn restore(job: &Job) {
    job.each(|me| me.transport.restore_memory().unwrap());
    job.each(|me| me.transport.reconnect_memory().unwrap());
}

#[test]
fn a_graph_outlasts_the_memory_of_every_link() {
    for layout in LAYOUTS {
        let job = Job::new(layout, 3);
        let captured = job.each(|me| {
            let buffer = me.buffer(COUNT);
            (buffer, me.capture(|| me.run(in_place(Kind::AllReduce, buffer))))
        });
        let outputs: Vec<_> = captured.iter().map(|it| vec![it.0]).collect();
        for round in 0..3 {
            for (me, (buffer, graph)) in job.ranks.iter().zip(&captured) {
                me.fill(*buffer, &part(me.rank, round));
                me.replay(graph);
            }
            assert_eq!(expect(&job, &outputs, |_| total(3, round)), Ok(()), "{layout:?}");
            let before = job.gpu.paused().memory.mapped();
            let held = job.ranks[0].transport.memory_use().unwrap().links;
            release(&job);
            assert_eq!(job.gpu.paused().memory.mapped() < before, held > 0);
            assert!(held > 0 || !matches!(layout, Layout::SharedGpu | Layout::Mps));
            restore(&job);
            assert_eq!(job.gpu.paused().memory.mapped(), before);
        }
    }
}

#[test]
fn a_resumption_that_is_undone_leaves_nothing_for_the_next() {
    let job = Job::new(Layout::SharedGpu, 2);
    let sum = |me: &Member| {
        let buffer = me.tensor(&part(me.rank, 0));
        me.run(in_place(Kind::AllReduce, buffer));
        vec![buffer]
    };
    job.each(sum);
    release(&job);
    job.ranks[0].transport.restore_memory().unwrap();
    job.each(|me| me.transport.undo_restore().unwrap());
    restore(&job);
    assert_eq!(expect(&job, &job.each(sum), |_| total(2, 0)), Ok(()));
}

#[test]
fn an_abort_touches_no_memory_that_is_released() {
    let job = Job::new(Layout::SharedGpu, 2);
    job.each(|me| me.all_reduce());
    release(&job);
    job.each(|me| (me.transport.fail(&Error::interrupted()), me.transport.abort()));
    let is_freed = |me: &Member| me.transport.channels.all()[0].links.read().is_none();
    assert!(poll_for(TIMEOUT, || job.ranks.iter().all(is_freed)));
    assert_eq!(job.finish(), Ok(()));
}

#[test]
fn the_callers_tensors_keep_their_values() {
    let job = Job::new(Layout::Mps, 2);
    let regions = job.each(|me| me.transport.allocate(0, 8, TIMEOUT, &|| false).unwrap());
    let (me, tensor) = (&job.ranks[0], Buffer { addr: regions[0].addr(), count: 2 });
    me.fill(tensor, &[1.0, 2.0]);
    release(&job);
    assert_eq!(me.values(tensor), [1.0, 2.0]);
    assert_eq!(me.transport.memory_use().unwrap().tensors, 2 << 20);
}

#[test]
fn pinned_memory_comes_back_zeroed_at_its_address() {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    let file: std::fs::File =
        unsafe { std::os::fd::FromRawFd::from_raw_fd(libc::memfd_create(c"test".as_ptr(), 0)) };
    file.set_len(8192).unwrap();
    for file in [None, Some(file.as_fd())] {
        let job = Job::new(Layout::Hosts, 1);
        let (me, keep_waiting) = (&job.ranks[0], &|| Ok(()));
        let channel = me.transport.channels.connected(0, TIMEOUT, &|| false).unwrap();
        let pinned = Pinned::map(&channel.bootstrap("test", keep_waiting), file, 8192).unwrap();
        let buffer = me.fill(Buffer { addr: pinned.addr() + 4096, count: 2 }, &[1.0, 2.0]);
        assert_eq!(me.values(buffer), [1.0, 2.0]);
        assert_eq!(me.transport.memory_use().unwrap().pinned, 8192);
        release(&job);
        assert!(job.gpu.paused().memory.pinned.is_empty());
        restore(&job);
        assert_eq!((me.values(buffer), job.finish()), (vec![0.0; 2], Ok(())));
    }
}
