//! What the kernels of `kernels/tcp.cu` are given. Each struct is as it is there.

use crate::bootstrap::MOST_HOSTS;
use crate::device::{Device, Kernel, Module, Source};
use crate::sys::Grid;
use rsccl_core::schedule::Span;
use rsccl_core::{DType, Result};
use std::ffi::CStr;

/// One module serves all types, since loading another could wait for a kernel that waits for a peer.
pub static SOURCE: Source = Source {
    name: "tcp",
    files: &[
        include_str!("../../../kernels/ptx.cuh"),
        include_str!("../../../kernels/lossless.cuh"),
        include_str!("../../../kernels/frames.cuh"),
        include_str!("../../../kernels/tcp.cu"),
    ],
    takes: |dtype| dtype == DType::F32,
};

pub const EXCHANGE: &CStr = c"exchange";
pub const EXCHANGE_AND_SUM: &CStr = c"exchange_and_sum";
const SUM_IN_HOST: &CStr = c"sum_in_host";

/// In each direction.
pub const MOST_TRANSFERS: usize = MOST_HOSTS;
pub const MOST_LANES: usize = 24;
pub const THREADS: usize = 512;
pub const TILE_BYTES: usize = 64 * THREADS;

pub fn kernel(entry: &'static CStr, blocks: usize) -> Kernel {
    let module = Module { source: &SOURCE, dtype: DType::F32, ranks: 0 };
    Kernel { module, entry, grid: Grid { blocks, threads: THREADS } }
}

/// Loading waits for the device, which must not be waiting for a peer by then.
pub fn load_kernels(device: &Device) -> Result<()> {
    let load = |entry| device.kernels.load(kernel(entry, 1)).map(drop);
    [EXCHANGE, EXCHANGE_AND_SUM, SUM_IN_HOST].into_iter().try_for_each(load)
}

/// What a sender takes the bytes for when it compresses them. Any gives back the same bits.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Format {
    Plain,
    BF16,
    F16,
    F32,
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        match dtype.real_part().unwrap_or(dtype) {
            DType::BF16 => Self::BF16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
            _ => Self::Plain,
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Transfer {
    pub rings: usize,
    pub data: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Job {
    pub reports: usize,
    pub call: [u64; 3],
    pub own: usize,
    pub output: usize,
    pub place: u32,
    pub divisor: f32,
    pub ticket: u32,
    pub lanes: u32,
    pub counts: [u32; 2],
    pub format: Format,
    pub always_codes: bool,
    pub overwrites_sends: bool,
    pub term: DType,
    pub result: DType,
    pub transfers: [[Transfer; MOST_TRANSFERS]; 2],
    pub tags: [[i32; MOST_TRANSFERS]; 2],
}

impl Job {
    /// One with no transfers yet.
    pub fn new(
        call: [u64; 3],
        dtype: DType,
        format: Format,
        always_codes: bool,
        lanes: usize,
    ) -> Self {
        Self {
            reports: 0,
            call,
            own: 0,
            output: 0,
            place: 0,
            divisor: 1.0,
            ticket: 0,
            lanes: lanes as u32,
            counts: [0; 2],
            format,
            always_codes,
            overwrites_sends: false,
            term: dtype,
            result: dtype,
            transfers: [[Transfer::default(); MOST_TRANSFERS]; 2],
            tags: [[0; MOST_TRANSFERS]; 2],
        }
    }

    /// How many lanes have a tile of a transfer of `bytes`.
    pub fn lanes_for(&self, bytes: usize) -> usize {
        bytes.div_ceil(TILE_BYTES).min(self.lanes as usize)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct OwnTerms {
    pub data: usize,
    pub count: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct HostSums {
    pub terms: usize,
    pub stride: usize,
    pub output: usize,
    pub step: usize,
    pub sums: u32,
    pub place: u32,
    pub ranks: u32,
    pub term: DType,
    pub result: DType,
    pub own: [OwnTerms; MOST_TRANSFERS],
}

impl HostSums {
    /// Sums whose only terms are `own`, of which there are at most [`MOST_TRANSFERS`].
    pub fn new(own: &[Span], term: DType, output: usize, result: DType) -> Self {
        let mut all = [OwnTerms::default(); MOST_TRANSFERS];
        for (index, span) in own.iter().enumerate() {
            all[index] = OwnTerms { data: span.addr, count: span.len / term.size() };
        }
        let (terms, sums) = (own[0].addr, own.len() as u32);
        Self { terms, stride: 0, output, step: 0, sums, place: 0, ranks: 1, term, result, own: all }
    }

    /// A thread's elements wait for memory in turn, so a short sum has a thread for each.
    pub fn kernel(&self) -> Kernel {
        let (sums, longest) = (self.sums as usize, self.own.iter().map(|it| it.count).max());
        kernel(SUM_IN_HOST, sums * longest.unwrap_or(0).div_ceil(THREADS).min(1024 / sums))
    }
}

/// The sums of each launch, with the offset of their terms. Quantized sums may be for more hosts
/// than one launch holds.
pub fn launches(own: &[Span], step: usize) -> impl Iterator<Item = (usize, &[Span])> {
    let launches = (0..).step_by(MOST_TRANSFERS * step).zip(own.chunks(MOST_TRANSFERS));
    launches.filter(|(_, own)| own.iter().any(|it| it.len > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_for_many_hosts_take_several_launches_and_none_is_empty() {
        let span = |host| Span { addr: host, len: if (64..128).contains(&host) { 0 } else { 8 } };
        let own: Vec<_> = (0..130).map(span).collect();
        let blocks = |own| HostSums::new(own, DType::BF16, 0, DType::F32).kernel().grid.blocks;
        let found = launches(&own, 10).map(|(offset, own)| (offset, own[0].addr, blocks(own)));
        assert_eq!(found.collect::<Vec<_>>(), [(0, 0, 64), (1280, 128, 2)]);
    }
}
