//! The 128 bytes of an `ncclUniqueId`.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 0 to 8 | a random key |
//! | 8 to 36 | a `sockaddr` |
//! | 64 to 72 | `rsccl/1` and a zero |
//! | 72 to 74 | the store's port at that address, high byte first |
//!
//! The first two are where the real NCCL has them, so one that is given this id dials that address.

use crate::failure::{Failure, Result};
use rsccl_nccl_sys::UniqueId;
use socket2::SockAddr;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

const KEY: Range<usize> = 0..8;
const ADDRESS: usize = 8;
const TAG: Range<usize> = 64..72;
const STORE_PORT: Range<usize> = 72..74;
const FORMAT: &[u8] = b"rsccl/1\0";

#[derive(Clone, Copy)]
pub struct Id {
    pub key: u64,
    /// Where a rank that runs the real NCCL turns up.
    pub for_real_peers: SocketAddr,
    pub store_port: u16,
}

impl Id {
    pub fn encode(self) -> UniqueId {
        let (mut bytes, address) = ([0; 128], SockAddr::from(self.for_real_peers));
        // SAFETY: a `sockaddr` of that length, with no padding, is there.
        let raw =
            unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as _) };
        bytes[KEY].copy_from_slice(&self.key.to_ne_bytes());
        bytes[ADDRESS..][..raw.len()].copy_from_slice(raw);
        bytes[TAG].copy_from_slice(FORMAT);
        bytes[STORE_PORT].copy_from_slice(&self.store_port.to_be_bytes());
        UniqueId(bytes)
    }

    pub fn decode(id: UniqueId) -> Result<Self> {
        let bytes = &id.0;
        match socket_address(&bytes[ADDRESS..]) {
            Some(for_real_peers) if &bytes[TAG] == FORMAT => Ok(Self {
                key: u64::from_ne_bytes(array(&bytes[KEY])),
                for_real_peers,
                store_port: u16::from_be_bytes(array(&bytes[STORE_PORT])),
            }),
            Some(_) if is_rsccls(&id) => {
                Err(Failure::usage("the unique id came from another version of rsccl"))
            }
            Some(maker) => Err(Failure::usage(format_args!(
                "the unique id came from a peer at {} that runs the real NCCL, and this rank runs \
                 rsccl's library; give every rank the same one",
                maker.ip()
            ))),
            None => Err(Failure::argument("the unique id did not come from ncclGetUniqueId")),
        }
    }

    pub fn store(self) -> SocketAddr {
        SocketAddr::new(self.for_real_peers.ip(), self.store_port)
    }
}

pub fn is_rsccls(id: &UniqueId) -> bool {
    id.0[TAG].starts_with(b"rsccl/")
}

/// The `sockaddr` with which `bytes` start, if they do and it has a port.
pub fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let ip = match i32::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
        libc::AF_INET => IpAddr::from(array::<4>(bytes.get(4..8)?)),
        libc::AF_INET6 => IpAddr::from(array::<16>(bytes.get(8..24)?)),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(array(&bytes[2..])))).filter(|it| it.port() != 0)
}

pub fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}
