//! The driver's functions that cudarc and CubeCL call. Their contracts are those of NVIDIA's `cuda.h`.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::block::{Launch, run};
use crate::module::Kernel;
use crate::settings::{LARGEST_UPLOAD, REAL_WEIGHTS, SETTINGS, block_limit, log};
use crate::{Result, memory};

type Status = i32;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const ILLEGAL_ADDRESS: Status = 700;
const OUT_OF_RESOURCES: Status = 701;

/// The least that any GPU with bf16 offers a block.
const MAX_SHARED: usize = 99 << 10;

/// As on a real GPU, a kernel's fault is reported by every later wait.
static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// A context is its device's number plus one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    /// CubeCL follows a failed allocation with a second kind, which must fail too.
    static MUST_FAIL_AGAIN: Cell<bool> = const { Cell::new(false) };
}

fn device() -> usize {
    CONTEXT.get().checked_sub(1).expect("no context is current")
}

fn status(outcome: Result<()>) -> Status {
    outcome.inspect_err(|cause| eprintln!("emulated GPU: {cause}")).map_or(INVALID_VALUE, |()| SUCCESS)
}

fn give<T>(place: *mut T, value: T) -> Status {
    // SAFETY: the caller passes a place for the answer.
    unsafe { place.write(value) };
    SUCCESS
}

fn wait() -> Status {
    log(device(), format_args!("wait"));
    if HAS_FAULTED.load(SeqCst) { ILLEGAL_ADDRESS } else { SUCCESS }
}

fn allocate(place: *mut usize, bytes: usize) -> Status {
    memory::allocate(device(), bytes).map_or(OUT_OF_MEMORY, |start| give(place, start))
}

#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Copy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

/// Each side is an address and the step from row to row.
fn copy(is_upload: bool, [from, to]: [(usize, usize); 2], width: usize, height: usize) -> Status {
    let (start, pitch) = if is_upload { to } else { from };
    log(device(), format_args!("{} {}", if is_upload { "upload" } else { "download" }, width * height));
    LARGEST_UPLOAD.fetch_max(if is_upload { width * height } else { 0 }, SeqCst);
    status(memory::check(&memory::ranges(device()), start, height.saturating_sub(1) * pitch + width).map(|()| {
        for row in 0..height {
            let source = (from.0 + row * from.1) as *const u8;
            let target = (to.0 + row * to.1) as *mut u8;
            // SAFETY: the device's side was checked, and the host's is the caller's promise.
            match block_limit() {
                None => unsafe { target.copy_from(source, width) },
                Some(_) if !is_upload => unsafe { target.write_bytes(0, width) },
                // Weights would fill the host's memory, and decide nothing that is counted.
                Some(_) if width * height >= REAL_WEIGHTS => {}
                Some(_) => unsafe { target.copy_from(source, width) },
            }
        }
    }))
}

fn attribute(number: i32) -> i32 {
    match number {
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX,
        6 | 7 => 65_535,
        10 => 32,
        16 => 132,
        75 => SETTINGS.capability / 10,
        76 => SETTINGS.capability % 10,
        97 => MAX_SHARED as i32,
        _ => 0,
    }
}

fn load(ptx: &str, place: *mut *const Kernel) -> Result<()> {
    let kernel = Kernel::parse(ptx)?;
    if let Some(folder) = &SETTINGS.ptx {
        let mut hasher = DefaultHasher::new();
        ptx.hash(&mut hasher);
        let path = folder.join(format!("{}-{:016x}.ptx", kernel.name, hasher.finish()));
        std::fs::write(path, ptx).map_err(|error| error.to_string())?;
    }
    give(place, Box::into_raw(Box::new(kernel)));
    Ok(())
}

fn launch(launch: &Launch<'_>) -> Status {
    static LAUNCHES: AtomicUsize = AtomicUsize::new(1);
    let Launch { kernel, grid, block, shared, .. } = *launch;
    if SETTINGS.fail_launch == Some(LAUNCHES.fetch_add(1, SeqCst)) {
        return OUT_OF_RESOURCES;
    }
    let threads: usize = block.iter().product();
    if grid.contains(&0) || grid[1].max(grid[2]) > 65_535 || !(1..=1024).contains(&threads) || shared > MAX_SHARED {
        return status(Err(format!("{}: {grid:?} blocks of {block:?} with {shared} shared bytes", kernel.name)));
    }
    if SETTINGS.skip.as_ref().is_some_and(|part| kernel.name.contains(part)) {
        return SUCCESS;
    }
    match run(launch, memory::ranges(device())) {
        Ok([loaded, stored]) => log(device(), format_args!("launch {} {loaded} {stored}", kernel.name)),
        Err(cause) => {
            eprintln!("emulated GPU: {}: {cause}", kernel.name);
            HAS_FAULTED.store(true, SeqCst);
        }
    }
    SUCCESS
}

