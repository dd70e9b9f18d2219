use crate::fixture::*;
use rsccl_core::{Done, Op};
use std::time::Duration;

/// Empty, eager, the longest eager, offered, and longer than any buffer.
const COUNTS: [usize; 5] = [0, 2, 16_384, 16_385, 1_500_001];

#[test]
fn everyone_exchanges_with_everyone_and_itself_in_one_batch() {
    for hosts in LAYOUTS {
        Group::on(hosts).each(|me| {
            for count in &COUNTS[..if me.size > 2 { 4 } else { 5 }] {
                let (mine, mut got) = (pattern(me.rank, *count), vec![vec![0; *count]; me.size]);
                let sends = (0..me.size).map(|to| send(&mine, to, 0));
                let receives =
                    got.iter_mut().enumerate().map(|(from, got)| recv(got, Some(from), 0));
                me.wait(&me.submit(sends.chain(receives).chain([Op::barrier()]))).unwrap();
                assert!((0..me.size).all(|from| got[from] == pattern(from, *count)));
            }
        });
    }
}

#[test]
fn messages_match_by_tag_and_keep_their_order_within_one() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            // More short messages than the window holds, with long ones among them.
            let message =
                |index: usize| pattern(index, if index % 50 == 7 { 90_000 } else { 4000 });
            let tag = |index: usize| index as i32 % 10 - 5;
            let mut order: Vec<usize> = (0..200).collect();
            if me.rank == 0 {
                let messages: Vec<_> = order.iter().map(|&index| message(index)).collect();
                let sends = order.iter().map(|&i| me.submit([send(&messages[i], 1, tag(i))]));
                assert!(sends.collect::<Vec<_>>().iter().all(|work| me.wait(work).is_ok()));
                return;
            }
            order.sort_by_key(|&index| -tag(index));
            for index in order {
                let mut got = vec![0; message(index).len()];
                me.run(recv(&mut got, Some(0), tag(index))).unwrap();
                assert!(got == message(index), "message {index}");
            }
        });
    }
}

#[test]
fn both_ranks_can_send_first_for_ever() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            for turn in 0..3000 {
                let (peer, mut got) = (1 - me.rank, [0; 250]);
                me.run(send(&[turn; 250], peer, 0)).unwrap();
                me.run(recv(&mut got, Some(peer), 0)).unwrap();
                assert_eq!(got, [turn; 250]);
            }
        });
    }
}

#[test]
fn short_sends_outrun_a_late_receiver_only_so_far() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            let (message, mut got) = (pattern(3, 4000), vec![0; 4000]);
            let count = if me.rank == 0 { 200 } else { 0 };
            let sends: Vec<_> = (0..count).map(|_| me.submit([send(&message, 1, 0)])).collect();
            if let [first, .., last] = &sends[..] {
                me.wait(first).unwrap();
                me.transport.wait(last, Duration::from_millis(100));
                assert!(last.outcome().is_none());
            }
            me.run(Op::barrier()).unwrap();
            for _ in count..200 {
                me.run(recv(&mut got, Some(0), 0)).unwrap();
                assert!(got == message);
            }
            assert!(sends.iter().all(|work| me.wait(work).is_ok()));
        });
    }
}

#[test]
fn a_receive_from_any_rank_names_its_source() {
    Group::on(&[0, 0, 1, 2]).each(|me| {
        if me.rank > 0 {
            me.run(send(&[me.rank as u32], 0, 3)).unwrap();
            return;
        }
        let mut sources = [0; 3].map(|mut got| {
            let Done { source } = me.run(recv(std::slice::from_mut(&mut got), None, 3)).unwrap();
            assert_eq!(source, Some(got as usize));
            got
        });
        sources.sort();
        assert_eq!(sources, [1, 2, 3]);
    });
}

#[test]
fn an_unmatched_send_holds_up_neither_collectives_nor_other_messages() {
    for hosts in [[0, 0, 0], [0, 1, 2]] {
        Group::on(&hosts).each(|me| {
            let (long, mut got) = (pattern(1, 500_000), vec![0; 500_000]);
            let stuck = (me.rank == 0).then(|| me.submit([send(&long, 1, 1)]));
            match me.rank {
                0 => me.wait(&me.submit([send(&long, 1, 2), send(&long, 2, 2)])),
                _ => me.run(recv(&mut got, Some(0), 2)),
            }
            .unwrap();
            assert!(stuck.iter().all(|work| work.outcome().is_none()));
            me.run(Op::barrier()).unwrap();
            if me.rank == 1 {
                me.run(recv(&mut got, Some(0), 1)).unwrap();
            }
            assert!(stuck.iter().all(|work| work.sleep(TIMEOUT).unwrap().is_ok()));
        });
    }
}

#[test]
fn what_a_rank_sent_arrives_after_it_has_closed() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            for (tag, count) in [(0, 2_000_000), (1, 10), (2, 4000)] {
                let mut got = vec![0; count];
                if me.rank == 0 {
                    me.run(send(&pattern(5, count), 1, tag)).unwrap();
                } else {
                    me.run(recv(&mut got, Some(0), tag)).unwrap();
                    assert!(got == pattern(5, count));
                    std::thread::sleep(Duration::from_millis(50));
                }
            }
            me.transport.close(Duration::ZERO);
        });
    }
}
