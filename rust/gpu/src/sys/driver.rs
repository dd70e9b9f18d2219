//! The real CUDA driver. cudarc gives its types, but does not load it:
//! it would try `libcuda.so` first.

use super::cuda::{
    Cuda, Event, Function, GpuInfo, GpuPlace, GraphRecord, Grid, LoadedModule, Stream, whole_pages,
};
use super::loading::{Binding, driver_function};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use rsccl_core::{Error, Result};
use std::any::Any;
use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;

/// Calls a driver function, and gives its status if the driver has it.
macro_rules! status {
    (@type_of $arg:expr) => { _ };
    ($function:ident($($arg:expr),*)) => {{
        static ADDRESS: OnceLock<usize> = OnceLock::new();
        let binding: unsafe fn($(status!(@type_of $arg)),*) -> CUresult = sys::$function;
        // SAFETY: cudarc's function has the name and the arguments of the driver's.
        match unsafe { binding.in_driver(stringify!($function), &ADDRESS) } {
            // SAFETY: out-parameters point to live locals, handles came from this driver and are
            // never destroyed, and whoever submits an operation vouches for its device addresses.
            Ok(function) => Ok(unsafe { function($($arg),*) }),
            Err(error) => Err(error),
        }
    }};
}

/// Calls a driver function and names it in the error.
macro_rules! call {
    ($function:ident($($arg:expr),* $(,)?)) => {
        status!($function($($arg),*)).and_then(|status| check(status, stringify!($function)))
    };
}

// It uses the macros above.
pub mod runtime;

#[inline]
fn check(status: CUresult, function: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(failure(status, function)),
    }
}

#[cold]
fn failure(status: CUresult, function: &str) -> Error {
    let mut text = std::ptr::null();
    let text = match status!(cuGetErrorString(status, &mut text)) {
        // SAFETY: the driver gave a static string.
        Ok(CUresult::CUDA_SUCCESS) => unsafe { CStr::from_ptr(text) },
        _ => c"unknown",
    };
    Error::system(function, format_args!("DriverError({status:?}, {text:?})"))
}

/// A device's primary context, which is also the one that torch uses.
pub struct Driver {
    device: i32,
    context: usize,
    capability: i32,
}

impl Driver {
    /// The devices whose primary context exists. It does not start the driver.
    pub fn in_use() -> Vec<i32> {
        let is_active = |&ordinal: &i32| {
            let (mut device, mut flags, mut active) = (0, 0, 0);
            call!(cuDeviceGet(&mut device, ordinal)).is_ok()
                && call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)).is_ok()
                && active != 0
        };
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count))
            .map_or(Vec::new(), |()| (0..count).filter(is_active).collect())
    }

    pub fn open(ordinal: i32) -> Result<Self> {
        let (mut device, mut context, mut major, mut minor) = (0, null_mut(), 0, 0);
        call!(cuInit(0))?;
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        for (value, attribute) in [
            (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        ] {
            call!(cuDeviceGetAttribute(value, attribute, device))?;
        }
        Ok(Self { device, context: context as usize, capability: major * 10 + minor })
    }
}

/// Makes calls that are no stream work, and so are harmless in the middle of a capture.
fn outside_capture<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    let result = calls();
    call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    result
}

const NOT_CAPTURING: sys::CUstreamCaptureStatus =
    sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

struct Capture {
    id: u64,
    graph: sys::CUgraph,
    /// What the stream's next node would come after.
    last_nodes: Vec<usize>,
}

fn capture_info(stream: Stream) -> Result<Option<Capture>> {
    let (mut status, mut id, mut graph) = (NOT_CAPTURING, 0, null_mut());
    let (stream, mut nodes, mut count) = (stream.0 as _, null(), 0);
    call!(cuStreamGetCaptureInfo_v2(
        stream,
        &mut status,
        &mut id,
        &mut graph,
        &mut nodes,
        &mut count
    ))?;
    // SAFETY: the driver's array has `count` nodes, and lasts until the next call on the stream.
    let last_nodes = (0..count).map(|index| unsafe { *nodes.add(index) } as usize);
    Ok((status != NOT_CAPTURING).then(|| Capture { id, graph, last_nodes: last_nodes.collect() }))
}

