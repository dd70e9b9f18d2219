//! Pinned host memory of which each rank has a part, and every rank's GPU reaches all.
//!
//! The parts are anonymous files, so they take no room in `/dev/shm`.

use super::courier::{Courier, all_mapped};
use super::pinned::Pinned;
use crate::bootstrap::Bootstrap;
use rsccl_core::{Error, Result};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// Each rank's part. The errors are those of [`Courier::start`].
pub fn map_all(bootstrap: &Bootstrap, bytes: usize) -> Result<Result<Vec<Arc<Pinned>>>> {
    let (member, mut parts) = (bootstrap.member, vec![None; bootstrap.member.size]);
    let node = member.device.cuda.info()?.place.numa_node;
    let own = create(bytes, node).map_err(|error| Error::system("allocating host memory", error));
    let own = own.and_then(|file| {
        parts[member.rank] = Some(Pinned::map(bootstrap, Some(file.as_fd()), bytes)?);
        Ok(file)
    });
    let courier = match Courier::start(bootstrap, bytes, own)? {
        Ok(courier) => courier,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mapped = courier.receive(|peer, file| {
        parts[peer] = Some(Pinned::map_peers(bootstrap, file.as_fd(), bytes)?);
        Ok(())
    });
    Ok(all_mapped(bootstrap, mapped)?.map(|()| parts.into_iter().flatten().collect()))
}

/// The file's pages will lie on `node`, whoever touches them first.
fn create(bytes: usize, node: Option<u8>) -> rustix::io::Result<OwnedFd> {
    let file = memfd_create("rsccl-host-link", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, bytes as u64)?;
    if let Some(node) = node.map(usize::from) {
        let mut nodes = [0_u64; 5];
        nodes[node / 64] = 1 << (node % 64);
        // SAFETY: the mapping is new and is never touched, and the mask has as many bits as is said.
        unsafe {
            let addr =
                mmap(std::ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
            // Containers often forbid this. The pages then lie near the thread that pins them.
            libc::syscall(
                libc::SYS_mbind,
                addr,
                bytes,
                libc::MPOL_PREFERRED,
                nodes.as_ptr(),
                64 * nodes.len(),
                0,
            );
            munmap(addr, bytes)?;
        }
    }
    Ok(file)
}
