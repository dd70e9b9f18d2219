//! Shared memory: how it is made and handed round, and the protocols that run on it.

mod cursors;
mod domain;
mod doorbell;
mod handover;
mod mapping;
mod ring;
mod rounds;
mod sync;

pub use domain::{OwnDoorbell, ShmDomain};
pub use doorbell::{Doorbell, Topics};
pub use handover::Offer;
pub use mapping::Mapping;
pub use ring::Ring;
pub use rounds::{Flag, Rounds};
