use crate::fixture::*;
use rsccl_core::{Compression, DType, Kind, Op, Parts};
use rsccl_cpu::{Config, Endpoint};

/// Bits that shrink as 16-bit floats and as float32, with a stretch of noise and an odd tail.
fn values(seed: usize, count: usize) -> Vec<u32> {
    let tame =
        |(index, bits)| if index / 40_000 == 1 { bits } else { bits & 0x83ff_83ff | 0x3800_3800 };
    pattern(seed, count).into_iter().enumerate().map(tame).collect()
}

/// Every rank's outputs of every operation.
fn outputs(hosts: &[u32], compression: Compression, dtype: DType) -> Vec<Vec<Vec<u32>>> {
    rsccl_net::hint_master("127.0.0.1");
    let endpoint = |_| Endpoint::bind(&Config { compression, ..Config::default() }).unwrap();
    Group::of(hosts, hosts.iter().map(endpoint).collect()).each(|me| {
        let (part, next) = (34_001, (me.rank + 1) % me.size);
        let input = values(me.rank, part * me.size);
        let whole = |mut buffer: rsccl_core::Buffer| {
            buffer.count *= 4 / dtype.size();
            Parts::Whole(buffer)
        };
        let run = |&kind: &Kind| {
            let len = |is_part| if is_part { part } else { input.len() };
            let mut output = vec![0; len(matches!(kind, Kind::ReduceScatter | Kind::Scatter))];
            let input =
                whole(buffer(&input[..len(matches!(kind, Kind::AllGather | Kind::Gather))]));
            let op = Op { input, output: whole(buffer_mut(&mut output)), ..Op::new(kind, dtype) };
            let ops = match kind {
                Kind::Send => vec![
                    Op { peer: Some(next), ..op.clone() },
                    Op { kind: Kind::Recv, peer: None, ..op },
                ],
                _ => vec![Op { peer: kind.is_rooted().then_some(0), ..op }],
            };
            me.wait(&me.submit(ops)).unwrap();
            output
        };
        Kind::ALL.iter().filter(|it| !matches!(it, Kind::Barrier | Kind::Recv)).map(run).collect()
    })
}

#[test]
fn every_operation_gives_the_same_bits_with_and_without() {
    for (hosts, dtype) in
        [(&[0, 1][..], DType::F32), (&[0, 1, 2], DType::F16), (&[0, 0, 1], DType::BF16)]
    {
        let plain = outputs(hosts, Compression::Off, dtype);
        for mode in [Compression::Lossless, Compression::Auto] {
            assert!(outputs(hosts, mode, dtype) == plain, "{mode} {dtype} on {hosts:?}");
        }
    }
}
