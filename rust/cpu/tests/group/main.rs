//! Real transports, with a thread for each rank.

mod collectives;
mod faults;
mod rig;
mod transfers;
