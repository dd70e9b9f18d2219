//! The queues of the peer link, and the launches that run programs on them. Their kernels' side is
//! `kernels/ports.cuh`.

use super::one_step::{OneStep, Share, WARPS};
use super::program::{self, Geometry, PACKED_CHUNK_BYTES, PORTS, Program, TAKE, Transfer};
use super::watch::Watch;
use crate::bootstrap::{Bootstrap, Member, MemoryKind};
use crate::device::{Kernel, Module, Source};
use crate::memory::{Addresses, Region};
use crate::sys::{Grid, Stream};
use rsccl_core::{DType, Error, MOST_PEERS, Rank, Result, Signature};
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub static SOURCE: Source = Source {
    name: "transfers",
    files: &[
        include_str!("../../kernels/ptx.cuh"),
        include_str!("../../kernels/waiting.cuh"),
        include_str!("../../kernels/arithmetic.cuh"),
        include_str!("../../kernels/ports.cuh"),
        include_str!("../../kernels/pieces.cuh"),
        include_str!("../../kernels/transfers.cu"),
        include_str!("../../kernels/one_step.cu"),
    ],
    takes: program::has_dtype,
};

/// These follow `kernels/ports.cuh` and `kernels/transfers.cu`.
const SLOTS: usize = 4;
const FLAGS_BYTES: usize = 1024;
const STATE_BYTES: usize = 128;
const COUNTERS_BYTES: usize = 3 * 4 * PORTS;
const FEW_TRANSFERS: usize = 16;
const MOST_TRANSFERS: usize = 96;
const WARP: Grid = Grid { blocks: 1, threads: 32 };
pub const ENTRIES: [&CStr; 6] = [
    c"transfer",
    c"transfer_batch",
    c"transfer_packets",
    c"transfer_slots",
    c"await_transfers",
    c"meet",
];

/// Copy engines need large pieces, however few lanes there are.
const LEAST_STAGING_BYTES: usize = 16 << 20;

/// As `Queues` in `kernels/ports.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Layout {
    memory: Addresses,
    state: usize,
    watch: Watch,
    packets_at: u32,
    slots_at: u32,
    slot_bytes: u32,
    lanes: u32,
    rank: u32,
}

/// As `Program` there.
#[repr(C)]
struct Header {
    layout: Layout,
    count: u32,
    awaited: u32,
    awaits_all: bool,
    first: [u8; PORTS],
    counts: [u8; PORTS],
}

#[repr(C)]
struct Launch<const CAPACITY: usize> {
    header: Header,
    transfers: [MaybeUninit<Transfer>; CAPACITY],
}

/// As `OneStep` in `kernels/one_step.cu`.
#[repr(C)]
struct SharedOut(Launch<FEW_TRANSFERS>, [Share; WARPS]);

#[repr(C)]
struct Meeting {
    layout: Layout,
    peers: u32,
    sent: [u32; MOST_PEERS],
    expected: [u32; MOST_PEERS],
}

/// A launch that is being filled.
#[derive(Clone, Copy, Default)]
struct Run<'a> {
    transfers: &'a [Transfer],
    dtype: Option<DType>,
    /// How many belong to its first operation, if that is a collective.
    collective: Option<usize>,
    /// How many of its operations are collectives.
    collectives: u8,
}

pub struct Queues {
    member: Member,
    pub geometry: Geometry,
    region: Region,
    state: Region,
    packets_at: usize,
    slots_at: usize,
    /// The slots of all lanes together.
    pub staging_bytes: usize,
    /// The types whose kernels are loaded, a bit each.
    loaded: AtomicU32,
}

