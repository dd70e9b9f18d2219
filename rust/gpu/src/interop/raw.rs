//! NCCL communicators that belong to no group, for callers that drive NCCL themselves.

use crate::device::{Device, Devices, poll_until};
use crate::sys::{Combine, Comm, Libnccl, Nccl, NcclConfig, Step, Stream};
use rsccl_core::{DType, Error, ErrorKind, Factor, Interrupt, Rank, ReduceOp, Result};
use rsccl_nccl_sys::UniqueId;
use std::sync::mpsc::{Receiver, SendError, sync_channel};
use std::time::Duration;

/// A new id. This process serves the meeting of the ranks that are given it.
pub fn unique_id() -> Result<[u8; 128]> {
    Ok(Libnccl::get()?.unique_id()?.0)
}

/// A call to NCCL on a thread of its own, because NCCL has no way to give up.
struct Background<T>(Receiver<Result<T>>);

impl<T: Send + 'static> Background<T> {
    /// `undo` gets a result that came after the caller had stopped waiting.
    fn start(
        device: &'static Device,
        call: impl FnOnce() -> Result<T> + Send + 'static,
        undo: impl FnOnce(T) + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = sync_channel(0);
        let reporter = sender.clone();
        let run = move || {
            let entered = device.enter_in_background();
            let result = entered.as_ref().map_err(Error::clone).and_then(|_| call());
            if let Err(SendError(Ok(late))) = sender.send(result) {
                undo(late);
            }
        };
        let on_panic = move |error| drop(reporter.send(Err(error)));
        rsccl_os::thread::spawn("nccl", run, on_panic).map(|_| Self(receiver))
    }

    fn finish(self, what: &str, timeout: Duration, interrupt: Interrupt) -> Result<T> {
        let mut result = None;
        poll_until(timeout, interrupt, || {
            result = self.0.try_recv().ok();
            result.is_some()
        })?;
        let late = format!("{what} timed out after {timeout:.1?}; every rank must take part");
        result.unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, late)))
    }
}

/// An `ncclComm_t`. Only [`destroy`](Self::destroy) frees it, since kernels that nobody here knows
/// of may be using it.
pub struct RawComm {
    device: &'static Device,
    comm: Comm,
}

impl RawComm {
    /// Returns once all `size` ranks have called it with `id`.
    pub fn create(
        id: [u8; 128],
        (rank, size): (Rank, usize),
        device: i32,
        timeout: Duration,
        interrupt: Interrupt,
    ) -> Result<Self> {
        Self::begin(id, rank, size, device)?.finish(
            "making an NCCL communicator",
            timeout,
            interrupt,
        )
    }

    fn begin(id: [u8; 128], rank: Rank, size: usize, device: i32) -> Result<Background<Self>> {
        if rank >= size {
            return Err(Error::invalid(format_args!("there is no rank {rank} among {size}")));
        }
        let device = Devices::of_process().open(device)?;
        let connect = move || {
            let comm = device.nccl.connect(&[UniqueId(id)], rank, size, &NcclConfig::default())?;
            Ok(Self { device, comm })
        };
        Background::start(device, connect, move |late| drop(device.nccl.abort(late.comm)))
    }

    /// The `ncclComm_t` itself.
    pub fn address(&self) -> usize {
        self.comm.0
    }

    /// Waits for the communicator's work, and frees it. That goes on even after a timeout.
    pub fn destroy(self, timeout: Duration, interrupt: Interrupt) -> Result<()> {
        destroy_all(vec![self], timeout, interrupt)
    }
}

/// Side by side, because each may wait for the others.
fn destroy_all(comms: Vec<RawComm>, timeout: Duration, interrupt: Interrupt) -> Result<()> {
    let start = |RawComm { device, comm }| {
        Background::start(device, move || device.nccl.destroy(comm), drop)
    };
    let calls = comms.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let finish =
        |call: Background<()>| call.finish("destroying an NCCL communicator", timeout, interrupt);
    calls.into_iter().try_for_each(finish)
}

/// A buffer of one of a [`Clique`]'s members, and the stream that orders its use.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// The position of its device in the clique.
    pub member: Rank,
    /// Where the buffer starts.
    pub addr: usize,
    /// A stream of that device.
    pub stream: Stream,
}

/// A communicator for each of several devices of this process, driven by one thread.
pub struct Clique(Vec<RawComm>);

impl Clique {
    /// Connects `devices`, which become the members in that order.
    pub fn create(devices: &[i32], timeout: Duration, interrupt: Interrupt) -> Result<Self> {
        let id = unique_id()?;
        let begin = |(rank, &device)| RawComm::begin(id, rank, devices.len(), device);
        let calls = devices.iter().enumerate().map(begin).collect::<Result<Vec<_>>>()?;
        let finish = |call: Background<_>| call.finish("connecting devices", timeout, interrupt);
        calls.into_iter().map(finish).collect::<Result<_>>().map(Self)
    }

    /// Copies `bytes` from one member to another.
    ///
    /// # Safety
    /// Each port has `bytes` on its member's device until its stream has passed the call.
    pub unsafe fn transfer(&mut self, from: Port, to: Port, bytes: usize) -> Result<()> {
        let send = Step::Send { from: from.addr, bytes, peer: to.member, tag: 0 };
        self.launch(&[
            (from, send),
            (to, Step::Recv { to: to.addr, bytes, peer: from.member, tag: 0 }),
        ])
    }

    /// In place, with a port for each member.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer).
    pub unsafe fn broadcast(&mut self, ports: &[Port], bytes: usize, root: Rank) -> Result<()> {
        self.launch_on_all(ports, |addr| Step::Broadcast { from: addr, to: addr, bytes, root })
    }

    /// In place, with a port for each member. Says whether NCCL can sum `dtype`, and so did.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer), with `count` elements.
    pub unsafe fn sum(&mut self, ports: &[Port], count: usize, dtype: DType) -> Result<bool> {
        use DType::*;
        if !matches!(dtype, F16 | BF16 | F32 | F64 | I32 | I64) {
            return Ok(false);
        }
        let combine = Combine { dtype, reduce: ReduceOp::Sum, factor: Factor::Host(1.0) };
        self.launch_on_all(ports, |addr| Step::AllReduce { from: addr, to: addr, count, combine })?;
        Ok(true)
    }

    /// Waits for the communicators' work, and frees them.
    pub fn destroy(self, timeout: Duration, interrupt: Interrupt) -> Result<()> {
        destroy_all(self.0, timeout, interrupt)
    }

    fn launch_on_all(&mut self, ports: &[Port], step: impl Fn(usize) -> Step) -> Result<()> {
        if !ports.iter().map(|port| port.member).eq(0..self.0.len()) {
            return Err(Error::invalid("a collective needs a buffer on each device, in order"));
        }
        self.launch(&ports.iter().map(|port| (*port, step(port.addr))).collect::<Vec<_>>())
    }

    fn launch(&mut self, steps: &[(Port, Step)]) -> Result<()> {
        if steps.iter().any(|(port, _)| port.member >= self.0.len()) {
            return Err(Error::invalid("a device is not in the group"));
        }
        // NCCL visits each device and returns to the current one, so there must be one.
        let _entered = self.0[steps[0].0.member].device.enter()?;
        Libnccl::get()?.grouped(|| {
            steps.iter().try_for_each(|(port, step)| {
                let RawComm { device, comm } = self.0[port.member];
                device.nccl.launch(comm, port.stream, &[*step])
            })
        })
    }
}
