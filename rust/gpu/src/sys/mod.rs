//! The CUDA driver, NCCL and NVRTC, behind traits that are narrow enough for tests to stand in.

mod cuda;
mod driver;
mod libnccl;
mod loading;
mod nccl;
mod nccl_config;
mod nvrtc;

#[cfg(test)]
pub use cuda::GpuPlace;
pub use cuda::{
    Cuda, Event, Function, GpuInfo, GraphRecord, Grid, LoadedModule, Stream, whole_pages,
};
pub use driver::Driver;
pub use driver::runtime::{allocate_in_order, current_device, free_in_order};
pub use libnccl::{Libnccl, has_network_plugin, nccl_reduction, nccl_version};
pub use nccl::{Combine, Comm, Nccl, Registration, Step};
pub use nccl_config::NcclConfig;
pub use nvrtc::{Compiler, Nvrtc};
