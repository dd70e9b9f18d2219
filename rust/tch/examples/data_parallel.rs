//! Trains a small network, with each rank on its share of every batch.
//!
//!     cargo build --example data_parallel
//!     torchrun --nproc-per-node 2 --no-python target/debug/examples/data_parallel
//!
//! Any number of ranks that divides the batch reaches the same loss.

use rsccl_tch::{Communicator, ReduceOp};
use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};

const BATCH: i64 = 240;
const STEPS: usize = 200;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let local_rank: usize = std::env::var("LOCAL_RANK").map_or(Ok(0), |text| text.parse())?;
    let device = if tch::Cuda::is_available() { Device::Cuda(local_rank) } else { Device::Cpu };

    tch::manual_seed(comm.rank() as i64);
    let weights = nn::VarStore::new(device);
    let network = nn::seq()
        .add(nn::linear(weights.root() / "hidden", 4, 32, Default::default()))
        .add_fn(Tensor::tanh)
        .add(nn::linear(weights.root() / "output", 32, 1, Default::default()));
    for mut parameter in weights.trainable_variables() {
        comm.broadcast(&mut parameter, 0)?;
    }

    tch::manual_seed(1234);
    let mut optimizer = nn::Sgd::default().build(&weights, 0.1)?;
    for step in 0..=STEPS {
        let batch = Tensor::randn([BATCH, 4], (Kind::Float, Device::Cpu));
        let inputs = batch.chunk(comm.size() as i64, 0)[comm.rank()].to(device);
        let targets = inputs.sin().sum_dim_intlist(1, true, None);
        let loss = network.forward(&inputs).mse_loss(&targets, Reduction::Mean);
        optimizer.zero_grad();
        loss.backward();
        for parameter in weights.trainable_variables() {
            comm.all_reduce(&mut parameter.grad(), ReduceOp::Avg)?;
        }
        optimizer.step();

        if step % 50 == 0 {
            let mut loss = loss.detach();
            comm.reduce(&mut loss, ReduceOp::Avg, 0)?;
            if comm.rank() == 0 {
                println!("step {step}: loss {:.4}", loss.double_value(&[]));
            }
        }
    }
    Ok(comm.barrier()?)
}
