//! NVSHMEM's symmetric heap. NVSHMEM answers most mistakes by ending the process, so every call is
//! checked here first.
//!
//! Collective calls have no deadline: make sure that all PEs have come, and agree, before them.

#[cfg(test)]
mod tests;

use crate::device::{Device, Devices, Entered};
use crate::sys::Stream;
use rsccl_core::{Error, Rank, Result};
use rsccl_nvshmem_sys::{self as sys, Api, Status, UniqueId};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;

const ADVICE: &str = "NVSHMEM_DEBUG=INFO shows why";

/// The host library.
#[derive(Clone, Copy)]
pub struct Library(Api);

impl Library {
    /// Takes the copy that the process has loaded, or else the one that the dynamic linker finds.
    pub fn load() -> Result<Self> {
        Self::load_named(Api::LIBRARY)
    }

    fn load_named(name: &str) -> Result<Self> {
        // SAFETY: the name carries the major version.
        unsafe { Api::load(name) }.map(Self).map_err(|cause| {
            Error::unsupported(format_args!(
                "NVSHMEM's {name} did not load ({cause}); torch's CUDA wheels bring it"
            ))
        })
    }

    /// NVSHMEM's version as `(major, minor, patch)`.
    pub fn version(&self) -> (i32, i32, i32) {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: it only writes the three locals.
        unsafe { (self.0.version)(&mut major, &mut minor, &mut patch) };
        (major, minor, patch)
    }

    /// A new id. This process serves the meeting of the PEs that are given it.
    pub fn unique_id(&self) -> Result<[u8; 128]> {
        let mut id = UniqueId::default();
        // SAFETY: it only writes `id`.
        match unsafe { (self.0.unique_id)(&mut id) } {
            0 => Ok(id.0),
            _ => Err(Error::system("NVSHMEM could not make an id", ADVICE)),
        }
    }

    /// Collective. Where another library has started NVSHMEM with the same PEs, this joins it.
    pub fn init(&self, id: [u8; 128], pe: Rank, size: usize, device: i32) -> Result<Heap> {
        let device = Devices::of_process().open(device)?;
        let _entered = device.enter()?;
        Ok(Heap { device: Some(device), ..self.start(id, pe, size)? })
    }

    fn start(&self, id: [u8; 128], pe: Rank, size: usize) -> Result<Heap> {
        let (api, id, mut attributes) = (self.0, UniqueId(id), sys::InitAttributes::default());
        if pe >= size {
            return Err(Error::invalid(format_args!("there is no PE {pe} among {size}")));
        }
        // SAFETY: these may be called at any time.
        let (before, known) = unsafe { ((api.status)(), ((api.my_pe)(), (api.n_pes)())) };
        if before != Status::NOT_INITIALIZED && known != (pe as c_int, size as c_int) {
            return Err(Error::unsupported(format_args!(
                "NVSHMEM is running in this process already, as PE {} of {}",
                known.0, known.1
            )));
        }
        // SAFETY: `attributes` points to `id`, and both outlive the calls.
        let status = unsafe {
            let is_fine = (api.set_id)(pe as c_int, size as c_int, &id, &mut attributes) == 0
                && (api.init)(sys::INIT_WITH_UNIQUE_ID, &mut attributes) == 0;
            if is_fine { (api.status)() } else { Status::NOT_INITIALIZED }
        };
        // NVSHMEM reports success when it has no heap, and ends the process at the next call.
        if status < Status::INITIALIZED {
            return Err(Error::system("NVSHMEM could not start", ADVICE));
        }
        Ok(Heap { api, device: None, size, status, allocations: BTreeMap::new() })
    }
}

/// A PE's share of a running NVSHMEM. Only [`free`](Self::free) and [`finalize`](Self::finalize)
/// release anything, since every PE must do so at the same point. Ranges are of addresses.
pub struct Heap {
    api: Api,
    /// Only tests have none.
    device: Option<&'static Device>,
    size: usize,
    status: Status,
    /// Each one's end, by its start.
    allocations: BTreeMap<usize, usize>,
}

