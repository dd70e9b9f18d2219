//! No refused call reaches NVSHMEM. The stand-in is PE 0 of 2, and PE 1 is across the network.

use super::*;
use std::cell::{Cell, RefCell};

const STREAM: Stream = Stream(7);
const ROOM: usize = 4096;

thread_local! {
    static STATUS: Cell<Status> = const { Cell::new(Status::NOT_INITIALIZED) };
    static STATUS_AFTER_INIT: Cell<Status> = const { Cell::new(Status::INITIALIZED) };
    static NEXT: Cell<usize> = const { Cell::new(ROOM) };
    static CALLS: RefCell<Vec<String>> = RefCell::default();
}

macro_rules! stand_in {
    (($($arg:ident: $type:ty),*) -> $result:ty = $value:expr) => {{
        extern "C" fn function($($arg: $type),*) -> $result { $value }
        function
    }};
}

fn note(call: String) {
    CALLS.with_borrow_mut(|calls| calls.push(call));
}

fn library() -> Library {
    type Attributes = *mut sys::InitAttributes;
    Library(Api {
        version: stand_in!((_a: *mut i32, _b: *mut i32, _c: *mut i32) -> () = ()),
        status: stand_in!(() -> Status = STATUS.get()),
        unique_id: stand_in!((_id: *mut UniqueId) -> i32 = 1),
        set_id: stand_in!((_pe: i32, _n: i32, _id: *const UniqueId, _a: Attributes) -> i32 = 0),
        init: stand_in!((_flags: u32, _a: Attributes) -> i32 = {
            STATUS.set(STATUS_AFTER_INIT.get());
            0
        }),
        finalize: stand_in!(() -> () = note("finalize".into())),
        my_pe: stand_in!(() -> i32 = 0),
        n_pes: stand_in!(() -> i32 = 2),
        malloc: stand_in!((bytes: usize) -> usize =
            if bytes > ROOM { 0 } else { NEXT.replace(NEXT.get() + bytes) }),
        free: stand_in!((addr: usize) -> () = note(format!("free {addr}"))),
        peer_address: stand_in!((addr: usize, pe: i32) -> usize = if pe == 0 { addr } else { 0 }),
        all_to_all: stand_in!((_team: i32, to: usize, from: usize, n: usize, _s: usize) -> i32 = {
            note(format!("all_to_all {n} from {from} to {to}"));
            0
        }),
        put: stand_in!((to: usize, from: usize, n: usize, pe: i32, _s: usize) -> () =
            note(format!("put {n} from {from} to {to} on {pe}"))),
        get: stand_in!((to: usize, from: usize, n: usize, pe: i32, _s: usize) -> () =
            note(format!("get {n} from {from} on {pe} to {to}"))),
        signal: stand_in!((_a: usize, _v: u64, _op: i32, _pe: i32, _s: usize) -> () =
            note("signal".into())),
        wait_signal: stand_in!((_a: usize, _c: i32, _v: u64, _s: usize) -> () = note("wait".into())),
        quiet: stand_in!((_s: usize) -> () = note("quiet".into())),
        barrier: stand_in!((_s: usize) -> () = note("barrier".into())),
    })
}

/// It has two allocations, side by side: 4096..4160 and 4160..4224.
fn heap(status: Status) -> Heap {
    STATUS_AFTER_INIT.set(status);
    let mut heap = library().start([0; 128], 0, 2).unwrap();
    assert_eq!([heap.allocate(64), heap.allocate(64)], [Ok(Some(4096)), Ok(Some(4160))]);
    heap
}

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("the call was accepted").message;
    assert!(message.contains(words), "{message}");
    assert_eq!(CALLS.take(), [""; 0]);
}

#[test]
fn sound_calls_arrive_in_order() {
    let mut heap = heap(Status::FULL_SHARING);
    heap.all_to_all(4096..4160, 4160..4224, STREAM).unwrap();
    // SAFETY: the stand-in follows no address.
    unsafe {
        heap.put(4100..4104, 8..12, 0, STREAM).unwrap();
        heap.get(4100..4104, 4220..4224, 1, STREAM).unwrap();
        heap.put(0..0, 0..0, 1, STREAM).unwrap();
        heap.signal(4216, 1, false, 1, STREAM).unwrap();
        heap.free(4160).unwrap();
        heap.finalize().unwrap();
    }
    let expected = [
        "barrier",
        "all_to_all 32 from 4160 to 4096",
        "put 4 from 8 to 4100 on 0",
        "get 4 from 4220 on 1 to 4100",
        "quiet",
        "signal",
        "free 4160",
        "free 4096",
        "finalize",
    ];
    assert_eq!(CALLS.take(), expected);
}

#[test]
fn bad_calls_are_refused() {
    let mut heap = heap(Status::INITIALIZED);
    assert_eq!(heap.allocate(ROOM + 1), Ok(None));
    refused(heap.all_to_all(4096..4160, 0..64, STREAM), "input is not in the symmetric heap");
    refused(heap.all_to_all(4150..4170, 4200..4220, STREAM), "output is not in");
    refused(heap.all_to_all(4096..4112, 4104..4120, STREAM), "overlaps");
    refused(heap.all_to_all(4096..4099, 4160..4163, STREAM), "does not divide");
    refused(heap.all_to_all(4096..4100, 4160..4168, STREAM), "4 and 8 bytes");
    refused(heap.signal(4100, 1, true, 0, STREAM), "not aligned");
    refused(heap.wait_signal(4224, 1, STREAM), "flag is not in");
    // SAFETY: the stand-in follows no address.
    unsafe {
        refused(heap.put(4096..4100, 0..4, 2, STREAM), "no PE 2");
        refused(heap.get(0..4, 4096..4100, -1, STREAM), "no PE -1");
        refused(heap.put(4096..4100, 0..4, 1, STREAM), "over the network: the source");
        refused(heap.free(4100), "no allocation");
        heap.free(4096).unwrap();
        CALLS.take();
        refused(heap.free(4096), "no allocation");
        refused(heap.get(0..4, 4096..4100, 0, STREAM), "source is not in");
    }
}

#[test]
fn a_gpu_shared_without_mps_takes_only_some_calls() {
    let mut heap = heap(Status::LIMITED_SHARING);
    refused(heap.all_to_all(4096..4160, 4160..4224, STREAM), "only under MPS");
    refused(heap.wait_signal(4096, 1, STREAM), "only under MPS");
    heap.barrier(STREAM).unwrap();
    assert_eq!(CALLS.take(), ["barrier"]);
}

#[test]
fn a_failed_start_is_an_error() {
    refused(Library::load_named("libnvshmem_absent.so"), "libnvshmem_absent.so did not load");
    refused(library().unique_id(), "could not make an id");
    STATUS_AFTER_INIT.set(Status::BOOTSTRAPPED);
    refused(library().start([0; 128], 0, 2), "could not start");
    refused(library().start([0; 128], 1, 2), "already, as PE 0 of 2");
}
