//! `Work::order_before` is safe, so it must take any number for a stream.

use rsccl_engine::{
    Buffer, Call, DType, Group, Kind, Membership, Operation, Options, Parts, Place, Stream,
    TcpStore, Work,
};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

const HOST: &str = "127.0.0.1";
const TIMEOUT: Duration = Duration::from_secs(60);
/// The driver would follow it as a pointer.
const NO_STREAM: Stream = Stream(0xbad0);

fn join(port: u16, rank: usize, size: usize) -> Group {
    let store = Arc::new(TcpStore::connect(HOST, port, "", TIMEOUT).unwrap());
    let membership = Membership { name: "test".into(), rank, global_ranks: (0..size).collect() };
    Group::join(store, membership, TIMEOUT, Options::default()).unwrap()
}

fn serve() -> u16 {
    rsccl_engine::hint_master(HOST);
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    TcpStore::serve(listener).unwrap();
    port
}

/// # Safety
/// `addr` holds one `i32` in `place` until the work has finished.
unsafe fn start_sum(group: &Group, place: Place, addr: usize) -> Work {
    let whole = Parts::Whole(Buffer { addr, count: 1 });
    let op = Operation::new(Kind::AllReduce, DType::I32);
    let op = Operation { input: whole.clone(), output: whole, ..op };
    let scratch = &|_| unreachable!("a sum in place needs none");
    let call = Call { place, is_async: true, wants_work: false, timeout: None, scratch };
    // SAFETY: the conditions are the same.
    unsafe { group.enqueue(&mut [op], &call) }.unwrap().unwrap()
}

#[test]
fn it_holds_the_thread_for_work_on_the_cpu() {
    let port = serve();
    let run = |rank: usize| {
        let (group, mut value) = (join(port, rank, 2), rank as i32 + 1);
        std::thread::sleep(Duration::from_millis(100) * rank as u32);
        // SAFETY: the value outlives the work.
        let work = unsafe { start_sum(&group, Place::Host, &raw mut value as usize) };
        work.order_before(NO_STREAM).unwrap();
        assert!(work.poll().is_some());
        assert_eq!(value, 3);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0);
    });
}

#[test]
#[ignore = "needs a GPU, and NCCL on the library path"]
fn it_never_gives_the_driver_a_stream_that_nobody_has_vouched_for() {
    let (group, addr) = (join(serve(), 0, 1), rsccl_engine::allocate(0, 4).unwrap());
    let place = Place::Gpu { device: 0, stream: Stream(0) };
    for _ in 0..100 {
        // SAFETY: the memory is never freed.
        let work = unsafe { start_sum(&group, place, addr) };
        work.order_before(Stream(0)).unwrap();
        work.order_before(NO_STREAM).unwrap();
        assert!(work.poll().is_some_and(Result::is_ok));
    }
}
