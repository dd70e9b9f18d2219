//! GPU memory that the ranks of one host map from each other, and pinned host memory.

mod courier;
mod host;
mod mappings;
mod pinned;
mod regions;
mod symmetric;

pub use mappings::Addresses;
pub use pinned::Pinned;
pub use regions::Regions;
pub use symmetric::Region;
