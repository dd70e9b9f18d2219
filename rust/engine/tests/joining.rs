//! How a Rust program's ranks meet.

use rsccl_engine::{Group, Membership, Options, ReduceOp, Store, TcpStore};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

const HOST: &str = "127.0.0.1";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Serves a store, and gives the way to a new client of it.
fn serve() -> impl Fn() -> TcpStore {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    TcpStore::serve(listener).unwrap();
    move || TcpStore::connect(HOST, port, "", TIMEOUT).unwrap()
}

#[test]
fn survivors_may_list_the_excluded_ranks_in_any_order() {
    rsccl_engine::hint_master(HOST);
    let client = serve();
    let run = |rank: usize| {
        let membership = Membership { name: "g".into(), rank, global_ranks: vec![0, 1, 2, 3] };
        let group =
            Group::join(Arc::new(client()), membership, TIMEOUT, Options::default()).unwrap();
        if let Some(excluded) = [&[2, 3][..], &[3, 2, 3]].get(rank) {
            let (smaller, mut sum) =
                (group.shrink(excluded, TIMEOUT, Options::default()), [rank as f32 + 1.0]);
            smaller.unwrap().all_reduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [3.0]);
        }
    };
    thread::scope(|scope| (0..4).for_each(|rank| _ = scope.spawn(move || run(rank))));
}

#[test]
fn ranks_are_unanimous_only_if_all_of_them_ask() {
    rsccl_engine::hint_master(HOST);
    let client = serve();
    let run = |rank: usize| {
        let membership = Membership { name: "u".into(), rank, global_ranks: vec![0, 1, 2] };
        let group =
            Group::join(Arc::new(client()), membership, TIMEOUT, Options::default()).unwrap();
        for absent in [Some(0), Some(2), None] {
            group.barrier().unwrap();
            if absent != Some(rank) {
                assert_eq!(group.is_unanimous(), Ok(absent.is_none()));
            }
        }
        group.barrier().unwrap();
    };
    thread::scope(|scope| (0..3).for_each(|rank| _ = scope.spawn(move || run(rank))));
}

#[test]
fn one_thread_serves_all_the_clients_of_a_store() {
    let client = serve();
    let (clients, value) = (Vec::from_iter((0..100).map(|_| client())), vec![7; 1 << 20]);
    clients[0].set("key", &value).unwrap();
    assert_eq!(clients[0].get("key"), Ok(Some(value)));
    assert!(clients.iter().all(|client| client.get("other") == Ok(None)));
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    // The other tests have stores too.
    assert!((1..=3).contains(&names.filter(|name| name.trim() == "rsccl-store").count()));
}
