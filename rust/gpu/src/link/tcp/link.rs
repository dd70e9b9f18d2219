//! Turns a link's steps into kernels between hosts, and steps of the host's own link.

use super::job::{self, Format, HostSums, Job};
use super::pipes::{Pipes, Traffic, Transfer};
use crate::bootstrap::{Bootstrap, Member, NetworkTopology};
use crate::device::Pooled;
use crate::link::interface::{Convert, Link};
use crate::link::outbox;
use crate::memory::Region;
use crate::sys::{Combine, Event, Step, Stream};
use rsccl_core::schedule::direct::{Exchange, Lossy, Part, Plan, Stage};
use rsccl_core::schedule::{PackedSignature, Span, Topology};
use rsccl_core::{
    Compression, DType, Error, Kind, Op, Rank, ReduceOp, Result, Signature, Symptom, quantized,
};
use rsccl_net::tcp::Direction;
use std::sync::Arc;

const WORKSPACE_BYTES: usize = if cfg!(test) { 1 << 20 } else { 64 << 20 };
/// A rank sends less within its host for a piece than that piece's half of the workspace.
const OUTBOX_BYTES: usize = WORKSPACE_BYTES / 2;

pub struct TcpLink {
    member: Member,
    hosts: Topology,
    compression: Compression,
    pipes: Arc<Pipes>,
    /// Among this host's ranks, if it has several.
    host: Option<Arc<dyn Link>>,
    /// For the sums of a host, if any has several ranks. An outbox follows if `host` is NCCL.
    workspace: Option<Region>,
    /// Work within the host runs here beside that between hosts. It has high priority, since the
    /// call's own stream may have.
    side: (Pooled<Stream>, Pooled<Event>),
}

impl TcpLink {
    pub fn connect(
        bootstrap: &Bootstrap,
        network: &NetworkTopology,
        host: Option<Arc<dyn Link>>,
    ) -> Result<Self> {
        let member @ Member { device, rank, .. } = bootstrap.member;
        let (hosts, pipes) = (network.hosts.clone(), Pipes::new(bootstrap, network)?);
        let has_nccl = host.as_ref().is_some_and(|it| it.nccl_comm().is_some());
        let bytes = WORKSPACE_BYTES + if has_nccl { OUTBOX_BYTES } else { 0 };
        let allocate = || Region::share(&bootstrap.among(&[rank]), bytes)?;
        let workspace = (hosts.widest() > 1).then(allocate).transpose()?;
        let side = (device.stream(true)?, device.event(false)?);
        Ok(Self { member, hosts, compression: network.compression, pipes, host, workspace, side })
    }

    fn job(&self, call: &Signature) -> Job {
        let stamp =
            if call.kind.is_point_to_point() { [0; 3] } else { PackedSignature::of(call).0 };
        let is_plain = self.compression == Compression::Off || call.codec.is_lossy();
        let format = if is_plain { Format::Plain } else { Format::of(call.dtype) };
        Job::new(
            stamp,
            call.dtype,
            format,
            self.compression == Compression::Lossless,
            self.pipes.lanes.collectives,
        )
    }

    /// The collectives among `steps`, which are all of one call.
    fn plan(&self, steps: &[Step]) -> Vec<Stage> {
        let mut plan = Plan::new(&self.hosts, self.workspace());
        let (mut broadcasts, mut reductions) = (Vec::new(), None);
        let elements =
            |addr, count, combine: Combine| Span { addr, len: count * combine.dtype.size() };
        for &step in steps {
            match step {
                Step::AllReduce { from, to, count, combine } => {
                    let [input, output] = [from, to].map(|addr| elements(addr, count, combine));
                    plan.all_reduce(input, output, combine.dtype.size());
                }
                Step::ReduceScatter { from, to, count, combine } => {
                    let output = elements(to, count, combine);
                    let part = |rank| Span { addr: from + rank * output.len, ..output };
                    let whole = elements(from, self.member.size * count, combine);
                    plan.reduce_scatter(part, Some(whole), output, combine.dtype.size());
                }
                Step::Reduce { from, to, count, combine, root } => {
                    let none = || (vec![Span::EMPTY; self.member.size], to, combine);
                    reductions.get_or_insert_with(none).0[root] = elements(from, count, combine);
                }
                Step::AllGather { from, to, bytes: len } => {
                    let part = |root| Part { root, from, to: Span { addr: to + root * len, len } };
                    plan.broadcast(&(0..self.member.size).map(part).collect::<Vec<_>>(), true);
                }
                Step::Broadcast { from, to, bytes, root } if bytes > 0 => {
                    broadcasts.push(Part { root, from, to: Span { addr: to, len: bytes } });
                }
                _ => {}
            }
        }
        if let Some((parts, addr, combine)) = reductions {
            let output = Span { addr, ..parts[self.member.rank] };
            plan.reduce_scatter(|rank| parts[rank], None, output, combine.dtype.size());
        }
        plan.broadcast(&broadcasts, false);
        plan.stages
    }

