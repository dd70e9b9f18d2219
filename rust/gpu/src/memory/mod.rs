//! GPU memory that the ranks of one host map from each other.

mod regions;
mod symmetric;

pub use regions::Regions;
pub use symmetric::{Addresses, Region};
