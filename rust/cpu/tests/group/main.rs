//! Real transports, with a thread for each rank.

mod collectives;
mod compression;
mod faults;
mod fixture;
mod transfers;
