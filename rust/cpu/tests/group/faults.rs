use crate::fixture::*;
use rsccl_core::{DType, Error, ErrorKind, Kind, Op, Rank, ReduceOp, Roster, Symptom};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

const SHORT: Duration = Duration::from_millis(100);

/// Every rank must fail with a mismatch that says `message`.
fn check_mismatch(message: &str, op: impl Fn(Rank, &mut [u32]) -> Op + Sync) {
    for hosts in PAIRS {
        let outcomes = Group::on(hosts).each(|me| me.run(op(me.rank, &mut vec![1; 400_000])));
        assert_eq!(outcomes, vec![Err(Error::new(ErrorKind::Mismatch, message)); 2]);
    }
}

#[test]
fn ranks_that_would_choose_different_algorithms_both_fail() {
    check_mismatch(
        "ranks disagree: rank 0 called all_reduce(2 x uint32, SUM), \
         but rank 1 called all_reduce(400000 x uint32, SUM)",
        |rank, values| in_place(Kind::AllReduce, DType::U32, &mut values[..[2, 400_000][rank]]),
    );
    check_mismatch(
        "ranks disagree: rank 0 called barrier(), \
         but rank 1 called all_reduce(400000 x float32, MAX)",
        |rank, values| match rank {
            0 => Op::barrier(),
            _ => Op { reduce: ReduceOp::Max, ..in_place(Kind::AllReduce, DType::F32, values) },
        },
    );
}

#[test]
fn two_roots_that_would_only_send_both_fail() {
    check_mismatch(
        "ranks disagree: rank 0 called broadcast(1 x uint32, root 0), \
         but rank 1 called broadcast(1 x uint32, root 1)",
        |rank, values| Op {
            peer: Some(rank),
            ..in_place(Kind::Broadcast, DType::U32, &mut values[..1])
        },
    );
}

#[test]
fn a_part_of_the_wrong_size_fails_its_sender_too() {
    check_mismatch(
        "ranks disagree about the sizes in scatter(uint32, root 0): rank 0 sends 2 elements to \
         rank 1, but rank 1 expects 3 from rank 0",
        |rank, values| Op {
            peer: Some(0),
            input: rsccl_core::Parts::Whole(buffer(&values[..4])),
            ..in_place(Kind::Scatter, DType::U32, &mut values[4..6 + rank])
        },
    );
}

#[test]
fn a_send_and_a_receive_of_different_sizes_both_fail() {
    check_mismatch(
        "ranks disagree: rank 0 called send(400000 x uint32, to rank 1, tag 4), \
         but rank 1 called recv(5 x uint32, from any rank, tag 4)",
        |rank, values| if rank == 0 { send(values, 1, 4) } else { recv(&mut values[..5], None, 4) },
    );
}

#[test]
fn a_timeout_names_who_is_awaited_and_later_calls_fail_alike() {
    for hosts in PAIRS {
        for op in [Op::barrier(), recv(&mut [], Some(1), 0)] {
            let group = Group::on(hosts);
            let error = group.members[0].run_within(SHORT, op).unwrap_err();
            assert!(error.message.ends_with("after 100.0ms waiting for rank 1"), "{error}");
            assert_eq!(group.members[0].run(Op::barrier()), Err(error));
            assert_eq!(group.supervisor.symptoms.lock().unwrap().len(), 1);
        }
    }
}

#[test]
fn a_queued_collective_gets_its_whole_timeout() {
    Group::on(&[0, 0]).each(|me| {
        let first = (me.rank == 0).then(|| me.submit([Op::barrier()]));
        if first.is_none() {
            std::thread::sleep(15 * SHORT);
            me.run(Op::barrier()).unwrap();
        }
        me.run_within(10 * SHORT, Op::barrier()).unwrap();
    });
}

#[test]
fn an_abort_ends_all_work_and_its_buffers_are_left_alone() {
    for hosts in PAIRS {
        let group = Group::on(hosts);
        let [first, second] = &group.members[..] else { unreachable!() };
        let (mut sum, mut got, error) = ([1u32; 4], [1; 4], Error::new(ErrorKind::Aborted, "stop"));
        let receive = first.submit([recv(&mut got, Some(1), 0)]);
        let blocking = in_place(Kind::AllReduce, DType::U32, &mut sum);
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| first.run(blocking));
            std::thread::sleep(SHORT);
            let queued = first.submit([Op::barrier()]);
            first.transport.abort(error.clone());
            assert!(
                [queued, receive].iter().all(|work| work.outcome() == Some(&Err(error.clone())))
            );
            assert_eq!(blocked.join().unwrap(), Err(error.clone()));
        });
        second.run(send(&[9; 4], 0, 0)).unwrap();
        let _ = second.run_within(SHORT, in_place(Kind::AllReduce, DType::U32, &mut [9; 4]));
        assert_eq!(std::hint::black_box((sum, got)), ([1; 4], [1; 4]));
    }
}

#[test]
fn an_interrupt_fails_the_group() {
    for op in [Op::barrier(), recv(&mut [], Some(1), 0)] {
        let group = Group::on(&[0, 0]);
        // SAFETY: the operations have no buffers.
        let outcome = unsafe { group.members[0].transport.run(&[op], TIMEOUT, Some(&|| true)) };
        assert_eq!(outcome, Err(Error::interrupted()));
        assert_eq!(
            *group.supervisor.symptoms.lock().unwrap(),
            [Symptom::Known(Error::interrupted())]
        );
    }
}