impl Queues {
    /// The errors are those of [`Region::share`].
    pub fn share(
        bootstrap: &Bootstrap,
        memory: MemoryKind,
        geometry: Geometry,
    ) -> Result<Result<Self>> {
        let (member, Geometry { lanes, slot_bytes, .. }) = (bootstrap.member, geometry);
        let slots = lanes * member.size * SLOTS;
        let packets_at = (lanes * FLAGS_BYTES).next_multiple_of(PACKED_CHUNK_BYTES);
        let slots_at = packets_at + slots * 2 * PACKED_CHUNK_BYTES;
        let least = if member.peer.is_some() { 0 } else { LEAST_STAGING_BYTES };
        let staging_bytes = (slots * slot_bytes).max(least);
        let state =
            Region::share(&bootstrap.among(&[member.rank]), STATE_BYTES + lanes * COUNTERS_BYTES)??;
        let loaded = AtomicU32::default();
        let queues = Region::share_in(bootstrap, memory, slots_at + staging_bytes)?.map(|region| {
            Self { member, geometry, region, state, packets_at, slots_at, staging_bytes, loaded }
        });
        // A pair's link may be made at any time, so its kernels are loaded now too.
        for ranks in [member.size, 2].into_iter().filter(|_| queues.is_ok()) {
            load(&member, Module { source: &SOURCE, dtype: DType::F32, ranks })?;
        }
        Ok(queues)
    }

    /// Where `rank`'s slots are. Between two [meetings](Self::meet) of all ranks, no queue uses them.
    pub fn staging(&self, rank: Rank) -> usize {
        self.region.addresses[rank] + self.slots_at
    }

    /// Signals each of the peers and waits for it. Each comes with the stamp to send and to expect.
    pub fn meet(
        &self,
        stream: Stream,
        watch: Watch,
        peers: impl Iterator<Item = (Rank, u32, u32)>,
    ) -> Result<()> {
        let (layout, none) = (self.layout(watch), [0; MOST_PEERS]);
        let mut meeting = Meeting { layout, peers: 0, sent: none, expected: none };
        for (peer, sent, expected) in peers {
            meeting.peers |= 1 << peer;
            (meeting.sent[peer], meeting.expected[peer]) = (sent, expected);
        }
        self.member.device.kernels.run(stream, self.kernel(c"meet", None, WARP), &meeting)
    }

    /// One launch, unless the program is very long or reduces several types.
    pub fn run(&self, stream: Stream, watch: Watch, program: &mut Program) -> Result<()> {
        if let Some(op) = program.unmet.first() {
            let call = Signature::of(op);
            return Err(Error::invalid(format_args!(
                "{call} is with this rank itself, and its batch has no other end for it"
            )));
        }
        if program.transfers.len() > MOST_TRANSFERS {
            program.take_turns();
        }
        let Program { transfers, parts, .. } = program;
        let (mut start, mut end, mut run) = (0, 0, Run::default());
        for part in &*parts {
            let changes_type = run.dtype.zip(part.reduced).is_some_and(|(old, new)| old != new);
            if changes_type || part.end - start > MOST_TRANSFERS {
                self.launch(stream, watch, Run { transfers: &transfers[start..end], ..run })?;
                (start, run) = (end, Run::default());
            }
            if start == end {
                run.collective = (!part.is_point_to_point).then_some(part.end - start);
            }
            if !part.is_point_to_point {
                transfers[end..part.end].iter_mut().for_each(|it| it.follow(run.collectives));
                run.collectives += 1;
            }
            (end, run.dtype) = (part.end, run.dtype.or(part.reduced));
        }
        self.launch(stream, watch, Run { transfers: &transfers[start..], ..run })
    }

    fn launch(&self, stream: Stream, watch: Watch, run: Run) -> Result<()> {
        let Some(chunks) = run.transfers.iter().map(Transfer::chunks).max() else { return Ok(()) };
        let lanes = self.geometry.lanes;
        let kernel = |entry, warps| {
            let grid = Grid { blocks: chunks.min(lanes), threads: warps * WARP.threads };
            self.kernel(entry, run.dtype, grid)
        };
        let kernels = &self.member.device.kernels;
        if run.transfers.len() > FEW_TRANSFERS {
            let launch = self.prepare::<MOST_TRANSFERS>(stream, watch, run)?;
            return kernels.run(stream, kernel(c"transfer_batch", WARPS), &launch);
        }
        let launch = self.prepare::<FEW_TRANSFERS>(stream, watch, run)?;
        // Each of its warps polls, and reads of one word in host memory take turns.
        let one_step = || OneStep::of(run.transfers, lanes, self.member.size);
        match self.geometry.is_cached.then(one_step).flatten() {
            Some(OneStep { entry, shares, warps }) => {
                kernels.run(stream, kernel(entry, warps), &SharedOut(launch, shares))
            }
            None => kernels.run(stream, kernel(c"transfer", WARPS), &launch),
        }
    }