    fn run(
        &self,
        stream: Stream,
        stages: Vec<Stage>,
        call: &Signature,
        convert: Convert,
    ) -> Result<()> {
        stages.into_iter().try_for_each(|stage| self.run_one(stream, stage, call, convert))
    }

    fn run_one(
        &self,
        stream: Stream,
        stage: Stage,
        call: &Signature,
        convert: Convert,
    ) -> Result<()> {
        let device = self.member.device;
        let sum = |job: HostSums| device.kernels.run(stream, job.kernel(), &job);
        let in_host =
            |steps: &[Step]| self.host.iter().try_for_each(|it| it.launch(stream, steps, call));
        match stage {
            Stage::Copy { from, to } => device.cuda.copy(stream, from, to.addr, to.len),
            Stage::Exchange(exchange) => {
                self.pipes.exchange(stream, &self.job(call), &mut transfers(&exchange))
            }
            Stage::Sum { exchange, own, place, is_partial, output } => {
                let divisor = self.divisor(call);
                let mut job =
                    Job { own: own.addr, place: place as u32, output, divisor, ..self.job(call) };
                job.overwrites_sends = exchange.sends.iter().any(|(_, span)| span.addr == output);
                if is_partial {
                    job.term = DType::F32;
                    job.format = if job.format == Format::Plain { job.format } else { Format::F32 };
                }
                self.pipes.launch(stream, job::EXCHANGE_AND_SUM, &job, &mut transfers(&exchange))
            }
            Stage::HostExchange(exchange) => {
                let mut steps: Vec<_> = transfers(&exchange).into_iter().map(step).collect();
                if let Some(addr) = self.outbox()
                    && device.cuda.capture(stream)?.is_some()
                {
                    outbox::stage(device.cuda, stream, &mut steps, addr)?;
                }
                in_host(&steps)
            }
            Stage::HostBroadcasts(parts) => {
                let step = |Part { root, from, to }| Step::Broadcast {
                    from,
                    to: to.addr,
                    bytes: to.len,
                    root,
                };
                in_host(&parts.into_iter().map(step).collect::<Vec<_>>())
            }
            Stage::HostGathers(gathers) => {
                let step =
                    |(from, Span { addr: to, len: bytes })| Step::AllGather { from, to, bytes };
                in_host(&gathers.into_iter().map(step).collect::<Vec<_>>())
            }
            Stage::HostSums { terms, stride, own, output, step } => {
                let (place, ranks) =
                    (self.hosts.member() as u32, self.hosts.neighbours().len() as u32);
                job::launches(&own, step).try_for_each(|(offset, own)| {
                    let job = HostSums::new(own, call.dtype, output + offset, DType::F32);
                    sum(HostSums { terms: terms + offset, stride, step, place, ranks, ..job })
                })
            }
            Stage::Round { from, to } => {
                let len = to.len / call.dtype.size() * DType::F32.size();
                let own = Span { addr: from.unwrap_or(to.addr), len };
                let job = HostSums::new(&[own], DType::F32, to.addr, call.dtype);
                sum(HostSums { ranks: from.is_some().into(), ..job })
            }
            Stage::Convert(conversion) => convert(&conversion),
            Stage::Beside { network, host } => self.fork(stream, |side| {
                self.run(stream, network, call, convert)?;
                self.run(side, host, call, convert)
            }),
        }
    }

    /// Lends `launch` a stream that runs beside `stream`. The GPU may yet take the two in turn, so
    /// all ranks must launch on them in one order: the network first.
    fn fork(&self, stream: Stream, launch: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        let (cuda, side, event) = (self.member.device.cuda, self.side.0.get(), self.side.1.get());
        let join = |first, then| cuda.record(event, first).and_then(|()| cuda.wait(then, event));
        join(stream, side)?;
        launch(side)?;
        join(side, stream)
    }

    fn workspace(&self) -> Span {
        Span { addr: self.workspace.as_ref().map_or(0, Region::addr), len: WORKSPACE_BYTES }
    }

    fn outbox(&self) -> Option<usize> {
        self.host.as_ref()?.nccl_comm().map(|_| self.workspace().addr + WORKSPACE_BYTES)
    }

    fn divisor(&self, call: &Signature) -> f32 {
        if call.reduce == ReduceOp::Avg { self.member.size as f32 } else { 1.0 }
    }