#[test]
fn an_interrupt_may_make_calls_and_they_follow_the_whole_batch() {
    for hosts in PAIRS {
        let asked = std::sync::Barrier::new(2);
        Group::on(hosts).each(|me| {
            let (mut sums, once) = ([[1u32; 3]; 2], std::sync::Once::new());
            let batch = sums.each_mut().map(|sum| in_place(Kind::AllReduce, DType::U32, sum));
            let interrupt = || {
                once.call_once(|| _ = (asked.wait(), me.run(Op::barrier()).unwrap()));
                false
            };
            if me.rank == 0 {
                // SAFETY: the sums outlive the call.
                unsafe { me.transport.run(&batch, TIMEOUT, Some(&interrupt)) }.unwrap();
            } else {
                asked.wait();
                batch.into_iter().chain([Op::barrier()]).for_each(|op| _ = me.run(op).unwrap());
            }
            assert_eq!(std::hint::black_box(sums), [[2; 3]; 2]);
        });
    }
}

#[test]
fn a_panic_on_the_worker_fails_the_group() {
    let group = Group::on(&[0, 0]);
    let [first, second] = &group.members[..] else { unreachable!() };
    first.submit([Op::barrier()]).on_finish(|_| panic!("on purpose"));
    let next = first.submit([Op::barrier()]);
    let _ = second.run(Op::barrier());
    let error = next.sleep(TIMEOUT).unwrap().clone().unwrap_err();
    assert_eq!(error.message, "a bug in rsccl: the thread rsccl-cpu panicked: on purpose");
}

#[test]
fn closing_gives_pending_work_its_grace_and_no_more() {
    for hosts in PAIRS {
        Group::on(hosts).each(|me| {
            let matched = me.submit([Op::barrier()]);
            let unmatched = (me.rank == 0).then(|| me.submit([recv(&mut [], None, 0)]));
            me.transport.close(10 * SHORT);
            assert!(matched.outcome().unwrap().is_ok());
            let last = unmatched.map_or_else(|| me.run(Op::barrier()), |work| me.wait(&work));
            assert_eq!(last.unwrap_err().kind, ErrorKind::Aborted);
        });
    }
}

#[test]
fn a_closed_link_is_a_fault_only_for_work_that_needs_it() {
    let group = Group::on(&[0, 1, 2]);
    let [first, second, third] = &group.members[..] else { unreachable!() };
    group.each(|me| me.run(Op::barrier()).unwrap());
    second.run(send(&[1], 0, 0)).unwrap();
    second.transport.close(TIMEOUT);
    let waiting = first.submit([recv(&mut [], None, 1)]);
    std::thread::sleep(SHORT);
    third.run(send(&[], 0, 1)).unwrap();
    first.wait(&waiting).unwrap();
    first.run(recv(&mut [0], Some(1), 0)).unwrap();

    let error = first.run(Op::barrier()).unwrap_err();
    assert_eq!(error.message, "lost the link to rank 1: it closed the connection");
}

#[test]
fn stray_connections_disturb_nothing() {
    let group = Group::on(&[0, 1]);
    let routes = group.members[1].transport.describe();
    let address = routes.split_once("TCP from ").unwrap().1.split_once(',').unwrap().0;
    let call = |bytes: &[u8]| {
        let mut stray = TcpStream::connect(address).unwrap();
        stray.set_read_timeout(Some(TIMEOUT)).unwrap();
        stray.write_all(bytes).unwrap();
        stray
    };
    let mut silent: Vec<_> = (0..100).map(|_| call(b"rsccl")).collect();
    drop(call(b""));
    let mut noisy = [call(&[0xff; 500]), call(&[b"rsccl\0\r\n".as_slice(), &[0; 500]].concat())];

    group.each(|me| {
        let mut values = [me.rank as u32 + 1; 9];
        me.run(in_place(Kind::AllReduce, DType::U32, &mut values)).unwrap();
        assert_eq!(values, [3; 9]);
    });
    for stray in noisy.iter_mut().chain(&mut silent[..1]) {
        let answer = stray.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(answer, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{answer:?}");
    }
}

#[test]
fn a_rank_without_the_secret_gets_no_link() {
    let endpoints = [endpoint(None), endpoint(None)];
    let roster = roster(&[0, 1], &endpoints);
    let [outsider, _member] = [0, 1].map({
        let mut endpoints = endpoints.into_iter();
        move |rank| {
            let roster = Roster { rank, secret: [rank as u8; 32], ..roster.clone() };
            let supervisor = Arc::new(FakeSupervisor::default());
            let transport =
                endpoints.next().unwrap().connect(&roster, supervisor, TIMEOUT, &|| false);
            Member { rank, size: 2, transport: Arc::new(transport.unwrap()) }
        }
    });
    let error = outsider.run(send(&[1], 1, 0)).unwrap_err();
    assert!(error.message.ends_with("does not belong to this job"), "{error}");
}

#[test]
fn set_up_names_a_rank_that_is_late_gone_or_of_another_version() {
    let refusal = |timeout, change: fn(&mut Roster, &mut Vec<rsccl_cpu::Endpoint>)| {
        let mut endpoints = vec![endpoint(None), endpoint(None)];
        let mut roster = roster(&[0, 0], &endpoints);
        change(&mut roster, &mut endpoints);
        let supervisor = Arc::new(FakeSupervisor::default());
        endpoints.remove(0).connect(&roster, supervisor, timeout, &|| false).err().unwrap().message
    };
    assert_eq!(refusal(SHORT, |_, _| {}), "rank 1 did not share its memory in 100.0ms");
    assert_eq!(
        refusal(TIMEOUT, |_, all| all.truncate(1)),
        "rank 1 left while the group was being set up"
    );
    assert!(
        refusal(TIMEOUT, |roster, _| roster.peer_info[1][1] = b'9')
            .starts_with("rank 1 runs rsccl 9.")
    );
}
