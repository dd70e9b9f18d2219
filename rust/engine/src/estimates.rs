//! How long operations would take, found without running them or asking another rank.

use crate::group::Group;
use crate::submit::Place;
use rsccl_core::{Kind, Op, Result};
use std::time::Duration;

/// A kind of CPU link, roughly as `docs/benchmarks.md` finds it.
struct Speed {
    seconds_per_round: f64,
    bytes_per_second: f64,
}

const SHARED_MEMORY: Speed = Speed { seconds_per_round: 1e-6, bytes_per_second: 5e9 };
const TCP: Speed = Speed { seconds_per_round: 15e-6, bytes_per_second: 1.4e9 };

impl Group {
    /// The time that `ops` would take. On a GPU it is NCCL's own estimate, so there is none unless
    /// the group is connected through NCCL. On the CPU it comes from a model with fixed speeds.
    pub fn estimate(&self, ops: &mut [Op], place: Place) -> Result<Option<Duration>> {
        let epoch = self.usable_epoch()?;
        let (rank, size) = (epoch.membership.rank, epoch.membership.global_ranks.len());
        ops.iter_mut().try_for_each(|op| op.validate(rank, size))?;
        if let Place::Gpu { device, stream } = place {
            return epoch.gpu.estimate(ops, device, stream);
        }
        let speed = if epoch.spans_hosts { TCP } else { SHARED_MEMORY };
        Ok(Some(Duration::from_secs_f64(ops.iter().map(|op| speed.seconds(op, size)).sum())))
    }
}

impl Speed {
    fn seconds(&self, op: &Op, size: usize) -> f64 {
        let [input, output] =
            [&op.input, &op.output].map(|it| (it.count() * op.dtype.size()) as f64);
        let (others, rounds) = ((size - 1) as f64, size.next_power_of_two().ilog2());
        // What the busiest rank sends or receives.
        let (rounds, bytes) = match op.kind {
            Kind::Send | Kind::Recv => (1, input.max(output)),
            Kind::Broadcast | Kind::Reduce => (rounds, input.max(output) * others.min(1.0)),
            Kind::Gather => (rounds, input * others),
            Kind::Scatter => (rounds, output * others),
            Kind::AllReduce => (rounds, 2.0 * input * others / size as f64),
            _ => (rounds, input.max(output) * others / size as f64),
        };
        f64::from(rounds) * self.seconds_per_round + bytes / self.bytes_per_second
    }
}