    /// Gives the kernel's argument, and enqueues the gate before it if it has one.
    fn prepare<const CAPACITY: usize>(
        &self,
        stream: Stream,
        watch: Watch,
        run: Run,
    ) -> Result<Launch<CAPACITY>> {
        let (layout, count, none) = (self.layout(watch), run.transfers.len() as u32, [0; PORTS]);
        let header =
            Header { layout, count, awaited: 0, awaits_all: false, first: none, counts: none };
        let mut launch = Launch { header, transfers: [MaybeUninit::uninit(); CAPACITY] };
        for (index, transfer) in run.transfers.iter().enumerate().rev() {
            launch.transfers[index].write(*transfer);
            for port in ports(transfer.ports) {
                launch.header.first[port] = index as u8;
                launch.header.counts[port] += 1;
            }
        }
        launch.header.counts[TAKE + self.member.rank] = run.collectives;
        let module = self.module(run.dtype);
        let dtype = 1 << module.dtype as u32;
        if self.loaded.load(Relaxed) & dtype == 0 {
            load(&self.member, module)?;
            self.loaded.fetch_or(dtype, Relaxed);
        }
        if run.transfers.iter().any(Transfer::is_gated) {
            self.choose_awaited(run, &mut launch.header);
            let gate = self.kernel(c"await_transfers", None, WARP);
            self.member.device.kernels.run(stream, gate, &launch.header)?;
        }
        Ok(launch)
    }

    /// The gate may wait only for what the launch could not get anywhere without. A peer announces
    /// only gated transfers, and a send that fits the slots needs no receiver yet.
    fn choose_awaited(&self, run: Run, header: &mut Header) {
        let mut can_start = false;
        for port in ports(run.transfers.iter().fold(0, |all, it| all | it.ports)) {
            let index = usize::from(header.first[port]);
            let transfer = &run.transfers[index];
            let fits = port < TAKE && transfer.chunks() <= self.geometry.lanes * SLOTS;
            let is_needed = transfer.is_gated()
                && port % MOST_PEERS != self.member.rank
                && run.collective.map_or(!fits, |first| index < first);
            header.awaited |= u32::from(is_needed) << port;
            can_start |= !is_needed;
        }
        header.awaits_all = run.collective.is_some();
        if can_start && !header.awaits_all {
            header.awaited = 0;
        }
    }

    fn layout(&self, watch: Watch) -> Layout {
        Layout {
            memory: self.region.addresses,
            state: self.state.addr(),
            watch,
            packets_at: self.packets_at as u32,
            slots_at: self.slots_at as u32,
            slot_bytes: self.geometry.slot_bytes as u32,
            lanes: self.geometry.lanes as u32,
            rank: self.member.rank as u32,
        }
    }

    fn module(&self, reduced: Option<DType>) -> Module {
        Module { source: &SOURCE, dtype: reduced.unwrap_or(DType::F32), ranks: self.member.size }
    }

    fn kernel(&self, entry: &'static CStr, reduced: Option<DType>, grid: Grid) -> Kernel {
        Kernel { module: self.module(reduced), entry, grid }
    }
}

/// Loading waits for the device, which must not be waiting for a peer by then. So a type's first
/// call loads the kernels for all its later ones.
fn load(member: &Member, module: Module) -> Result<()> {
    let load = |entry| member.device.kernels.load(Kernel { module, entry, grid: WARP }).map(drop);
    ENTRIES.into_iter().try_for_each(load)
}

fn ports(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let port = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(port)
    })
}
