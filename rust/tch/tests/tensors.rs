//! Two ranks, each a thread, against values worked out by hand.

use rsccl_engine::{Membership, TcpStore};
use rsccl_tch::{Communicator, ErrorKind, Group, Options, ReduceOp};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use tch::{Device, Kind, Tensor};

fn on_two_ranks(body: fn(Communicator)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, timeout) = (listener.local_addr().unwrap().port(), Duration::from_secs(60));
    TcpStore::serve(listener).unwrap();
    rsccl_engine::hint_master("127.0.0.1");
    let threads = [0, 1].map(|rank| {
        std::thread::spawn(move || {
            let store = TcpStore::connect("127.0.0.1", port, "", timeout).unwrap();
            let membership = Membership { name: "tensors".into(), rank, global_ranks: vec![0, 1] };
            body(
                Group::join(Arc::new(store), membership, timeout, Options::default())
                    .unwrap()
                    .into(),
            );
        })
    });
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

fn values(tensor: &Tensor) -> Vec<i64> {
    tensor.to_kind(Kind::Int64).flatten(0, -1).try_into().unwrap()
}

#[test]
fn every_call() {
    on_two_ranks(|comm| {
        let rank = comm.rank();
        let mine = || Tensor::from_slice(&[[1, 2], [11, 12]][rank]).to_kind(Kind::BFloat16);
        let after = |count, call: &dyn Fn(&mut Tensor) -> rsccl_tch::Result<()>| {
            let mut tensor = mine().repeat([2]).narrow(0, 0, count);
            call(&mut tensor).unwrap();
            values(&tensor)
        };
        assert_eq!(after(2, &|it| comm.all_reduce(it, ReduceOp::Avg)), [6, 7]);
        assert_eq!(after(2, &|it| comm.reduce(it, ReduceOp::Sum, 1)), [[1, 2], [12, 14]][rank]);
        assert_eq!(after(2, &|it| comm.broadcast(it, 1)), [11, 12]);
        assert_eq!(after(4, &|it| comm.all_gather(it, &mine())), [1, 2, 11, 12]);
        assert_eq!(
            after(4, &|it| comm.gather(it, &mine(), 1)),
            [[1, 2, 1, 2], [1, 2, 11, 12]][rank]
        );
        assert_eq!(after(1, &|it| comm.scatter(it, &mine(), 0)), [[1], [2]][rank]);
        assert_eq!(
            after(1, &|it| comm.reduce_scatter(it, &mine(), ReduceOp::Max)),
            [[11], [12]][rank]
        );
        assert_eq!(
            after(2, &|it| comm.all_to_all(it, &it.shallow_clone())),
            [[1, 11], [2, 12]][rank]
        );
        assert_eq!(
            after(2, &|it| if rank == 0 { comm.send(it, 1) } else { comm.recv(it, 0) }),
            [1, 2]
        );
        comm.barrier().unwrap();
    });
}

#[test]
fn views_are_reduced_and_bad_tensors_refused() {
    on_two_ranks(|comm| {
        let whole = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0]).set_requires_grad(true);
        comm.all_reduce(&mut whole.slice(0, 0, 4, 2), ReduceOp::Sum).unwrap();
        assert_eq!(values(&whole), [2, 2, 6, 4]);

        let mut integers = Tensor::zeros([8], (Kind::Int, Device::Cpu));
        let refusals = [
            comm.all_reduce(&mut Tensor::from(1).expand([4], false), ReduceOp::Sum),
            comm.all_reduce(&mut Tensor::new(), ReduceOp::Sum),
            comm.all_gather(&mut integers, &whole),
        ];
        assert_eq!(refusals.map(|it| it.unwrap_err().kind), [ErrorKind::InvalidArgument; 3]);
    });
}
