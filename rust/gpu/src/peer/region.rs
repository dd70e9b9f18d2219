//! GPU memory that all ranks allocate together, and map from each other over CUDA IPC.

use crate::device::Device;
use crate::exchange::Exchange;
use parking_lot::Mutex;
use rsccl_core::{Buffer, DType, Error, MOST_PEERS, Op, Rank, Result};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Each rank's address of the same thing, as this rank sees it.
pub type Addresses = [usize; MOST_PEERS];

/// Zeroed at first. Dropping it waits for the device.
pub struct Region {
    device: &'static Device,
    rank: Rank,
    bytes: usize,
    pub(crate) addresses: Addresses,
}

impl Region {
    /// The outer error is the exchange's. The inner one is the same on all ranks.
    pub(crate) fn share(exchange: &Exchange, bytes: usize) -> Result<Result<Self>> {
        let (device, rank) = (exchange.seat.device, exchange.seat.rank);
        let mut region = Self { device, rank, bytes, addresses: [0; MOST_PEERS] };
        let offer = device.cuda.allocate(bytes.max(1)).and_then(|addr| {
            region.addresses[rank] = addr;
            Ok((bytes, device.cuda.export(addr)?))
        });
        let offers = match first_failure(exchange.gather("handle", &offer)?) {
            Ok(offers) => offers,
            Err(error) => return Ok(Err(error)),
        };
        if let Some(other) = offers.iter().position(|offer| offer.0 != offers[0].0) {
            let (first, differing) = (offers[0].0, offers[other].0);
            return Ok(Err(Error::invalid(format_args!(
                "rank 0 allocates {first} bytes, but rank {other} allocates {differing}"
            ))));
        }
        let mut peers = offers.iter().enumerate().filter(|(peer, _)| *peer != rank);
        let mapped: Result<()> = peers.try_for_each(|(peer, (_, handle))| {
            region.addresses[peer] = device.cuda.import(handle)?;
            Ok(())
        });
        Ok(first_failure(exchange.gather("mapped", &mapped)?).map(|_| region))
    }

    /// This rank's own part.
    pub fn addr(&self) -> usize {
        self.addresses[self.rank]
    }
}

fn first_failure<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    let explain = |rank, error| {
        Error::unsupported(format_args!(
            "rank {rank} cannot share GPU memory with its peers: {error}"
        ))
    };
    outcomes.into_iter().enumerate().map(|(rank, o)| o.map_err(|e| explain(rank, e))).collect()
}

impl Drop for Region {
    fn drop(&mut self) {
        // These fail only once the driver is shutting down or the device is lost.
        let Ok(_entered) = self.device.enter() else { return };
        let cuda = self.device.cuda;
        for (rank, &addr) in self.addresses.iter().enumerate().filter(|(_, addr)| **addr != 0) {
            let _ = if rank == self.rank { cuda.free(addr) } else { cuda.unmap(addr) };
        }
    }
}

/// The regions that a group has allocated for its caller's tensors.
#[derive(Default)]
pub struct Regions {
    made: AtomicU64,
    live: Mutex<Vec<(u64, Weak<Region>)>>,
}

impl Regions {
    /// The next region's number, which is the same on all ranks.
    pub fn next_number(&self) -> u64 {
        self.made.fetch_add(1, Relaxed)
    }

    pub fn add(&self, number: u64, region: &Arc<Region>) {
        let mut live = self.live.lock();
        live.retain(|(_, region)| region.strong_count() > 0);
        live.push((number, Arc::downgrade(region)));
    }

    /// The region that holds `buffer`, by its number, and the buffer's offset there.
    fn find(&self, buffer: Buffer, dtype: DType) -> Option<(u64, Arc<Region>, usize)> {
        self.live.lock().iter().find_map(|(number, region)| {
            let region = region.upgrade()?;
            let offset = buffer.addr.checked_sub(region.addr())?;
            (offset + buffer.bytes(dtype) <= region.bytes).then_some((*number, region, offset))
        })
    }

    /// Every rank's `buffer`, if it lies in a region.
    pub fn addresses(&self, buffer: Buffer, dtype: DType) -> Option<Addresses> {
        let (_, region, offset) = self.find(buffer, dtype)?;
        Some(region.addresses.map(|addr| addr + offset))
    }

    /// The value for [`Op::placement`].
    #[inline]
    pub fn placement(&self, op: &Op) -> u64 {
        let place =
            |buffer| self.find(buffer, op.dtype).map(|(number, _, offset)| (number, offset));
        let any = self.made.load(Relaxed) > 0;
        let Some(input) = any.then(|| place(op.input.whole())).flatten() else { return 0 };
        let mut hasher = DefaultHasher::new();
        (input, place(op.output.whole())).hash(&mut hasher);
        hasher.finish() | 1 << 63
    }
}
