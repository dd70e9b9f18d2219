//! A request is one byte and its arguments. Integers have the host's byte order, and a string is
//! its length in 64 bits and then its bytes.

use std::io::{self, Read};

pub const VALIDATE: u8 = 0;
pub const SET: u8 = 1;
pub const COMPARE_SET: u8 = 2;
pub const GET: u8 = 3;
pub const CHECK: u8 = 5;
pub const DELETE: u8 = 8;
pub const MAGIC: [u8; 4] = 0x3C85_F7CE_u32.to_ne_bytes();
pub const PRESENT: u8 = 0;
pub const ABSENT: u8 = 1;

const LONGEST_STRING: u64 = 8 << 20;

pub fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

pub fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub fn read_string(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = u64::from_ne_bytes(read_array(from)?);
    if length > LONGEST_STRING {
        return Err(io::Error::other("it does not speak the store's protocol"));
    }
    let mut bytes = vec![0; length as usize];
    from.read_exact(&mut bytes).map(|()| bytes)
}