impl Heap {
    /// Collective, with the same `bytes` on all PEs. Gives `None` if there is no room.
    pub fn allocate(&mut self, bytes: usize) -> Result<Option<usize>> {
        let _entered = self.enter()?;
        // SAFETY: NVSHMEM is running.
        let addr = unsafe { (self.api.malloc)(bytes.max(1)) };
        Ok((addr != 0).then(|| {
            self.allocations.insert(addr, addr + bytes);
            addr
        }))
    }

    /// Collective.
    ///
    /// # Safety
    /// No PE's GPU uses the allocation any more.
    pub unsafe fn free(&mut self, addr: usize) -> Result<()> {
        let _entered = self.enter()?;
        let unknown = || Error::invalid("free: no allocation starts at this address");
        self.allocations.remove(&addr).ok_or_else(unknown)?;
        // SAFETY: the address came from NVSHMEM, and is freed once.
        unsafe { (self.api.free)(addr) };
        Ok(())
    }

    /// Collective.
    ///
    /// # Safety
    /// No PE's GPU uses any allocation any more.
    pub unsafe fn finalize(mut self) -> Result<()> {
        let _entered = self.enter()?;
        // NVSHMEM keeps its heap for as long as another library uses it.
        while let Some((&addr, _)) = self.allocations.first_key_value() {
            // SAFETY: the caller vouches for it.
            unsafe { self.free(addr) }?;
        }
        // SAFETY: this undoes the one `init` that made `self`.
        unsafe { (self.api.finalize)() };
        Ok(())
    }

    /// Collective. Part `i` of `from` on each PE goes to PE `i`.
    pub fn all_to_all(
        &mut self,
        to: Range<usize>,
        from: Range<usize>,
        stream: Stream,
    ) -> Result<()> {
        const CALL: &str = "all_to_all";
        self.require_concurrent_pes(CALL)?;
        require_equal(CALL, &to, &from)?;
        if from.is_empty() {
            return Ok(());
        }
        self.require_symmetric(CALL, "output", &to)?;
        self.require_symmetric(CALL, "input", &from)?;
        if to.start < from.end && from.start < to.end {
            return Err(Error::invalid("all_to_all: the output overlaps the input"));
        }
        if !from.len().is_multiple_of(self.size) {
            return Err(Error::invalid("all_to_all: the input does not divide among the PEs"));
        }
        // NVSHMEM writes to a PE whether or not that PE has done with its output.
        self.barrier(stream)?;
        let (_entered, part) = (self.enter()?, from.len() / self.size);
        // SAFETY: both ranges are in the heap.
        match unsafe {
            (self.api.all_to_all)(sys::TEAM_WORLD, to.start, from.start, part, stream.0)
        } {
            0 => Ok(()),
            _ => Err(Error::system("NVSHMEM's all_to_all failed", ADVICE)),
        }
    }

    /// Copies `from` to `to` on `pe`.
    ///
    /// # Safety
    /// `from` is on this PE's GPU until `stream` has read it.
    pub unsafe fn put(
        &mut self,
        to: Range<usize>,
        from: Range<usize>,
        pe: i64,
        stream: Stream,
    ) -> Result<()> {
        if let Some(pe) = self.check_copy("put", (&to, "destination"), (&from, "source"), pe)? {
            let _entered = self.enter()?;
            // SAFETY: `to` is in the heap, and the caller vouches for `from`.
            unsafe { (self.api.put)(to.start, from.start, to.len(), pe, stream.0) };
        }
        Ok(())
    }

    /// Copies `from` on `pe` to `to`.
    ///
    /// # Safety
    /// `to` is on this PE's GPU until `stream` has written it.
    pub unsafe fn get(
        &mut self,
        to: Range<usize>,
        from: Range<usize>,
        pe: i64,
        stream: Stream,
    ) -> Result<()> {
        if let Some(pe) = self.check_copy("get", (&from, "source"), (&to, "destination"), pe)? {
            let _entered = self.enter()?;
            // SAFETY: `from` is in the heap, and the caller vouches for `to`.
            unsafe { (self.api.get)(to.start, from.start, to.len(), pe, stream.0) };
        }
        Ok(())
    }

