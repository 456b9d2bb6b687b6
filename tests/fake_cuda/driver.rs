//! A stand-in for NVIDIA's driver, cuBLASLt and NCCL. It has one device, accepts all work and does none.
//! `FAKE_CUDA_DEVICE` holds that device's compute capability and its KiB of shared memory: `86 99`.
//! `FAKE_CUDA_FAULT` names what goes wrong: `memory`, `version`, `stream` or `network`.
//! `FAKE_CUDA_PEAK` names a file for the most bytes that were allocated at once.

#![allow(non_snake_case)]

use std::alloc::{Layout, alloc_zeroed};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

const SUCCESS: i32 = 0;
const OUT_OF_MEMORY: i32 = 2;
const REMOTE_ERROR: i32 = 6;
const INVALID_VALUE: i32 = 7;
const UNKNOWN: i32 = 999;

/// Functions whose only effect is to set their first argument.
macro_rules! answers {
    ($($name:ident -> $kind:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(out: *mut $kind) -> i32 {
            unsafe { out.write($value) };
            SUCCESS
        }
    )*};
}

macro_rules! does_nothing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            SUCCESS
        }
    )*};
}

const HANDLE: usize = 1;

fn has_fault(name: &str) -> bool {
    std::env::var("FAKE_CUDA_FAULT").is_ok_and(|it| it == name)
}

answers! {
    cuDriverGetVersion -> i32 = if has_fault("version") { 12_040 } else { 13_000 };
    cuDeviceGetCount -> i32 = 1;
    cuDeviceGet -> i32 = 0;
    cuDeviceTotalMem_v2 -> usize = 80 << 30;
    cuDevicePrimaryCtxRetain -> usize = HANDLE;
    cuCtxGetCurrent -> usize = HANDLE;
    cuStreamCreateWithPriority -> usize = HANDLE;
    cuEventCreate -> usize = HANDLE;
    cuModuleGetFunction -> usize = HANDLE;
    cuDeviceGetUuid_v2 -> [u8; 16] = [0; 16];
    ncclCommInitRank -> usize = HANDLE;
    cublasLtCreate -> usize = HANDLE;
    cublasLtMatmulDescCreate -> usize = HANDLE;
    cublasLtMatrixLayoutCreate -> usize = HANDLE;
    cublasLtMatmulPreferenceCreate -> usize = HANDLE;
}

does_nothing! {
    cuInit cuDeviceGetName cuDeviceGetPCIBusId cuDevicePrimaryCtxRelease_v2
    cuCtxSetCurrent cuCtxSynchronize cuCtxGetStreamPriorityRange
    cuStreamSynchronize cuStreamWaitEvent cuStreamDestroy_v2
    cuStreamWaitValue32_v2 cuStreamWriteValue32_v2
    cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2
    cuFuncSetAttribute cuLaunchKernel cuTensorMapEncodeTiled
    cuMemFreeHost cuMemsetD8Async
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoDAsync_v2 cuMemcpy2DAsync_v2
    cublasLtMatmulDescSetAttribute cublasLtMatrixLayoutSetAttribute
    cublasLtMatmulPreferenceSetAttribute cublasLtMatmulPreferenceDestroy
    cublasLtMatmulAlgoConfigGetAttribute
    ncclGetUniqueId ncclCommAbort ncclGroupStart ncclGroupEnd ncclSend ncclRecv
    ncclAllGather ncclReduceScatter ncclAllReduce
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamCreate(out: *mut usize) -> i32 {
    unsafe { out.write(HANDLE) };
    if has_fault("stream") { UNKNOWN } else { SUCCESS }
}

/// The numbers are those of `CUdevice_attribute` in `cuda.h`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetAttribute(out: *mut i32, attribute: i32) -> i32 {
    let device = std::env::var("FAKE_CUDA_DEVICE").unwrap();
    let (capability, shared_kib) = device.split_once(' ').unwrap();
    let [capability, shared_kib] = [capability, shared_kib].map(|it| it.parse::<i32>().unwrap());
    let value = match attribute {
        1..=3 => 1024,      // Threads in a block, and along x and y.
        4 => 64,            // Along z.
        5 => i32::MAX,      // Blocks along x.
        6 | 7 => 65_535,    // Along y and z.
        10 => 32,           // The warp.
        16 => 132,          // Multiprocessors.
        75 => capability / 10,
        76 => capability % 10,
        97 => shared_kib << 10,
        115 => 1, // Memory pools.
        _ => 0,
    };
    unsafe { out.write(value) };
    SUCCESS
}