macro_rules! export {
    ($(fn $name:ident($($argument:tt: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> Status $body
    )*};
}

// SAFETY: each pointer is what `cuda.h` says that the caller passes.
export! {
    fn cuInit(_: u32) { if SETTINGS.count == 0 { NO_DEVICE } else { SUCCESS } }
    fn cuDriverGetVersion(place: *mut i32) { give(place, 13_000) }
    fn cuGetErrorString(_: Status, place: *mut *const c_char) { give(place, c"emulated".as_ptr()) }
    fn cuDeviceGetCount(place: *mut i32) { give(place, SETTINGS.count) }
    fn cuDeviceGet(place: *mut i32, number: i32) {
        if (0..SETTINGS.count).contains(&number) { give(place, number) } else { INVALID_DEVICE }
    }
    fn cuDeviceGetName(place: *mut [u8; 13], _: i32, _: i32) { give(place, *b"emulated GPU\0") }
    fn cuDeviceGetAttribute(place: *mut i32, number: i32, _: i32) { give(place, attribute(number)) }
    fn cuDeviceTotalMem_v2(place: *mut usize, _: i32) { give(place, SETTINGS.memory) }
    fn cuDevicePrimaryCtxRetain(place: *mut usize, number: i32) { give(place, number as usize + 1) }
    fn cuDevicePrimaryCtxRelease_v2(_: i32) { SUCCESS }
    fn cuCtxGetCurrent(place: *mut usize) { give(place, CONTEXT.get()) }
    fn cuCtxSetCurrent(context: usize) {
        CONTEXT.set(context);
        SUCCESS
    }

    fn cuStreamCreate(place: *mut usize, _: u32) { give(place, 1) }
    fn cuStreamWaitEvent(_: usize, _: usize, _: u32) { SUCCESS }
    fn cuEventCreate(place: *mut usize, _: u32) { give(place, CONTEXT.get()) }
    fn cuEventRecord(_: usize, _: usize) { SUCCESS }
    fn cuEventDestroy_v2(_: usize) { SUCCESS }
    fn cuEventSynchronize(context: usize) {
        let own = CONTEXT.replace(context);
        let status = wait();
        CONTEXT.set(own);
        status
    }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        give(free, SETTINGS.memory - memory::used(device()));
        give(total, SETTINGS.memory)
    }
    fn cuMemAllocAsync(place: *mut usize, bytes: usize, _: usize) {
        static ALLOCATIONS: AtomicUsize = AtomicUsize::new(1);
        MUST_FAIL_AGAIN.set(SETTINGS.fail_allocation == Some(ALLOCATIONS.fetch_add(1, SeqCst)));
        if MUST_FAIL_AGAIN.get() { OUT_OF_MEMORY } else { allocate(place, bytes) }
    }
    fn cuMemAlloc_v2(place: *mut usize, bytes: usize) {
        if !MUST_FAIL_AGAIN.take() {
            return allocate(place, bytes);
        }
        log(device(), format_args!("refuse {bytes}"));
        OUT_OF_MEMORY
    }
    fn cuMemFreeAsync(start: usize, _: usize) { status(memory::free(start)) }
    fn cuMemFree_v2(start: usize) { status(memory::free(start)) }
    fn cuMemAllocHost_v2(place: *mut *mut c_void, bytes: usize) {
        log(device(), format_args!("pin {bytes}"));
        give(place, memory::reserve(bytes))
    }
    fn cuMemFreeHost(_: usize) { SUCCESS }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, _: usize) { copy(true, [(from, 0), (to, 0)], bytes, 1) }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, _: usize) { copy(false, [(from, 0), (to, 0)], bytes, 1) }
    fn cuMemcpy2DAsync_v2(request: *const Copy2D, _: usize) {
        const HOST: u32 = 1;
        let Copy2D { from, to, width, height } = unsafe { &*request };
        let place = |side: &Side| (if side.kind == HOST { side.host } else { side.device }, side.pitch);
        copy(from.kind == HOST, [from, to].map(place), *width, *height)
    }

    fn cuModuleLoadData(place: *mut *const Kernel, ptx: *const c_char) {
        status(load(&unsafe { CStr::from_ptr(ptx) }.to_string_lossy(), place))
    }
    fn cuModuleGetFunction(place: *mut *const Kernel, module: *const Kernel, _: *const c_char) { give(place, module) }
    fn cuFuncSetAttribute(_: *const Kernel, _: i32, _: i32) { SUCCESS }
    fn cuLaunchKernel(
        kernel: *const Kernel, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, _: usize, arguments: *const *const u8, _: usize
    ) {
        let kernel = unsafe { &*kernel };
        let mut param = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.parameters.iter().enumerate() {
            param[place.clone()].copy_from_slice(unsafe { std::slice::from_raw_parts(*arguments.add(index), place.len()) });
        }
        let [grid, block] = [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]].map(|sizes| sizes.map(|size| size as usize));
        launch(&Launch { kernel, grid, block, shared: shared as usize, param })
    }
}
