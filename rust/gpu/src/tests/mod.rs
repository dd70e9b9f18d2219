//! Channels, links and teardown, on a stand-in for the GPU that plays several ranks.

mod collectives;
mod endings;
mod fixture;
mod frames;
mod graphs;
mod network;
mod peer_link;
mod planted;
mod stand_in;
mod streams;
mod subgroups;
mod suspending;
mod transfers;