    /// Sets, or adds to, the word at `flag` on `pe`, once the puts before it have arrived.
    pub fn signal(
        &mut self,
        flag: usize,
        value: u64,
        add: bool,
        pe: i64,
        stream: Stream,
    ) -> Result<()> {
        let pe = self.require_pe("signal", pe)?;
        self.require_word("signal", flag)?;
        let (_entered, op) = (self.enter()?, if add { sys::SIGNAL_ADD } else { sys::SIGNAL_SET });
        // SAFETY: the word is in the heap.
        unsafe {
            (self.api.quiet)(stream.0);
            (self.api.signal)(flag, value, op, pe, stream.0);
        }
        Ok(())
    }

    /// Holds `stream` until this PE's word at `flag` is at least `value`.
    pub fn wait_signal(&mut self, flag: usize, value: u64, stream: Stream) -> Result<()> {
        self.require_concurrent_pes("wait_signal")?;
        self.require_word("wait_signal", flag)?;
        let _entered = self.enter()?;
        // SAFETY: the word is in the heap.
        unsafe { (self.api.wait_signal)(flag, sys::COMPARE_AT_LEAST, value, stream.0) };
        Ok(())
    }

    /// Collective. Holds `stream` until all PEs' streams have come, and their puts have arrived.
    pub fn barrier(&mut self, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: NVSHMEM is running.
        unsafe { (self.api.barrier)(stream.0) };
        Ok(())
    }

    fn enter(&self) -> Result<Option<Entered>> {
        self.device.map(Device::enter).transpose()
    }

    /// The PE as NVSHMEM takes it, unless there is nothing to copy.
    fn check_copy(
        &self,
        call: &str,
        (remote, remote_role): (&Range<usize>, &str),
        (local, local_role): (&Range<usize>, &str),
        pe: i64,
    ) -> Result<Option<c_int>> {
        let pe = self.require_pe(call, pe)?;
        require_equal(call, remote, local)?;
        if remote.is_empty() {
            return Ok(None);
        }
        self.require_symmetric(call, remote_role, remote)?;
        // SAFETY: the PE exists. It gives null for one whose memory this GPU cannot address.
        if unsafe { (self.api.peer_address)(remote.start, pe) } == 0 {
            let call = format!("{call} over the network");
            self.require_symmetric(&call, local_role, local)?;
        }
        Ok(Some(pe))
    }

    fn require_symmetric(&self, call: &str, role: &str, range: &Range<usize>) -> Result<()> {
        match self.allocations.range(..=range.start).next_back() {
            Some((_, &end)) if range.end <= end => Ok(()),
            _ => {
                Err(Error::invalid(format_args!("{call}: the {role} is not in the symmetric heap")))
            }
        }
    }

    fn require_word(&self, call: &str, flag: usize) -> Result<()> {
        if !flag.is_multiple_of(size_of::<u64>()) {
            return Err(Error::invalid(format_args!("{call}: the flag is not aligned")));
        }
        self.require_symmetric(call, "flag", &(flag..flag.saturating_add(size_of::<u64>())))
    }

    fn require_pe(&self, call: &str, pe: i64) -> Result<c_int> {
        if (0..self.size as i64).contains(&pe) {
            return Ok(pe as c_int);
        }
        Err(Error::invalid(format_args!("{call}: there is no PE {pe} among {}", self.size)))
    }

    fn require_concurrent_pes(&self, call: &str) -> Result<()> {
        if self.status != Status::LIMITED_SHARING {
            return Ok(());
        }
        Err(Error::unsupported(format_args!(
            "{call}: PEs share a GPU, and NVSHMEM allows this call there only under MPS, with \
             their CUDA_MPS_ACTIVE_THREAD_PERCENTAGE adding up to at most 100"
        )))
    }
}

fn require_equal(call: &str, one: &Range<usize>, other: &Range<usize>) -> Result<()> {
    match (one.len(), other.len()) {
        (a, b) if a == b => Ok(()),
        (a, b) => Err(Error::invalid(format_args!("{call}: the tensors hold {a} and {b} bytes"))),
    }
}
