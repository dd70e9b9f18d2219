//! Channels, links and teardown, on a stand-in for the GPU that plays several ranks.

mod collectives;
mod endings;
mod fixture;
mod planted;
mod stand_in;
mod streams;
