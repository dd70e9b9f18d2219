//! Host memory that the GPU reads and writes at the address that the host uses.

use crate::bootstrap::{Bootstrap, Holding, MemoryKind};
use crate::device::Device;
use rsccl_core::{Error, Result};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Pinned memory for a link. A suspended group gives it back, and has it again zeroed, at the same
/// address. Meanwhile the host can still read it, as zeros. Dropping it waits for the device.
pub struct Pinned {
    device: &'static Device,
    addr: usize,
    bytes: usize,
    is_shared: bool,
    /// Another rank counts it.
    is_peers: bool,
    is_pinned: AtomicBool,
}

impl Pinned {
    /// Maps the first `bytes` of `file`, a memfd that other ranks may map too, or else zeroed memory
    /// of this process alone.
    pub fn map(bootstrap: &Bootstrap, file: Option<BorrowedFd>, bytes: usize) -> Result<Arc<Self>> {
        Self::new(bootstrap, file, bytes, false)
    }

    /// The same for a file that another rank has made.
    pub fn map_peers(bootstrap: &Bootstrap, file: BorrowedFd, bytes: usize) -> Result<Arc<Self>> {
        Self::new(bootstrap, Some(file), bytes, true)
    }

    fn new(
        bootstrap: &Bootstrap,
        file: Option<BorrowedFd>,
        bytes: usize,
        is_peers: bool,
    ) -> Result<Arc<Self>> {
        let mut pinned = Self::unlisted(bootstrap.member.device, file, bytes)?;
        pinned.is_peers = is_peers;
        let pinned = Arc::new(pinned);
        bootstrap.holdings.add(&pinned);
        Ok(pinned)
    }

    /// As [`map`](Self::map), but a suspended group leaves it to the owner to give it back.
    pub fn unlisted(
        device: &'static Device,
        file: Option<BorrowedFd>,
        bytes: usize,
    ) -> Result<Self> {
        let (flags, descriptor) = match file {
            Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
        };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses a free address.
        let addr = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, descriptor, 0) };
        if addr == libc::MAP_FAILED {
            return Err(Error::system("mapping host memory", io::Error::last_os_error()));
        }
        let is_shared = file.is_some();
        let pinned = Self {
            device,
            addr: addr as usize,
            bytes,
            is_shared,
            is_peers: false,
            is_pinned: false.into(),
        };
        // After a fork, a write would move this process to a copy of the page that the GPU has.
        pinned.advise(libc::MADV_DONTFORK)?;
        pinned.restore().map(|()| pinned)
    }

    pub fn addr(&self) -> usize {
        self.addr
    }

    fn advise(&self, advice: i32) -> Result<()> {
        // SAFETY: the range is this mapping, and its owner expects it to be zeroed on release.
        match unsafe { libc::madvise(self.addr as _, self.bytes, advice) } {
            0 => Ok(()),
            _ => Err(Error::system("managing host memory", io::Error::last_os_error())),
        }
    }

    fn unpin(&self) -> Result<()> {
        let _entered = self.device.enter()?;
        if self.is_pinned.swap(false, Relaxed) { self.device.cuda.unpin(self.addr) } else { Ok(()) }
    }
}

impl Holding for Pinned {
    fn size(&self) -> (MemoryKind, usize) {
        (MemoryKind::Pinned, if self.is_peers { 0 } else { self.bytes })
    }

    fn release(&self) -> Result<()> {
        self.unpin()?;
        self.advise(if self.is_shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED })
    }

    fn restore(&self) -> Result<()> {
        let _entered = self.device.enter()?;
        self.device.cuda.pin(self.addr, self.bytes)?;
        self.is_pinned.store(true, Relaxed);
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // It fails only once the driver is shutting down or the device is lost.
        let _ = self.unpin();
        // SAFETY: the range is this mapping, which nothing uses any more.
        unsafe { libc::munmap(self.addr as _, self.bytes) };
    }
}
