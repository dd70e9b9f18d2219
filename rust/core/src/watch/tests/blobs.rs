use super::world::{State, World};
use crate::watch::Blob;

fn blob(byte: u8) -> Blob {
    Blob { key: "k".into(), bytes: vec![byte] }
}

#[test]
fn every_pair_trades_blobs_in_order_over_the_links_that_it_had() {
    let mut world = World::new(37);
    let links = |world: &World| world.nodes.iter().map(|it| it.monitor.links().count()).max();
    let before = links(&world);
    for from in 0..37 {
        for (to, byte) in (0..37).filter(|&to| to != from).flat_map(|to| [(to, 1), (to, 2)]) {
            world.drive(from, |it, local| it.send_blob(to, blob(byte), local));
        }
    }
    world.pass(6);
    for (rank, node) in world.nodes.iter().enumerate() {
        for from in (0..37).filter(|&from| from != rank) {
            let theirs = node.blobs.iter().filter(|(sender, _)| *sender == from);
            assert_eq!(Vec::from_iter(theirs.map(|(_, it)| it.bytes[0])), [1, 2]);
        }
    }
    assert_eq!(links(&world), before);
}

#[test]
fn a_blob_arrives_once_whichever_other_rank_stops_or_leaves() {
    for (other, stops) in (1..32).filter(|&it| it != 11).flat_map(|it| [(it, true), (it, false)]) {
        let mut world = World::new(32);
        world.drive(0, |it, local| it.send_blob(11, blob(7), local));
        world.drive(0, |it, _| it.broadcast_blob(blob(8)));
        match stops {
            true => world.states[other] = State::Stopped,
            false => world.leave(other),
        }
        world.pass(1500);
        for rank in world.running().into_iter().skip(1) {
            let mut bytes = Vec::from_iter(world.nodes[rank].blobs.iter().map(|it| it.1.bytes[0]));
            bytes.sort_unstable();
            assert_eq!(bytes, if rank == 11 { vec![7, 8] } else { vec![8] }, "without {other}");
        }
    }
}