impl Cuda for Driver {
    fn enter(&self) -> Result<bool> {
        let mut current = null_mut();
        call!(cuCtxGetCurrent(&mut current))?;
        let differs = current as usize != self.context;
        if differs {
            call!(cuCtxPushCurrent_v2(self.context as _))?;
        }
        Ok(differs)
    }

    fn leave(&self) {
        // This fails only once the driver is shutting down.
        let _ = call!(cuCtxPopCurrent_v2(&mut null_mut()));
    }

    fn ignore_captures(&self) {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let _ = call!(cuThreadExchangeStreamCaptureMode(&mut mode));
    }

    fn capability(&self) -> i32 {
        self.capability
    }

    fn info(&self) -> Result<GpuInfo> {
        /// Newer than the bindings. Older drivers refuse it, and then MPS goes unnoticed.
        const MPS_ENABLED: u32 = 133;
        let mut name = [0u8; 256];
        let (mut multiprocessors, mut under_mps) = (0, 0);
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))?;
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        call!(cuDeviceGetAttribute(&mut multiprocessors, attribute, self.device))?;
        type GetAttribute = unsafe extern "C" fn(*mut i32, u32, i32) -> i32;
        // SAFETY: the driver is loaded, and this is the function's type with plain integers.
        unsafe {
            let get: GetAttribute = driver_function("cuDeviceGetAttribute")?;
            get(&mut under_mps, MPS_ENABLED, self.device);
        }
        Ok(GpuInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid: uuid(self.device)?,
            multiprocessors: multiprocessors as usize,
            under_mps: under_mps != 0,
            place: self.place()?,
        })
    }

    fn gpus_in_sight(&self) -> usize {
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count)).map_or(1, |()| count as usize)
    }

    fn create_stream(&self, high_priority: bool) -> Result<Stream> {
        let (mut stream, mut lowest, mut highest) = (null_mut(), 0, 0);
        call!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let priority = if high_priority { highest } else { lowest };
        call!(cuStreamCreateWithPriority(&mut stream, flags, priority))?;
        Ok(Stream(stream as usize))
    }

    fn create_event(&self, timed: bool) -> Result<Event> {
        let mut event = null_mut();
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        call!(cuEventCreate(&mut event, flags))?;
        Ok(Event(event as usize))
    }

    fn record(&self, event: Event, stream: Stream) -> Result<()> {
        call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        match status!(cuEventQuery(event.0 as _))? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "cuEventQuery").map(|()| true),
        }
    }

    fn milliseconds_between(&self, start: Event, end: Event) -> Result<f32> {
        let mut elapsed = 0.0;
        call!(cuEventElapsedTime(&mut elapsed, start.0 as _, end.0 as _))?;
        Ok(elapsed)
    }

    fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        // The default stream cannot capture.
        if stream == Stream::DEFAULT {
            return Ok(None);
        }
        Ok(capture_info(stream)?.map(|capture| capture.id))
    }

    fn is_outside_capture(&self, stream: Stream) -> bool {
        let mut status = NOT_CAPTURING;
        call!(cuStreamIsCapturing(stream.0 as _, &mut status)).is_ok() && status == NOT_CAPTURING
    }

    fn wait_in_graph(&self, stream: Stream, event: Event) -> Result<()> {
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, external))
    }

    fn record_in_graph(
        &self,
        event: Event,
        stream: Stream,
        earlier: Option<GraphRecord>,
    ) -> Result<GraphRecord> {
        let ended = || Error::system("adding to a graph", "its capture has ended");
        let Capture { graph, last_nodes: after, .. } = capture_info(stream)?.ok_or_else(ended)?;
        let mut node = null_mut();
        // A capture lets nodes be added and edges be changed, but no node be removed.
        match earlier {
            None => call!(cuGraphAddEventRecordNode(&mut node, graph, null(), 0, event.0 as _))?,
            Some(earlier) => {
                node = earlier.node as _;
                for from in earlier.after {
                    call!(cuGraphRemoveDependencies(graph, &(from as _), &node, 1))?;
                }
            }
        }
        for &from in &after {
            call!(cuGraphAddDependencies(graph, &(from as _), &node, 1))?;
        }
        Ok(GraphRecord { node: node as usize, after })
    }

    fn tie_to_graph(&self, stream: Stream, token: Box<dyn Any + Send>) -> Result<()> {
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: this is the box leaked below, and the driver calls back once.
            drop(unsafe { Box::from_raw(token.cast::<Box<dyn Any + Send>>()) });
        }
        let (graph, mut object) =
            (capture_info(stream)?.map_or(null_mut(), |capture| capture.graph), null_mut());
        let token = Box::into_raw(Box::new(token)).cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        call!(cuUserObjectCreate(&mut object, token, Some(release), 1, no_sync))?;
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        call!(cuGraphRetainUserObject(graph, object, 1, hand_over))
    }

    fn shared_words(&self) -> Result<&'static [AtomicU32]> {
        const WORDS: usize = 1024;
        let mut page = null_mut();
        outside_capture(|| {
            call!(cuMemHostAlloc(&mut page, WORDS * 4, sys::CU_MEMHOSTALLOC_DEVICEMAP))
        })?;
        // SAFETY: the allocation is page-aligned, of this length, and never freed.
        unsafe {
            page.cast::<u32>().write_bytes(0, WORDS);
            Ok(std::slice::from_raw_parts(page.cast(), WORDS))
        }
    }

    fn write_word(&self, stream: Stream, addr: usize, value: u32) -> Result<()> {
        call!(cuStreamWriteValue32_v2(stream.0 as _, addr as _, value, 0))
    }

    fn wait_for_word(&self, stream: Stream, addr: usize, least: i32) -> Result<()> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        call!(cuStreamWaitValue32_v2(stream.0 as _, addr as _, least as u32, at_least))
    }

    fn copy(&self, stream: Stream, from: usize, to: usize, bytes: usize) -> Result<()> {
        if bytes == 0 || from == to {
            return Ok(());
        }
        call!(cuMemcpyAsync(to as _, from as _, bytes, stream.0 as _))
    }

    fn load_module(&self, image: &[u8]) -> Result<LoadedModule> {
        let mut module = null_mut();
        outside_capture(|| call!(cuModuleLoadData(&mut module, image.as_ptr().cast())))?;
        Ok(LoadedModule(module as usize))
    }

    fn function(&self, module: LoadedModule, entry: &CStr) -> Result<Function> {
        let mut function = null_mut();
        outside_capture(|| {
            call!(cuModuleGetFunction(&mut function, module.0 as _, entry.as_ptr()))
        })?;
        Ok(Function(function as usize))
    }

    fn run(
        &self,
        stream: Stream,
        function: Function,
        grid: Grid,
        argument: *const (),
    ) -> Result<()> {
        let mut arguments = [argument as *mut c_void];
        call!(cuLaunchKernel(
            function.0 as _,
            grid.blocks as u32,
            1,
            1,
            grid.threads as u32,
            1,
            1,
            0,
            stream.0 as _,
            arguments.as_mut_ptr(),
            null_mut()
        ))
    }

    fn allocate(&self, bytes: usize, at: Option<usize>) -> Result<(usize, OwnedFd)> {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: self.location(),
            win32HandleMetaData: null_mut(),
            // SAFETY: they are integers, and zero asks for nothing special.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let (mut handle, mut raw, bytes) = (0, -1, whole_pages(bytes));
        outside_capture(|| {
            call!(cuMemCreate(&mut handle, bytes, &properties, 0))?;
            let handle = Allocation(handle);
            call!(cuMemExportToShareableHandle((&raw mut raw).cast(), handle.0, DESCRIPTOR, 0))?;
            // SAFETY: the driver has just opened it, and leaves it to the caller.
            let descriptor = unsafe { OwnedFd::from_raw_fd(raw) };
            let (addr, stream) = (self.map(&handle, bytes, at)?, self.create_stream(true)?.0 as _);
            let zeroed = call!(cuMemsetD8Async(addr as _, 0, bytes, stream))
                .and_then(|()| call!(cuStreamSynchronize(stream)));
            zeroed.and(call!(cuStreamDestroy_v2(stream))).map(|()| (addr, descriptor))
        })
    }

    fn import(&self, descriptor: BorrowedFd, bytes: usize, at: Option<usize>) -> Result<usize> {
        let (mut handle, raw) = (0, descriptor.as_raw_fd() as usize as *mut c_void);
        outside_capture(|| {
            call!(cuMemImportFromShareableHandle(&mut handle, raw, DESCRIPTOR))?;
            self.map(&Allocation(handle), whole_pages(bytes), at)
        })
    }

    fn unmap(&self, addresses: &[usize], bytes: usize) -> Result<()> {
        outside_capture(|| {
            wait_for_device()?;
            addresses.iter().try_for_each(|&addr| call!(cuMemUnmap(addr as _, whole_pages(bytes))))
        })
    }

    fn free_range(&self, addr: usize, bytes: usize) -> Result<()> {
        outside_capture(|| call!(cuMemAddressFree(addr as _, whole_pages(bytes))))
    }

    fn pin(&self, addr: usize, bytes: usize) -> Result<()> {
        let (flags, mut on_gpu) = (sys::CU_MEMHOSTREGISTER_DEVICEMAP, 0);
        outside_capture(|| {
            call!(cuMemHostRegister_v2(addr as _, bytes, flags))?;
            call!(cuMemHostGetDevicePointer_v2(&mut on_gpu, addr as _, 0))?;
            if on_gpu as usize == addr {
                return Ok(());
            }
            call!(cuMemHostUnregister(addr as _))?;
            Err(Error::unsupported("this GPU cannot reach pinned memory at the host's address"))
        })
    }

    fn unpin(&self, addr: usize) -> Result<()> {
        outside_capture(|| wait_for_device().and_then(|()| call!(cuMemHostUnregister(addr as _))))
    }
}

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Freeing waits for the device. Unlike `cuCtxSynchronize`, it breaks no capture.
fn wait_for_device() -> Result<()> {
    let mut spare = 0;
    match call!(cuMemAlloc_v2(&mut spare, 1)) {
        Ok(()) => call!(cuMemFree_v2(spare)),
        Err(_out_of_memory) => call!(cuCtxSynchronize()),
    }
}

