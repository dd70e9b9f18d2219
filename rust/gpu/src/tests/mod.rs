//! Stream order, timeouts and endings, on a stand-in for the GPU.

mod fake;

use crate::device::Device;
use crate::pace::poll_for;
use crate::{Call, Config, Journal, Mode, Stream, Transport, Work};
use fake::Fake;
use parking_lot::Mutex;
use rsccl_core::*;
use std::sync::Arc;
use std::time::{Duration, Instant};

const CALLER: Stream = Stream(1);
const OTHER: Stream = Stream(2);
const TIMEOUT: Duration = Duration::from_secs(60);

/// Rank 0's store and journal. Rank 0 makes every unique id, so it never reads one.
#[derive(Default)]
struct Surroundings {
    unfinished: Mutex<usize>,
}

impl Store for Surroundings {
    fn set(&self, _: &str, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn get(&self, _: &str) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn remove(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

impl Supervisor for Surroundings {
    fn diagnose(&self, symptom: Symptom) -> Error {
        symptom.into_error()
    }
}

impl Journal for Surroundings {
    fn begin(&self, _: &Op, _: Duration) -> u64 {
        *self.unfinished.lock() += 1;
        0
    }

    fn end(&self, _: u64) {
        *self.unfinished.lock() -= 1;
    }
}

struct Rig {
    caller: Stream,
    gpu: &'static Fake,
    transport: Transport,
    surroundings: Arc<Surroundings>,
}

fn op(kind: Kind, peer: Option<Rank>) -> Op {
    let side = Parts::Whole(Buffer { addr: 4096, count: 4 });
    Op { peer, input: side.clone(), output: side, ..Op::new(kind, DType::F32) }
}

impl Rig {
    fn holding(held: &[&'static str]) -> Self {
        let gpu: &Fake = Box::leak(Box::default());
        gpu.world().held.extend(held);
        let device = Device::new(0, gpu, gpu);
        let roster =
            Roster { id: 1, secret: [0; 32], rank: 0, hosts: vec![0, 1, 2], peer_info: vec![] };
        let surroundings = Arc::<Surroundings>::default();
        let (store, journal) = (surroundings.clone(), surroundings.clone());
        let mut transport = Transport::new(&roster, Config::default(), store, journal);
        transport.open_device = Box::new(move |_| Ok(device));
        Self { caller: CALLER, gpu, transport, surroundings }
    }

    fn call(&self, mode: Mode, timeout: Duration) -> Call<'static> {
        let (scratch, interrupt) = (&|_| Ok(1 << 20), &|| false);
        Call { device: 0, stream: self.caller, mode, timed: false, timeout, scratch, interrupt }
    }

    fn try_submit(&self, op: Op, mode: Mode, timeout: Duration) -> Result<Option<Arc<Work>>> {
        // SAFETY: the stand-in follows no address.
        unsafe { self.transport.submit(&[op], &self.call(mode, timeout)) }
    }

    fn start(&self, kind: Kind, peer: Option<Rank>) -> Arc<Work> {
        self.try_submit(op(kind, peer), Mode::Async, TIMEOUT).unwrap().unwrap()
    }

    fn all_reduce(&self) {
        assert!(
            self.try_submit(op(Kind::AllReduce, None), Mode::Inline, TIMEOUT).unwrap().is_none()
        );
    }

    fn release(&self, name: &str) {
        self.gpu.world().held.remove(name);
    }

    fn ran(&self) -> Vec<&'static str> {
        self.gpu.world().ran.clone()
    }
}

#[test]
fn an_async_call_runs_between_its_producer_and_its_consumer_and_beside_the_rest() {
    let rig = Rig::holding(&["produce", "all_reduce"]);
    rig.gpu.world().kernel(CALLER, "produce");
    let work = rig.start(Kind::AllReduce, None);
    rig.gpu.world().kernel(CALLER, "unrelated");
    work.order_before(OTHER, &|| false).unwrap();
    rig.gpu.world().kernel(OTHER, "consume");

    rig.release("all_reduce");
    assert!(rig.ran().is_empty());
    rig.gpu.world().held = ["all_reduce"].into();
    assert_eq!((rig.ran(), work.poll()), (vec!["produce", "unrelated"], None));
    rig.release("all_reduce");
    assert_eq!(rig.ran(), ["produce", "unrelated", "all_reduce", "consume"]);
    assert_eq!(work.poll(), Some(&Ok(Done::default())));
}

#[test]
fn scattered_parts_are_filled_from_scratch_space_after_the_call() {
    let rig = Rig::holding(&[]);
    let parts = (1..4).map(|part| Buffer { addr: part << 16, count: 4 }).collect();
    let gather = Op { output: Parts::PerRank(parts), ..op(Kind::AllGather, None) };
    rig.try_submit(gather, Mode::Inline, TIMEOUT).unwrap();
    assert_eq!(rig.ran(), ["all_gather", "copy", "copy", "copy"]);
}

#[test]
fn the_watchdog_ends_work_that_nobody_polls_and_events_are_reused() {
    let rig = Rig::holding(&[]);
    for _ in 0..100 {
        rig.all_reduce();
        let work = rig.start(Kind::AllReduce, None);
        assert_eq!(rig.transport.check(Instant::now()), None);
        assert!(work.completion().outcome().is_some());
    }
    assert_eq!(*rig.surroundings.unfinished.lock(), 0);
    assert_eq!(rig.gpu.world().events_made, 4);
}

#[test]
fn a_timeout_runs_from_when_the_call_is_the_oldest() {
    let (rig, start) = (Rig::holding(&["produce", "all_reduce"]), Instant::now());
    rig.all_reduce();
    rig.gpu.world().kernel(CALLER, "produce");
    rig.all_reduce();
    assert_eq!(rig.transport.check(start), None);
    rig.release("all_reduce");
    assert_eq!(rig.transport.check(start + TIMEOUT / 2), None);
    assert_eq!(rig.transport.check(start + TIMEOUT), None);
    let symptom = rig.transport.check(start + TIMEOUT * 3 / 2).unwrap();
    assert!(symptom.into_error().message.starts_with("all_reduce(4 x float32, SUM) timed out"));
}

#[test]
fn an_error_of_nccl_counts_only_while_work_is_in_flight() {
    let rig = Rig::holding(&[]);
    rig.all_reduce();
    let lost = Symptom::LinkLost { peer: None, detail: "closed".into() };
    rig.gpu.world().nccl_error = Some(lost.clone());
    assert_eq!(rig.transport.check(Instant::now()), None);
    rig.gpu.world().held.insert("all_reduce");
    rig.all_reduce();
    assert_eq!(rig.transport.check(Instant::now()), Some(lost));
}

#[test]
fn aborted_work_fails_once_its_kernel_has_left_and_earlier_work_stands() {
    let rig = Rig::holding(&[]);
    let finished = rig.start(Kind::AllReduce, None);
    rig.gpu.world().held.insert("all_reduce");
    let stuck = rig.start(Kind::AllReduce, None);
    let error = Error::new(ErrorKind::PeerLost, "rank 2 died");

    assert!(rig.transport.fail(&error));
    assert_eq!(stuck.poll(), None);
    rig.transport.abort();
    assert_eq!(stuck.order_before(CALLER, &|| false), Err(error.clone()));
    assert_eq!(finished.order_before(CALLER, &|| false), Ok(()));
    let later = rig.try_submit(op(Kind::AllReduce, None), Mode::Inline, TIMEOUT);
    assert_eq!(later.err(), Some(error));
}

#[test]
fn a_communicator_is_freed_once_and_only_after_a_blocked_call_has_left_it() {
    // The first blocks the caller's thread, and the second the one that connects a pair.
    for (kind, peer) in [(Kind::AllReduce, None), (Kind::Send, Some(1))] {
        let rig = Rig::holding(&["launch"]);
        std::thread::scope(|scope| {
            scope.spawn(|| drop(rig.try_submit(op(kind, peer), Mode::Async, TIMEOUT)));
            assert!(poll_for(TIMEOUT, || rig.gpu.world().launching == 1));
            rig.transport.fail(&Error::new(ErrorKind::Mismatch, "ranks disagree"));
            rig.transport.abort();
        });
        assert!(poll_for(TIMEOUT, || !rig.gpu.world().aborted.is_empty()), "{kind:?}");
        assert!(!poll_for(Duration::from_millis(100), || rig.gpu.world().aborted.len() > 1));
    }
}

#[test]
fn a_connection_that_never_comes_times_out_and_is_freed_if_it_comes_late() {
    let rig = Rig::holding(&["connect"]);
    let soon = Duration::from_millis(10);
    let error = rig.try_submit(op(Kind::AllReduce, None), Mode::Inline, soon).err().unwrap();
    assert_eq!(error.kind, ErrorKind::Timeout);
    assert!(!rig.transport.fail(&error));
    rig.transport.abort();
    rig.release("connect");
    assert!(poll_for(TIMEOUT, || rig.gpu.world().aborted.len() == 1));
}

#[test]
fn pairs_connect_in_the_background_and_do_not_hold_each_other_up() {
    let rig = Rig::holding(&["connect", "recv", "produce"]);
    let received = rig.start(Kind::Recv, Some(1));
    rig.gpu.world().kernel(CALLER, "produce");
    let sent = rig.start(Kind::Send, Some(2));
    assert_eq!((received.poll(), sent.poll()), (None, None));
    rig.release("connect");
    sent.order_before(OTHER, &|| false).unwrap();
    assert!(rig.ran().is_empty());
    rig.release("produce");
    assert_eq!((rig.ran(), received.poll()), (vec!["produce", "send"], None));
}

#[test]
fn closing_waits_out_only_what_a_stream_relies_on() {
    let rig = Rig::holding(&["all_reduce"]);
    let work = rig.start(Kind::AllReduce, None);
    assert!(!rig.transport.settle(Duration::ZERO, true, &|| unreachable!()));
    work.order_before(CALLER, &|| false).unwrap();
    let release_late = || {
        rig.release("all_reduce");
        false
    };
    assert!(rig.transport.settle(Duration::ZERO, true, &release_late));
}

#[test]
fn only_a_replay_that_stays_times_out_and_its_graph_delays_the_destroy() {
    let (rig, start) = (Rig::holding(&[]), Instant::now());
    rig.all_reduce();
    rig.gpu.world().is_capturing = true;
    rig.all_reduce();
    rig.gpu.world().is_capturing = false;

    // The watchdog finds a replay running every time, but never the same one.
    for round in 0..3 {
        rig.release("all_reduce");
        rig.gpu.world().held.insert("all_reduce");
        rig.gpu.world().replay(CALLER);
        drop(rig.gpu.world());
        assert_eq!(rig.transport.check(start + TIMEOUT * round), None);
    }
    assert!(matches!(rig.transport.check(start + TIMEOUT * 3), Some(Symptom::Stalled { .. })));

    rig.transport.destroy();
    assert!(rig.gpu.world().destroyed.is_empty());
    rig.gpu.world().graph_tokens.clear();
    assert!(poll_for(TIMEOUT, || rig.gpu.world().destroyed.len() == 1));
}

#[test]
fn an_event_of_a_capture_returns_to_the_pool_only_with_its_graph() {
    for (mode, held) in [(Mode::Inline, 0), (Mode::InlineWithWork, 1), (Mode::Async, 1)] {
        let rig = Rig::holding(&[]);
        let device = (rig.transport.open_device)(0).unwrap();
        let captured_in_pool = || {
            let events: Vec<_> = (0..10).map(|_| device.event(false).unwrap()).collect();
            events.iter().filter(|event| rig.gpu.world().captured.contains(&event.get())).count()
        };
        rig.all_reduce();
        rig.gpu.world().is_capturing = true;
        drop(rig.try_submit(op(Kind::AllReduce, None), mode, TIMEOUT).unwrap());
        assert_eq!(captured_in_pool(), 0, "{mode:?}");
        rig.gpu.world().graph_tokens.clear();
        assert_eq!(captured_in_pool(), held, "{mode:?}");
    }
}

#[test]
fn a_barrier_refuses_a_capture_and_adds_nothing_to_it() {
    let rig = Rig::holding(&[]);
    rig.gpu.world().is_capturing = true;
    let error = rig.transport.drain(&rig.call(Mode::Inline, TIMEOUT)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unsupported);
    assert!(rig.gpu.world().captured.is_empty());
}

#[test]
fn calls_on_the_default_stream_share_an_event_but_never_a_later_calls_wait() {
    let rig = Rig { caller: Stream::DEFAULT, ..Rig::holding(&["recv"]) };
    (0..100).for_each(|_| rig.all_reduce());
    assert!(rig.gpu.world().events_made < 10);
    rig.start(Kind::Recv, Some(1)).order_before(Stream::DEFAULT, &|| false).unwrap();
    assert_eq!(rig.transport.check(Instant::now()), None);
    assert_eq!(*rig.surroundings.unfinished.lock(), 1);
}

#[test]
fn the_last_call_on_the_default_stream_ends_or_times_out_by_itself() {
    let (rig, start) = (Rig { caller: Stream::DEFAULT, ..Rig::holding(&[]) }, Instant::now());
    rig.all_reduce();
    let has_ended =
        || rig.transport.check(start).is_none() && *rig.surroundings.unfinished.lock() == 0;
    assert!(poll_for(TIMEOUT, has_ended));
    rig.gpu.world().held.insert("all_reduce");
    rig.all_reduce();
    assert_eq!(rig.transport.check(start), None);
    assert!(rig.transport.check(start + TIMEOUT).is_some());
}
