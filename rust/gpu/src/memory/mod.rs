//! GPU memory that the ranks of one host map from each other, and pinned host memory.

mod mappings;
#[cfg_attr(not(test), allow(dead_code))]
mod pinned;
mod regions;
mod symmetric;

pub use mappings::Addresses;
#[allow(unused_imports)]
pub use pinned::Pinned;
pub use regions::Regions;
pub use symmetric::Region;
