//! Sends and receives.

use super::collectives::{COUNT, expect, part, two_sums};
use super::fixture::*;
use crate::Mode;
use crate::device::poll_for;
use rsccl_core::*;
use std::time::Duration;

impl Member {
    fn send(&self, to: Rank) -> Op {
        transfer(Kind::Send, self.tensor(&part(self.rank, to)), to)
    }

    fn recv(&self, from: Rank) -> Op {
        transfer(Kind::Recv, self.buffer(COUNT), from)
    }

    /// Starts `ops` as a batch or one by one, and returns what the receives will fill.
    fn post(&self, ops: &[Op], as_batch: bool) -> Vec<Buffer> {
        for call in ops.chunks(if as_batch { ops.len() } else { 1 }) {
            self.try_submit(call, Mode::Async, TIMEOUT).unwrap();
        }
        ops.iter().filter(|op| op.kind == Kind::Recv).map(|op| op.output.whole()).collect()
    }
}

/// Each rank receives from the one before, and only then sends to the next.
fn ring(job: &Job, batches: impl Fn(Rank) -> bool + Sync) {
    let size = job.ranks.len();
    let before = |rank| (rank + size - 1) % size;
    let inboxes = job.each(|me| {
        me.post(&[me.recv(before(me.rank)), me.send((me.rank + 1) % size)], batches(me.rank))
    });
    assert_eq!(expect(job, &inboxes, |rank| part(before(rank), rank)), Ok(()));
}

#[test]
fn a_first_receive_is_on_its_stream_when_it_returns_whatever_its_sender_is_doing() {
    for layout in LAYOUTS {
        let job = Job::new(layout, 2);
        let (me, sender) = (&job.ranks[0], &job.ranks[1]);
        if layout == Layout::Hosts {
            sender.device();
        }
        let inbox = me.post(&[me.recv(1)], false);
        assert!(!job.gpu.world().is_idle(0), "{layout:?}");
        sender.run(sender.send(0));
        assert_eq!((job.finish(), me.values(inbox[0])), (Ok(()), part(1, 0)));
    }
}

