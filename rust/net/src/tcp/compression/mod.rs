//! Lossless compression of floating-point values in host memory, on their way through a socket.
//!
//! A compressed payload is a run of *pieces*, each a prefix and then its bytes, coded or plain. A
//! coded piece is a run of *blocks*, and a block has a *plane* for each byte of its values.

mod blocks;
mod gauge;
mod pieces;
mod planes;
#[cfg(test)]
mod tests;

pub use blocks::Width;
pub use pieces::{Decoder, Encoder, Stride};
