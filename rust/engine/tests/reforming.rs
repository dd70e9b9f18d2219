//! Groups that change their members. The ranks are threads, so the Python tests do the killing.

use rsccl_engine::*;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

const HOST: &str = "127.0.0.1";
const TIMEOUT: Duration = Duration::from_secs(30);

fn unformed(size: usize) -> (Vec<Group>, Vec<Handle>) {
    hint_master(HOST);
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    TcpStore::serve(listener).unwrap();
    let store = Arc::new(TcpStore::connect(HOST, port, "", TIMEOUT).unwrap());
    let group = |rank| Group::unformed(store.clone(), "g".into(), rank, TIMEOUT, Config::default());
    let groups: Vec<_> = (0..size).map(|rank| group(rank).unwrap()).collect();
    let handles =
        groups.iter().map(|it| it.handle().unwrap().to_string().parse().unwrap()).collect();
    (groups, handles)
}

#[test]
fn a_group_takes_other_members_again_and_again() {
    let (groups, handles) = unformed(5);
    assert!(groups[0].barrier().unwrap_err().message.contains("has no members yet"));
    let first = groups[0].membership();
    let lists: [&[usize]; 5] = [&[0, 1, 2], &[4, 3, 2, 1, 0], &[3], &[1, 3], &[2, 0, 4, 1, 3]];
    for (id, list) in (0..).zip(lists.iter().cycle().take(20)) {
        let members: Vec<_> = list.iter().map(|it| handles[*it].clone()).collect();
        let run = |rank: usize| {
            let (group, mut all) = (&groups[list[rank]], vec![0; list.len()]);
            if id % 3 == 0 {
                group.abort();
            }
            group.reform(&Reform::new(id, &members)).unwrap();
            group.all_gather(&mut all, &[list[rank] as u64]).unwrap();
            assert_eq!((group.rank(), all), (rank, list.iter().map(|it| *it as u64).collect()));
        };
        thread::scope(|scope| (0..list.len()).for_each(|rank| _ = scope.spawn(move || run(rank))));
    }
    assert_eq!(first.global_ranks, [0]);
}

#[test]
fn an_abort_ends_the_wait_and_a_late_member_is_told() {
    let (groups, handles) = unformed(2);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| groups[0].reform(&Reform::new(1, &handles)));
        while !waiting.is_finished() {
            groups[0].abort();
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(waiting.join().unwrap().unwrap_err().kind, ErrorKind::Aborted);
    });
    let late = groups[1].reform(&Reform::new(1, &handles)).unwrap_err();
    assert_eq!(late.message, "group g: rank 0 aborted the group");
}
