//! NVIDIA's libraries, for callers that drive them themselves.

pub mod nvshmem;
pub mod raw;
pub mod streams;
