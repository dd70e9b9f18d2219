//! Memory as each process sees it. A peer's allocation has another address where it is mapped.

use rsccl_core::Rank;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Far more than any allocation, so that a stray address hits none.
const SPACING: usize = 1 << 32;

struct Mapping {
    process: Rank,
    allocation: usize,
}

#[derive(Default)]
pub struct Memory {
    /// None once it is freed.
    allocations: Vec<Option<Vec<u8>>>,
    mappings: BTreeMap<usize, Mapping>,
    mappings_made: usize,
    /// The allocations that other processes can map.
    pub shareable: BTreeSet<usize>,
    host_pages: Vec<&'static [AtomicU32]>,
    /// Real memory of the host by its address, with the process that pinned it and its length.
    pub pinned: BTreeMap<usize, (Rank, usize)>,
    /// How many kernels are running on threads of their own.
    pub kernels_running: usize,
    /// What a real GPU would have crashed on, or got wrong in silence.
    pub faults: Vec<String>,
}

impl Memory {
    pub fn allocate(&mut self, process: Rank, bytes: usize) -> usize {
        self.allocations.push(Some(vec![0; bytes]));
        self.map(process, self.allocations.len() - 1)
    }

    pub fn map(&mut self, process: Rank, allocation: usize) -> usize {
        self.mappings_made += 1;
        let addr = self.mappings_made * SPACING;
        self.mappings.insert(addr, Mapping { process, allocation });
        addr
    }

    /// Moves a mapping to a range that was in use before, if one is given.
    pub fn move_to(&mut self, addr: usize, at: Option<usize>) -> usize {
        let (mapping, at) = (self.mappings.remove(&addr).unwrap(), at.unwrap_or(addr));
        assert!(self.mappings.insert(at, mapping).is_none(), "the range is in use");
        at
    }

    pub fn allocation_at(&self, addr: usize) -> usize {
        self.mappings[&(addr - addr % SPACING)].allocation
    }

    /// The last mapping takes the memory with it.
    pub fn unmap(&mut self, addr: usize) {
        let Mapping { allocation, .. } = self.mappings.remove(&(addr - addr % SPACING)).unwrap();
        if self.mappings.values().all(|mapping| mapping.allocation != allocation) {
            self.allocations[allocation] = None;
        }
    }

    /// Its mappings stay, but lead nowhere.
    pub fn release(&mut self, addr: usize) {
        let allocation = self.allocation_at(addr);
        self.allocations[allocation] = None;
    }

    /// How many allocations and mappings of peers' allocations there are.
    pub fn mapped(&self) -> usize {
        self.mappings.len()
    }

    pub fn host_page(&mut self) -> &'static [AtomicU32] {
        self.host_pages.push(Vec::leak((0..64).map(|_| AtomicU32::new(0)).collect()));
        self.host_pages[self.host_pages.len() - 1]
    }

    fn host_word(&self, addr: usize) -> Option<&AtomicU32> {
        self.host_pages
            .iter()
            .find_map(|page| page.get(addr.wrapping_sub(page.as_ptr().addr()) / 4))
    }

    fn range(&mut self, process: Rank, addr: usize, bytes: usize) -> Option<&mut [u8]> {
        if let Some((start, &(owner, length))) = self.pinned.range(..=addr).next_back()
            && owner == process
            && addr + bytes <= start + length
        {
            // SAFETY: pinned memory stays mapped until it is unpinned.
            return Some(unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, bytes) });
        }
        let (start, offset) = (addr - addr % SPACING, addr % SPACING);
        let reached = match self.mappings.get(&start).filter(|it| it.process == process) {
            None => Err("is not mapped"),
            Some(mapping) => match &mut self.allocations[mapping.allocation] {
                None => Err("was freed"),
                Some(data) => {
                    data.get_mut(offset..offset + bytes).ok_or("runs past its allocation")
                }
            },
        };
        let note = |why| self.faults.push(format!("rank {process} used {addr:#x}, which {why}"));
        reached.map_err(note).ok()
    }

    pub fn read(&mut self, process: Rank, addr: usize, bytes: usize) -> Vec<u8> {
        if let Some(word) = self.host_word(addr) {
            return word.load(Relaxed).to_le_bytes()[addr % 4..][..bytes].into();
        }
        let range = (bytes > 0).then(|| self.range(process, addr, bytes)).flatten();
        range.map_or_else(|| vec![0; bytes], |range| range.to_vec())
    }

    pub fn write(&mut self, process: Rank, addr: usize, data: &[u8]) {
        if let Some(word) = self.host_word(addr) {
            let mut bytes = word.load(Relaxed).to_le_bytes();
            bytes[addr % 4..][..data.len()].copy_from_slice(data);
            word.store(u32::from_le_bytes(bytes), Relaxed);
        } else if !data.is_empty()
            && let Some(range) = self.range(process, addr, data.len())
        {
            range.copy_from_slice(data);
        }
    }
}

/// Memory as one process's kernels reach it.
pub struct View<'a> {
    pub memory: &'a mut Memory,
    pub process: Rank,
    /// An action that has not finished has still done something that others may wait for.
    pub has_progressed: bool,
}

impl View<'_> {
    pub fn read(&mut self, addr: usize, bytes: usize) -> Vec<u8> {
        self.memory.read(self.process, addr, bytes)
    }

    pub fn write(&mut self, addr: usize, data: &[u8]) {
        self.memory.write(self.process, addr, data);
    }

    /// Replaces the address of `bytes` with the one that they have in this process.
    pub fn locate(&mut self, addr: &mut usize, bytes: usize) {
        let range = self.memory.range(self.process, *addr, bytes);
        *addr = range.expect("a kernel was given a wrong address").as_mut_ptr() as usize;
    }

    pub fn copy(&mut self, from: usize, to: usize, bytes: usize) {
        let data = self.read(from, bytes);
        self.write(to, &data);
    }

    pub fn word(&mut self, addr: usize) -> i32 {
        i32::from_le_bytes(self.read(addr, 4).try_into().unwrap())
    }

    pub fn set_word(&mut self, addr: usize, value: i32) {
        self.write(addr, &value.to_le_bytes());
    }

    pub fn add_to_word(&mut self, addr: usize, change: i32) {
        let value = self.word(addr) + change;
        self.set_word(addr, value);
    }
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

pub fn bytes_of(floats: &[f32]) -> Vec<u8> {
    floats.iter().flat_map(|value| value.to_le_bytes()).collect()
}
