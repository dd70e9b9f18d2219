//! The page through which the kernels say how they fare, and hear of an abort.

use super::job::MOST_LANES;
use crate::device::Device;
use crate::memory::Pinned;
use rsccl_core::schedule::PackedSignature;
use rsccl_core::{Error, ErrorKind, Rank, Result, Supervisor, Symptom};
use rsccl_net::tcp::{Client, Demand};
use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::sync::{Arc, OnceLock};

/// These three are as in `kernels/tcp.cu`.
#[repr(C, align(128))]
struct LaneReport {
    is_aborted: AtomicU32,
    finished: AtomicU32,
    cause: AtomicU32,
    details: std::cell::UnsafeCell<Details>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Details {
    pub rings: usize,
    expected: Stamp,
    found: Stamp,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Stamp {
    call: [u64; 3],
    bytes: u64,
    tag: i64,
}

/// Why a lane has stopped.
#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u32)]
pub enum Fault {
    Closed = 1,
    Mismatch,
    Malformed,
}

pub struct Reports {
    page: Pinned,
    last_ticket: AtomicU32,
    /// The ticket of the last kernel outside a graph that each lane was given.
    launched: [AtomicU32; MOST_LANES],
    /// Each graph that holds a kernel holds a clone.
    pub graphs: Arc<()>,
    /// What has gone wrong on the host.
    pub failure: OnceLock<Symptom>,
}

impl Reports {
    pub fn new(device: &'static Device) -> Result<Self> {
        let page = Pinned::unlisted(device, None, MOST_LANES * size_of::<LaneReport>())?;
        let (last_ticket, launched, graphs, failure) = Default::default();
        Ok(Self { page, last_ticket, launched, graphs, failure })
    }

    pub fn addr(&self) -> usize {
        self.page.addr()
    }

    fn lanes(&self) -> &[LaneReport; MOST_LANES] {
        // SAFETY: the page has its size, starts out as zeros, and lives as long as `self`.
        unsafe { &*(self.addr() as *const _) }
    }

    /// Notes a kernel on the first `lanes`, and gives the ticket that it shows when it has finished.
    pub fn expect(&self, lanes: usize) -> u32 {
        let ticket = self.last_ticket.fetch_add(2, Relaxed) | 1;
        self.launched[..lanes].iter().for_each(|launched| launched.store(ticket, SeqCst));
        ticket
    }

    pub fn abort(&self) {
        self.lanes().iter().for_each(|lane| lane.is_aborted.store(1, Release));
    }

    pub fn fault(&self) -> Option<(Fault, Details)> {
        self.lanes().iter().find_map(|lane| {
            let fault = Fault::from_repr(lane.cause.load(Acquire))?;
            // SAFETY: a lane writes them ahead of the cause, and then stops.
            Some((fault, unsafe { lane.details.get().read_volatile() }))
        })
    }
}

impl Supervisor for Reports {
    fn diagnose(&self, symptom: Symptom) -> Error {
        self.failure.get_or_init(|| symptom).clone().into_error()
    }
}

impl Client for Reports {
    fn demand(&self, lane: usize) -> Demand {
        if self.launched[lane].load(SeqCst) != self.lanes()[lane].finished.load(Acquire) {
            Demand::Pending
        } else if Arc::strong_count(&self.graphs) > 1 {
            Demand::Possible
        } else {
            Demand::None
        }
    }
}

impl Details {
    pub fn mismatch(&self, peer: Rank) -> Error {
        let Self { expected, found, .. } = self;
        let message =
            format!("ranks disagree: rank {peer} sent {found}, where {expected} should have come");
        Error::new(ErrorKind::Mismatch, message)
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match PackedSignature(self.call).unpack().filter(|_| self.call != [0; 3]) {
            Some(call) => write!(f, "{} bytes for {call}", self.bytes),
            None => write!(f, "{} bytes with tag {}", self.bytes, self.tag),
        }
    }
}
