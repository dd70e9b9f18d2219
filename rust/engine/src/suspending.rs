//! Giving a group's GPU and pinned memory back while it is idle.

use crate::epoch::{Epoch, Hold};
use crate::group::Group;
use crate::process::interrupted;
use rsccl_core::{Buffer, DType, Error, ErrorKind, Kind, Op, Parts, ReduceOp, Result};
use rsccl_core::{Supervisor, Symptom};
use rsccl_gpu::MemoryUse;

/// The places at which the ranks wait for each other.
#[derive(Clone, Copy)]
enum Stage {
    Idle = 1,
    Released,
    Restored,
    Reconnected,
}

impl Group {
    /// Waits for the group's work, and frees the GPU and pinned memory of its links. Calls are then
    /// refused until [`resume`](Self::resume). All ranks call it. It does nothing a second time.
    pub fn suspend(&self) -> Result<()> {
        let (_changing, epoch) = (self.begin_change()?, self.epoch());
        if epoch.is_held(Hold::Suspended) {
            return epoch.check_usable();
        }
        epoch.check_ready()?;
        epoch.set_hold(Hold::Suspended);
        // A peer's last call may still have a channel made here, so this rank waits once more.
        for _ in 0..2 {
            epoch.gpu.wait_until_idle(self.timeout(), &interrupted)?;
            epoch.meet_at(Stage::Idle, true)?;
        }
        if let waiting @ 1.. = epoch.unreceived_sends()? {
            epoch.set_hold(Hold::None);
            return Err(Error::invalid(format_args!(
                "group {} cannot be suspended, because {waiting} of its CUDA sends would be lost: \
                 receive them first",
                epoch.membership.name
            )));
        }
        epoch.or_fail(epoch.gpu.release_memory())?;
        epoch.meet_at(Stage::Released, true).map(drop)
    }

    /// Takes the memory again, at the addresses that it had. All ranks call it. If one lacks the
    /// memory, the group stays suspended on all, and they can try again.
    pub fn resume(&self) -> Result<()> {
        let (_changing, epoch) = (self.begin_change()?, self.epoch());
        if !epoch.is_held(Hold::Suspended) {
            return epoch.check_ready();
        }
        epoch.check_usable()?;
        let restored = epoch.gpu.restore_memory();
        if let Some(rank) = epoch.meet_at(Stage::Restored, restored.is_ok())? {
            epoch.or_fail(epoch.gpu.undo_restore())?;
            epoch.meet_at(Stage::Released, true)?;
            let cause = restored.err().map_or("its own error says why".into(), |it| it.message);
            return Err(Error::unsupported(format_args!(
                "group {} stays suspended, because rank {rank} could not take its memory again: \
                 {cause}",
                epoch.membership.name
            )));
        }
        epoch.or_fail(epoch.gpu.reconnect_memory())?;
        epoch.meet_at(Stage::Reconnected, true)?;
        epoch.set_hold(Hold::None);
        Ok(())
    }

    /// Whether the group is between [`suspend`](Self::suspend) and [`resume`](Self::resume).
    pub fn is_suspended(&self) -> bool {
        self.epoch().is_held(Hold::Suspended)
    }

    /// What the group holds on this rank while it is not suspended.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let epoch = self.epoch();
        epoch.check_usable().and_then(|()| epoch.gpu.memory_use())
    }
}

impl Epoch {
    /// Waits for all ranks, and gives one that is not well, if any.
    fn meet_at(&self, stage: Stage, is_well: bool) -> Result<Option<i64>> {
        let unwell = if is_well { -1 } else { self.membership.rank as i64 };
        let values = self.reduce([stage as i64, -(stage as i64), unwell], ReduceOp::Max)?;
        if values[0] != -values[1] {
            let message = "its ranks did not all call suspend(), or all call resume()";
            self.or_fail(Err(Error::new(ErrorKind::Mismatch, message)))?;
        }
        Ok(Some(values[2]).filter(|rank| *rank >= 0))
    }

    /// A short send ends once it is in the link's memory. It gives 0 where they cannot be counted.
    fn unreceived_sends(&self) -> Result<i64> {
        let own = self.gpu.send_surplus().map_or([0, 1], |surplus| [surplus, 0]);
        let [surplus, uncounted] = self.reduce(own, ReduceOp::Sum)?;
        Ok(if uncounted == 0 { surplus } else { 0 })
    }

    fn reduce<const N: usize>(&self, mut values: [i64; N], reduce: ReduceOp) -> Result<[i64; N]> {
        let whole = Parts::Whole(Buffer { addr: values.as_mut_ptr() as usize, count: N });
        let op = Op { reduce, ..Op::new(Kind::AllReduce, DType::I64) };
        let op = Op { input: whole.clone(), output: whole, ..op };
        // SAFETY: the values outlive the call, which blocks.
        unsafe { self.run_on_cpu(&[op], self.lasting.timeouts.current()) }?;
        Ok(values)
    }

    fn or_fail(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error| self.member.diagnose(Symptom::Known(error)))
    }
}
