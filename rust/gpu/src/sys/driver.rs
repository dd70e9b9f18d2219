//! The real CUDA driver. cudarc gives its types, but does not load it:
//! it would try `libcuda.so` first.

use super::cuda::{Cuda, Event, Function, GpuInfo, Grid, LoadedModule, Stream};
use super::loading::{Binding, driver_function};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use rsccl_core::{Error, Result};
use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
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

fn capture_info(stream: Stream) -> Result<Option<(u64, sys::CUgraph)>> {
    const NONE: sys::CUstreamCaptureStatus =
        sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut status, mut id, mut graph) = (NONE, 0, null_mut());
    let (stream, nodes, count) = (stream.0 as _, null_mut(), null_mut());
    call!(cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, nodes, count))?;
    Ok((status != NONE).then_some((id, graph)))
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
        let (mut name, mut uuid) = ([0u8; 256], sys::CUuuid { bytes: [0; 16] });
        let (mut multiprocessors, mut under_mps) = (0, 0);
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))?;
        call!(cuDeviceGetUuid_v2(&mut uuid, self.device))?;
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
            uuid: u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8)),
            multiprocessors: multiprocessors as usize,
            under_mps: under_mps != 0,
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
        Ok(capture_info(stream)?.map(|(id, _)| id))
    }

    fn tie_to_graph(&self, stream: Stream, token: Box<dyn Any + Send>) -> Result<()> {
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: this is the box leaked below, and the driver calls back once.
            drop(unsafe { Box::from_raw(token.cast::<Box<dyn Any + Send>>()) });
        }
        let (graph, mut object) =
            (capture_info(stream)?.map_or(null_mut(), |info| info.1), null_mut());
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
        call!(cuMemcpyDtoDAsync_v2(to as _, from as _, bytes, stream.0 as _))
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

    fn allocate(&self, bytes: usize) -> Result<usize> {
        // Smaller allocations share a block, which a handle would give away whole.
        let bytes = bytes.next_multiple_of(2 << 20);
        outside_capture(|| {
            let (mut addr, stream) = (0, self.create_stream(true)?.0 as sys::CUstream);
            let zeroed = call!(cuMemAlloc_v2(&mut addr, bytes))
                .and_then(|()| call!(cuMemsetD8Async(addr, 0, bytes, stream)))
                .and_then(|()| call!(cuStreamSynchronize(stream)));
            zeroed.and(call!(cuStreamDestroy_v2(stream))).map(|()| addr as usize)
        })
    }

    fn free(&self, addr: usize) -> Result<()> {
        outside_capture(|| call!(cuMemFree_v2(addr as _)))
    }

    fn export(&self, addr: usize) -> Result<Vec<u8>> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        call!(cuIpcGetMemHandle(&mut handle, addr as _))?;
        Ok(handle.reserved.map(|byte| byte as u8).into())
    }

    fn import(&self, handle: &[u8]) -> Result<usize> {
        let bytes: [u8; 64] =
            handle.try_into().map_err(|error| Error::system("a handle", error))?;
        let (mut addr, handle) = (0, sys::CUipcMemHandle { reserved: bytes.map(|byte| byte as _) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        outside_capture(|| call!(cuIpcOpenMemHandle_v2(&mut addr, handle, flags)))?;
        Ok(addr as usize)
    }

    fn unmap(&self, addr: usize) -> Result<()> {
        outside_capture(|| call!(cuIpcCloseMemHandle(addr as _)))
    }
}
