//! The GPUs that a process has used.

use super::cache::DiskCache;
use super::context::Device;
use super::kernels::Kernels;
use crate::sys::{Driver, Libnccl, Nvrtc};
use parking_lot::Mutex;
use rsccl_core::Result;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

type Make = Box<dyn Fn(i32) -> Result<&'static Device> + Send + Sync>;

pub struct Devices {
    make: Make,
    in_use: fn() -> Vec<i32>,
    opened: Mutex<Vec<&'static Device>>,
    ranks_on_host: AtomicUsize,
}

impl Devices {
    pub fn new(in_use: fn() -> Vec<i32>, make: Make) -> Self {
        Self { make, in_use, opened: Mutex::default(), ranks_on_host: AtomicUsize::default() }
    }

    /// The real ones. Nothing is loaded until one is opened.
    pub fn of_process() -> &'static Self {
        static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
            Devices::new(
                Driver::in_use,
                Box::new(|ordinal| {
                    let nccl = Libnccl::get()?;
                    let cuda = Box::leak(Box::new(Driver::open(ordinal)?));
                    let kernels = Kernels::new(cuda, &Nvrtc, DiskCache::of_user());
                    Ok(Device::new(ordinal, cuda, nccl, kernels))
                }),
            )
        });
        &DEVICES
    }

    pub fn open(&self, ordinal: i32) -> Result<&'static Device> {
        let mut opened = self.opened.lock();
        if let Some(device) = opened.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device);
        }
        let device = (self.make)(ordinal)?;
        opened.push(device);
        Ok(device)
    }

    pub fn opened(&self) -> Vec<&'static Device> {
        self.opened.lock().clone()
    }

    /// Those on which anyone in the process has a context.
    pub fn in_use(&self) -> Vec<i32> {
        (self.in_use)()
    }

    /// The most ranks that any of the process's groups has on this host. They may share its GPUs.
    pub fn ranks_on_host(&self) -> usize {
        self.ranks_on_host.load(Relaxed)
    }

    pub fn note_ranks_on_host(&self, ranks: usize) {
        self.ranks_on_host.fetch_max(ranks, Relaxed);
    }
}
