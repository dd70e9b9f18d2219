//! Reads of this process's memory that fail where a load would crash.

use rsccl_os::descriptor;
use rustix::pipe::{PipeFlags, pipe_with};
use std::os::fd::{AsRawFd, OwnedFd};

pub const WORD: usize = size_of::<usize>();
/// No page is smaller, and no pipe holds less.
const PAGE: usize = 4096;

/// The bytes pass through a pipe. Unlike `process_vm_readv` and `/proc/self/mem`, no sandbox
/// forbids that.
pub struct Memory {
    reader: OwnedFd,
    writer: OwnedFd,
}

/// A copy of some memory. It ends early where the memory did.
pub struct Block(pub Vec<u8>);

impl Memory {
    pub fn open() -> Option<Self> {
        let flags = PipeFlags::CLOEXEC | PipeFlags::NONBLOCK;
        let (reader, writer) = descriptor::open(|| Ok(pipe_with(flags)?)).ok()?;
        Some(Self { reader, writer })
    }

    pub fn read(&self, addr: usize, len: usize) -> Block {
        let (mut bytes, mut done) = (vec![0; len], 0);
        while done < len {
            let from = addr.wrapping_add(done);
            let piece = (PAGE - from % PAGE).min(len - done);
            // SAFETY: the kernel checks the address, and only reads from it.
            unsafe { libc::write(self.writer.as_raw_fd(), from as _, piece) };
            if rustix::io::read(&self.reader, &mut bytes[done..done + piece]) != Ok(piece) {
                break;
            }
            done += piece;
        }
        bytes.truncate(done);
        Block(bytes)
    }

    /// The word at `offset` from `addr`.
    pub fn word(&self, addr: usize, offset: usize) -> Option<usize> {
        self.read(addr.wrapping_add(offset), WORD).word(0)
    }
}

impl Block {
    pub fn word(&self, offset: usize) -> Option<usize> {
        Some(usize::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub fn int(&self, offset: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    /// Each word with its offset.
    pub fn words(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..).step_by(WORD).map_while(|offset| Some((offset, self.word(offset)?)))
    }

    /// The offset of the first word that has this value.
    pub fn find(&self, value: usize) -> Option<usize> {
        self.words().find(|&(_, word)| word == value).map(|(offset, _)| offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    #[test]
    fn a_read_ends_where_the_memory_does() {
        const SIZE: usize = 64 << 10;
        // SAFETY: the mapping is new, and the second call closes its second half.
        let end = unsafe {
            let start =
                mmap_anonymous(std::ptr::null_mut(), 2 * SIZE, ProtFlags::READ, MapFlags::PRIVATE);
            let end = start.unwrap().byte_add(SIZE);
            mprotect(end, SIZE, MprotectFlags::empty()).unwrap();
            end as usize
        };
        let memory = Memory::open().unwrap();
        for bad in [0, 1, end, usize::MAX].repeat(20) {
            assert!(memory.read(bad, PAGE).0.is_empty());
        }
        assert_eq!(memory.read(end - 5000, 9000).0, [0; 5000]);
    }
}
