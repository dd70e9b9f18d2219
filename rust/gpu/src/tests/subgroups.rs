//! Several groups in the same processes, and large ones.

use super::collectives::two_sums;
use super::fixture::*;
use rsccl_core::*;
use std::time::Duration;

#[test]
fn subgroups_split_their_parents_communicator_where_it_has_one() {
    for layout in LAYOUTS {
        let job = Job::new(layout, 5);
        let members = [[3, 0], [1, 4]];
        let children = members.map(|ranks| job.subgroup(&ranks));
        job.each(|me| {
            let child = (0..2).find_map(|color| {
                let rank = members[color].iter().position(|rank| *rank == me.rank)?;
                Some((&*children[color].ranks[rank].transport, color as i32))
            });
            me.transport.split(child, 0, TIMEOUT, &|| false).unwrap();
        });
        let has_nccl = matches!(layout, Layout::Hosts | Layout::Gpus);
        assert_eq!(job.gpu.paused().comms_split, if has_nccl { 4 } else { 0 });
        for group in [&children[0], &children[1], &job] {
            assert_eq!(two_sums(group, true), Ok(()), "{layout:?}");
        }
    }
}

#[test]
fn a_split_that_a_rank_never_joins_times_out() {
    let job = Job::new(Layout::Gpus, 2);
    two_sums(&job, false).unwrap();
    let (me, soon) = (&job.ranks[0], Duration::from_millis(20));
    let error = me.transport.split(None, 0, soon, &|| false).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Timeout);
    me.transport.fail(&error);
    me.transport.abort();
}

#[test]
fn a_large_group_spreads_nccls_meeting_over_several_roots() {
    let job = Job::new(Layout::Hosts, 130);
    job.each(|me| me.transport.prepare(0, TIMEOUT, &|| false).unwrap());
    let world = job.gpu.paused();
    assert_eq!((world.comms_made, world.most_roots), (130, 2));
}

#[test]
fn on_a_shared_gpu_only_the_jobs_first_group_waits_with_many_blocks() {
    let sum = |job: &Job| {
        let before = job.ranks[0].ran().len();
        job.each(|me| me.run(sum_by("broadcast_sum", me.buffer(4096))));
        job.finish().unwrap();
        let lanes = job.ranks[0].transport.channels.all()[0].peer_link().unwrap().lanes;
        (lanes, job.ranks[0].ran()[before..].contains(&"await_peers"))
    };
    let job = Job::new(Layout::Mps, 2);
    let (second, third) = (job.subgroup(&[0, 1]), job.subgroup(&[0, 1]));
    assert_eq!([&job, &second, &third].map(sum), [(12, false), (6, true), (3, true)]);
    // Ranks 2 and 3 may be waiting in a group of their own.
    assert_eq!(sum(&Job::new(Layout::Mps, 4).subgroup(&[0, 1])), (4, true));
    let apart = Job::new(Layout::Gpus, 4);
    assert_eq!([&apart.subgroup(&[0, 1]), &apart].map(sum), [(12, false); 2]);
}