/// Keeps each module's PTX in the folder `FAKE_CUDA_PTX`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(out: *mut usize, ptx: *const c_char) -> i32 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let folder = std::env::var("FAKE_CUDA_PTX").unwrap();
    let path = format!("{folder}/{}.ptx", COUNT.fetch_add(1, Ordering::Relaxed));
    std::fs::write(path, unsafe { CStr::from_ptr(ptx) }.to_bytes()).unwrap();
    unsafe { out.write(HANDLE) };
    SUCCESS
}

/// The bytes at each address in use.
static ALLOCATED: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

/// No memory lies behind these addresses.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(out: *mut u64, bytes: u64) -> i32 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 40);
    static PEAK: AtomicU64 = AtomicU64::new(0);
    let address = NEXT.fetch_add(bytes.next_multiple_of(512), Ordering::Relaxed);
    unsafe { out.write(address) };
    let mut allocated = ALLOCATED.lock().unwrap();
    allocated.insert(address, bytes);
    let total = allocated.values().sum();
    if let Some(file) = std::env::var_os("FAKE_CUDA_PEAK")
        && PEAK.fetch_max(total, Ordering::Relaxed) < total
    {
        std::fs::write(file, total.to_string()).unwrap();
    }
    let is_full = has_fault("memory") && address > (1 << 40) + (64 << 20);
    if is_full { OUT_OF_MEMORY } else { SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64) -> i32 {
    ALLOCATED.lock().unwrap().remove(&address);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> i32 {
    cuMemFreeAsync(address)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(_result: i32, out: *mut *const c_char) -> i32 {
    unsafe { out.write(c"out of memory".as_ptr()) };
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> i32 {
    unsafe { (free.write(79 << 30), total.write(80 << 30)) };
    SUCCESS
}

/// Every value reads as 2, which passes the check that 1 + 1 can be computed.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(out: *mut f32, _from: u64, bytes: usize) -> i32 {
    (0..bytes / 4).for_each(|at| unsafe { out.add(at).write_unaligned(2.0) });
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(_communicator: usize, out: *mut i32) -> i32 {
    unsafe { out.write(if has_fault("network") { REMOTE_ERROR } else { SUCCESS }) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_result: i32) -> *const c_char {
    c"remote process exited or there was a network error".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAlloc_v2(out: *mut u64, bytes: u64) -> i32 {
    unsafe { cuMemAllocAsync(out, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocHost_v2(out: *mut *mut u8, bytes: usize) -> i32 {
    unsafe { out.write(alloc_zeroed(Layout::from_size_align(bytes.max(1), 512).unwrap())) };
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostAlloc(out: *mut *mut u8, bytes: usize) -> i32 {
    unsafe { cuMemAllocHost_v2(out, bytes) }
}

/// The result is a `cublasLtMatmulHeuristicResult_t`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    _handle: usize,
    _description: usize,
    _a: usize,
    _b: usize,
    _c: usize,
    _d: usize,
    _preference: usize,
    _wanted: i32,
    result: *mut [u8; 96],
    found: *mut i32,
) -> i32 {
    unsafe { (result.write([0; 96]), found.write(1)) };
    SUCCESS
}

/// It refuses the null stream, which products get when CubeCL's own has not been found.
#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    _handle: usize,
    _description: usize,
    _alpha: usize,
    _a: usize,
    _a_layout: usize,
    _b: usize,
    _b_layout: usize,
    _beta: usize,
    _c: usize,
    _c_layout: usize,
    _d: usize,
    _d_layout: usize,
    _algorithm: usize,
    _workspace: usize,
    _workspace_bytes: usize,
    stream: usize,
) -> i32 {
    if stream == HANDLE { SUCCESS } else { INVALID_VALUE }
}
