use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Memory that is unmapped on drop.
pub struct Mapping {
    addr: usize,
    len: usize,
}

impl Mapping {
    /// Zeroed memory, which takes up room only once it is touched.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free address.
        let addr = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { addr: addr as usize, len })
    }

    /// The start of `file`. Forked children do not inherit it, so they cannot keep it alive.
    pub fn shared(file: BorrowedFd, len: usize) -> io::Result<Self> {
        if (rustix::fs::fstat(file)?.st_size as u64) < len as u64 {
            return Err(io::Error::other("the segment is shorter than agreed"));
        }
        // SAFETY: the kernel picks a free address.
        let addr = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        // SAFETY: the range was just mapped. Without the advice it is merely freed later.
        let _ = unsafe { mm::madvise(addr, len, Advice::LinuxDontFork) };
        Ok(Self { addr: addr as usize, len })
    }

    pub fn addr(&self) -> usize {
        self.addr
    }

    /// Puts zeroed private memory in its place, in one step.
    pub(super) fn make_private(&self) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is this mapping's own and stays valid throughout.
        let _ = unsafe { mm::mmap_anonymous(self.addr as _, self.len, READ_WRITE, flags) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and its users hold on to the mapping.
        let _ = unsafe { mm::munmap(self.addr as _, self.len) };
    }
}
