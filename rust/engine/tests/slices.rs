//! The engine as a Rust program uses it, with a thread for each rank.

use rsccl_engine::{ErrorKind, Group, Membership, Options, ReduceOp, Store, TcpStore};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

const HOST: &str = "127.0.0.1";
const TIMEOUT: Duration = Duration::from_secs(60);

fn serve() -> u16 {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    TcpStore::serve(listener).unwrap();
    port
}

fn on_two_ranks(body: impl Fn(&Group) + Sync) {
    rsccl_engine::hint_master(HOST);
    let port = serve();
    let run = |rank| {
        let store = Arc::new(TcpStore::connect(HOST, port, "", TIMEOUT).unwrap());
        let membership = Membership { name: "test".into(), rank, global_ranks: vec![0, 1] };
        body(&Group::join(store, membership, TIMEOUT, Options::default()).unwrap());
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        run(0);
    });
}

#[test]
fn every_call() {
    on_two_ranks(|group| {
        let rank = group.rank();
        let mine = [[1, 2], [11, 12]][rank];
        let [mut sum, mut product, mut copy, mut swapped, mut sent] = [mine; 5];
        let (mut all, mut part) = ([0; 4], [0]);
        group.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
        group.reduce(&mut product, ReduceOp::Product, 1).unwrap();
        group.broadcast(&mut copy, 1).unwrap();
        group.all_gather(&mut all, &mine).unwrap();
        group.reduce_scatter(&mut part, &mine, ReduceOp::Max).unwrap();
        group.all_to_all(&mut swapped, &mine).unwrap();
        if rank == 0 { group.send(&sent, 1) } else { group.recv(&mut sent, 0) }.unwrap();
        group.barrier().unwrap();
        assert_eq!((sum, copy, all, sent), ([12, 14], [11, 12], [1, 2, 11, 12], [1, 2]));
        let expected = [([1, 2], [11], [1, 11]), ([11, 24], [12], [2, 12])];
        assert_eq!((product, part, swapped), expected[rank]);
    });
}

#[test]
fn mistakes_are_errors() {
    on_two_ranks(|group| {
        let refusal = group.all_gather(&mut [0.0_f32; 3], &[0.0]).unwrap_err();
        assert_eq!(refusal.kind, ErrorKind::InvalidArgument);
        let mismatch = group.all_reduce(&mut vec![0_u8; 8 + group.rank()], ReduceOp::Sum);
        assert_eq!(mismatch.unwrap_err().kind, ErrorKind::Mismatch);
    });
}

#[test]
fn the_store_keeps_prefixes_apart_and_outlives_a_stranger() {
    let port = serve();
    let [one, other] = ["a/", "b/"].map(|it| TcpStore::connect(HOST, port, it, TIMEOUT).unwrap());
    one.set("key", b"value").unwrap();
    let mut stranger = TcpStream::connect((HOST, port)).unwrap();
    stranger.write_all(b"hello, who is there?").unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
    assert_eq!((one.get("key"), other.get("key")), (Ok(Some(b"value".into())), Ok(None)));
    one.remove("key").unwrap();
    assert_eq!(one.get("key"), Ok(None));
}

#[test]
fn a_store_that_is_silent_is_named() {
    let silent = TcpListener::bind((HOST, 0)).unwrap();
    let port = silent.local_addr().unwrap().port();
    let error = TcpStore::connect(HOST, port, "", Duration::ZERO).unwrap().get("key").unwrap_err();
    assert_eq!(error.kind, ErrorKind::Store);
    assert!(error.message.contains(&format!("{HOST}:{port}")), "{error}");
}
