//! The protocol on a virtual clock and a virtual network.

mod agreement;
mod blobs;
mod faults;
mod mismatches;
mod set_up;
mod status;
mod world;