    /// The sends and receives among `steps`.
    fn transfer(&self, stream: Stream, steps: &[Step], call: &Signature) -> Result<()> {
        let (mut remote, mut local, mut own) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
        for unfolded in steps.iter().flat_map(|step| step.unfold()) {
            let (direction, addr, len, peer, tag) = match unfolded {
                Step::Send { from, bytes, peer, tag } => (Direction::Out, from, bytes, peer, tag),
                Step::Recv { to, bytes, peer, tag } => (Direction::In, to, bytes, peer, tag),
                _ => continue,
            };
            let transfer = Transfer { direction, peer, span: Span { addr, len }, tag };
            match self.neighbour(peer) {
                _ if peer == self.member.rank => own[direction as usize].push(transfer.span),
                Some(peer) => local.push(step(Transfer { peer, ..transfer })),
                None => remote.push(transfer),
            }
        }
        let ([sent, received], cuda) = (own, self.member.device.cuda);
        if !sent.iter().map(|it| it.len).eq(received.iter().map(|it| it.len)) {
            return Err(Error::invalid("a rank's sends to itself do not match its receives"));
        }
        sent.iter()
            .zip(received)
            .try_for_each(|(from, to)| cuda.copy(stream, from.addr, to.addr, to.len))?;

        // Either kind may wait for the other.
        let forks = !local.is_empty() && !remote.is_empty();
        let job = Job { lanes: self.pipes.lanes.transfers as u32, ..self.job(call) };
        let mut launch = |side| {
            self.pipes.exchange(stream, &job, &mut remote)?;
            let mut host = self.host.iter().filter(|_| !local.is_empty());
            host.try_for_each(|it| it.launch(side, &local, call))
        };
        if forks { self.fork(stream, launch) } else { launch(stream) }
    }

    /// The index of `peer` among this host's ranks, if it is one.
    fn neighbour(&self, peer: Rank) -> Option<usize> {
        let (host, member) = self.hosts.place(peer);
        (host == self.hosts.domain()).then_some(member)
    }
}

impl Link for TcpLink {
    fn launch(&self, stream: Stream, steps: &[Step], call: &Signature) -> Result<()> {
        if let [Step::Send { .. } | Step::Recv { .. } | Step::AllToAll { .. }, ..] = steps {
            return self.transfer(stream, steps, call);
        }
        self.run(stream, self.plan(steps), call, &|_| unreachable!("only a codec converts"))
    }

    fn launch_quantized(&self, stream: Stream, op: &Op, convert: Convert) -> Option<Result<()>> {
        let (call, &Op { dtype, keeps_loss, .. }) = (&Signature::of(op), op);
        let format = quantized::Format::of(op.codec).filter(|_| self.workspace.is_some())?;
        let lossy = Lossy { format, dtype, divisor: self.divisor(call), keeps_loss };
        let mut plan = Plan::quantized(&self.hosts, self.workspace(), lossy);
        let [input, output] = [&op.input, &op.output].map(|side| Span::of(side.whole(), dtype));
        let part = |rank| Span::of(op.input.part(rank, self.member.size, dtype), dtype);
        match op.kind {
            Kind::AllReduce => plan.all_reduce(input, output, dtype.size()),
            _ => plan.reduce_scatter(part, None, output, dtype.size()),
        }
        Some(self.run(stream, plan.stages, call, convert))
    }

    /// Pinning memory may wait for the device, which a receive that is under way would hold up.
    fn warm_up(&self, stream: Stream, peers: &[Rank]) -> Result<()> {
        for &peer in peers.iter().filter(|peer| self.neighbour(**peer).is_none()) {
            self.pipes.rings(peer, Direction::Out, Traffic::PointToPoint, 0)?;
            self.pipes.rings(peer, Direction::In, Traffic::PointToPoint, 0)?;
        }
        let local: Vec<_> = peers.iter().filter_map(|peer| self.neighbour(*peer)).collect();
        self.host.iter().filter(|_| !local.is_empty()).try_for_each(|it| it.warm_up(stream, &local))
    }

    fn async_error(&self) -> Option<Symptom> {
        self.pipes.symptom()
    }

    fn cancel(&self) -> Result<()> {
        self.pipes.cancel();
        Ok(())
    }
}

fn transfers(Exchange { sends, receives }: &Exchange) -> Vec<Transfer> {
    let of = |direction| move |&(peer, span)| Transfer { direction, peer, span, tag: 0 };
    sends.iter().map(of(Direction::Out)).chain(receives.iter().map(of(Direction::In))).collect()
}

fn step(Transfer { direction, peer, span: Span { addr, len: bytes }, tag }: Transfer) -> Step {
    match direction {
        Direction::Out => Step::Send { from: addr, bytes, peer, tag },
        Direction::In => Step::Recv { to: addr, bytes, peer, tag },
    }
}