/// A hold on physical memory. A mapping is another.
struct Allocation(sys::CUmemGenericAllocationHandle);

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = call!(cuMemRelease(self.0));
    }
}

fn uuid(device: i32) -> Result<u128> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
    Ok(u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)))
}

impl Driver {
    fn place(&self) -> Result<GpuPlace> {
        let (mut driver, mut bus) = (0, [0u8; 32]);
        call!(cuDriverGetVersion(&mut driver))?;
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, self.device))?;
        let bus = CStr::from_bytes_until_nul(&bus).unwrap_or_default().to_string_lossy();
        let folder = std::fs::canonicalize(format!("/sys/bus/pci/devices/{}", bus.to_lowercase()));
        let folder = folder.unwrap_or_default();
        let steps = folder.iter().map(|step| step.to_string_lossy().into_owned());
        // PCIe has no atomics between GPUs.
        let has_nvlink = |&other: &i32| {
            let atomics =
                sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
            let mut value = 0;
            other != self.device
                && call!(cuDeviceGetP2PAttribute(&mut value, atomics, self.device, other)).is_ok()
                && value != 0
        };
        let node = std::fs::read_to_string(folder.join("numa_node")).ok();
        Ok(GpuPlace {
            driver,
            numa_node: node.and_then(|text| text.trim().parse().ok()),
            pci_path: steps.skip_while(|step| !step.starts_with("pci")).collect(),
            nvlink_peers: (0..self.gpus_in_sight() as i32)
                .filter(has_nvlink)
                .map(uuid)
                .collect::<Result<_>>()?,
        })
    }

    fn location(&self) -> sys::CUmemLocation {
        sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.device,
        }
    }

    fn map(&self, allocation: &Allocation, bytes: usize, at: Option<usize>) -> Result<usize> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        let mut addr = at.unwrap_or(0) as _;
        if at.is_none() {
            call!(cuMemAddressReserve(&mut addr, bytes, 0, 0, 0))?;
        }
        let mapped = call!(cuMemMap(addr, bytes, 0, allocation.0, 0))
            .and_then(|()| call!(cuMemSetAccess(addr, bytes, &access, 1)));
        // GPUs without peer access get this far, and a mapping would keep the memory for ever.
        mapped.map(|()| addr as usize).inspect_err(|_| {
            let _ = call!(cuMemUnmap(addr, bytes));
            if at.is_none() {
                let _ = call!(cuMemAddressFree(addr, bytes));
            }
        })
    }
}