#[test]
fn a_silent_peer_does_not_hold_up_another() {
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
fn an_exchange_between_all_pairs_is_one_call_on_the_groups_communicator() {
    for is_first_call in [false, true] {
        let job = Job::new(Layout::Hosts, 5);
        if !is_first_call {
            two_sums(&job, false).unwrap();
        }
        let inboxes = job.each(|me| {
            me.post(
                &(0..5).flat_map(|peer| [me.send(peer), me.recv(peer)]).collect::<Vec<_>>(),
                true,
            )
        });
        assert_eq!(
            expect(&job, &inboxes, |to| (0..5).flat_map(|it| part(it, to)).collect()),
            Ok(())
        );
        let calls = job.ranks[0].ran().into_iter().filter(|name| *name == "group").count();
        assert_eq!((calls, job.gpu.paused().comms_made), (1, 5));
    }
}

#[test]
fn batches_and_single_calls_meet_in_any_mix_and_after_any_history() {
    for (seed, layout) in
        (0_u64..).zip([Layout::Hosts, Layout::Gpus, Layout::Hosts, Layout::Mps].repeat(4))
    {
        let job = Job::with(layout, 4, Default::default(), seed, None);
        // At first most batch, so that pairs share the group's communicator before they move.
        for (round, singles) in [0, seed & 1, seed, seed * 7, 15, 0].into_iter().enumerate() {
            if round > 0 || seed % 4 > 0 {
                ring(&job, |rank| singles >> rank & 1 == 0);
            }
        }
    }
}

#[test]
fn single_calls_catch_up_with_a_batch_that_went_ahead_on_the_groups_communicator() {
    let job = Job::new(Layout::Gpus, 2);
    ring(&job, |_| true);
    let inboxes = job.ranks.iter().map(|me| {
        let peer = 1 - me.rank;
        [me.rank == 0, true].map(|batch| me.post(&[me.recv(peer), me.send(peer)], batch)).concat()
    });
    let inboxes: Vec<_> = inboxes.collect();
    assert_eq!(expect(&job, &inboxes, |rank| part(1 - rank, rank).repeat(2)), Ok(()));
    ring(&job, |_| true);
}

#[test]
fn a_first_batch_needs_only_its_own_peers() {
    for others_know_their_gpu in [true, false] {
        let job = Job::new(Layout::Hosts, 3);
        if others_know_their_gpu {
            job.ranks[2].device();
        }
        let inboxes = job.each(|me| match me.rank {
            2 => Vec::new(),
            rank => me.post(&[me.send(1 - rank), me.recv(1 - rank)], true),
        });
        let wanted = |rank| if rank < 2 { part(1 - rank, rank) } else { Vec::new() };
        assert_eq!(expect(&job, &inboxes, wanted), Ok(()));
    }
}

#[test]
fn a_batch_does_not_wait_for_ever_for_a_peer_that_is_waiting_for_it() {
    let job = Job::new(Layout::Gpus, 2);
    two_sums(&job, false).unwrap();
    let post = |me: &Member| me.post(&[me.send(1 - me.rank), me.recv(1 - me.rank)], true);
    let inboxes: Vec<_> = job.ranks.iter().map(post).collect();
    assert_eq!(expect(&job, &inboxes, |rank| part(1 - rank, rank)), Ok(()));
}

#[test]
fn a_call_on_another_gpu_than_a_peer_has_connected_to_is_refused() {
    let job = Job::new(Layout::Gpus, 2);
    job.ranks[1].device();
    job.ranks[0].post(&[job.ranks[0].recv(1)], false);
    let refusal = job.ranks[1].transport.channels.get(1, Some(0)).err().unwrap();
    assert!(refusal.message.contains("have connected to GPU 0"), "{refusal}");
}

#[test]
fn a_transfer_on_the_groups_communicator_is_compared_with_its_place_among_all_to_alls() {
    let job = Job::new(Layout::Gpus, 2);
    ring(&job, |_| true);
    job.each(|me| {
        let all_to_all =
            || me.run(apart(Kind::AllToAll, me.buffer(2 * COUNT), me.buffer(2 * COUNT)));
        (me.rank == 1).then(all_to_all);
        me.post(&[me.send(1 - me.rank), me.recv(1 - me.rank)], true);
        (me.rank == 0).then(all_to_all);
    });
    assert_eq!(job.ranks[0].signatures()[2], "send(5 x float32, to rank 1, tag 0)");
    let receive =
        "recv(5 x float32, after 1 collectives that send and receive, from rank 0, tag 0)";
    assert_eq!(job.ranks[1].signatures()[4], receive);
}

#[test]
fn first_batches_do_without_a_communicator_that_nccl_would_refuse() {
    let job = Job::new(Layout::SharedGpus, 4);
    ring(&job, |_| true);
    assert!(job.ranks.iter().all(|me| me.transport.channels.find(0, None).is_none()));
}

#[test]
fn a_bystander_keeps_its_promise_to_connect_before_it_leaves() {
    let job = Job::new(Layout::Gpus, 3);
    job.gpu.paused().held.insert("connect");
    let inboxes = job.each(|me| match me.rank {
        2 => {
            assert!(poll_for(TIMEOUT, || me.transport.channels.find(0, None).is_some()));
            std::thread::scope(|scope| {
                let leaving = scope.spawn(|| me.transport.settle(TIMEOUT, true, &|| false));
                assert!(!poll_for(Duration::from_millis(50), || leaving.is_finished()));
                me.release("connect");
            });
            Vec::new()
        }
        rank => me.post(&[me.send(1 - rank), me.recv(1 - rank)], true),
    });
    let wanted = |rank| if rank < 2 { part(1 - rank, rank) } else { Vec::new() };
    assert_eq!(expect(&job, &inboxes, wanted), Ok(()));
}

#[test]
fn single_receives_find_what_a_rank_that_has_left_sent_in_a_batch() {
    let job = Job::new(Layout::Gpus, 2);
    ring(&job, |_| true);
    let (sender, me) = (&job.ranks[0], &job.ranks[1]);
    sender.post(&[sender.send(1), sender.send(1)], true);
    sender.transport.settle(Duration::ZERO, false, &|| false);
    sender.transport.group.side_channel.listen("gpu/pairs", Box::new(|_, _| ()));
    let inboxes = [Vec::new(), me.post(&[me.recv(0), me.recv(0)], false)];
    assert_eq!(expect(&job, &inboxes, |rank| part(0, 1).repeat(2 * rank)), Ok(()));
}

#[test]
fn a_process_with_two_gpus_connects_in_the_background_on_the_groups() {
    let job = Job::new(Layout::Gpus, 3);
    two_sums(&job, false).unwrap();
    job.each(|me| me.transport.group.devices.open(1).map(drop).unwrap());
    ring(&job, |_| false);
}

#[test]
fn a_mailbox_gives_no_data_to_a_receive_of_another_tag_or_size() {
    for (tag, count) in [(2, COUNT), (0, COUNT - 1)] {
        let job = Job::new(Layout::SharedGpu, 2);
        let inbox = job.ranks[1].buffer(count);
        job.each(|me| match me.rank {
            0 => me.run(me.send(1)),
            _ => me.run(Op { tag, ..transfer(Kind::Recv, inbox, 0) }),
        });
        let me = &job.ranks[1];
        me.kernel(CALLER, "consume");
        assert!(!me.ran().contains(&"consume"));
        assert!(me.transport.fail(&Error::new(ErrorKind::Mismatch, "ranks disagree")));
        me.transport.abort();
        assert_eq!((job.finish(), me.values(inbox)), (Ok(()), vec![0.0; count]));
    }
}

#[test]
fn a_batch_meets_single_calls_with_more_than_a_mailbox_holds() {
    // A pair's mailbox has two slots of 4 MiB.
    let large: Vec<_> = (0..(9 << 18) + 1).map(|index| index as f32).collect();
    for layout in [Layout::Gpus, Layout::SharedGpu] {
        let job = Job::new(layout, 2);
        let inboxes = job.each(|me| {
            let (inbox, peer) = (me.buffer(large.len()), 1 - me.rank);
            let receive = transfer(Kind::Recv, inbox, peer);
            if me.rank == 0 {
                let batch = [transfer(Kind::Send, me.tensor(&large), peer), receive];
                me.try_submit(&batch, Mode::Inline, TIMEOUT).unwrap();
            } else {
                me.run(receive);
                me.run(transfer(Kind::Send, inbox, peer));
            }
            inbox
        });
        job.finish().unwrap();
        assert!(job.ranks[0].values(inboxes[0]) == large, "{layout:?}");
    }
}
