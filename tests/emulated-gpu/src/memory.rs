//! The devices' allocations, and the address spaces that a block sees.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use crate::Result;
use crate::settings::{SETTINGS, block_limit, log};

/// Every float format reads these bytes as NaN.
pub(crate) const POISON: u8 = 0xff;
/// Of a larger allocation only the start is poisoned, so that the rest needs no real memory.
const MAX_POISONED: usize = 32 << 20;
/// Follows each allocation, so that running past its end reaches no other.
const GAP: usize = 1 << 20;
/// A generic address has its space in the bits from this one up.
const WINDOW_BITS: u32 = 56;

unsafe extern "C" {
    fn mmap(address: *mut c_void, length: usize, protection: i32, flags: i32, file: i32, offset: i64) -> *mut c_void;
    fn munmap(address: *mut c_void, length: usize) -> i32;
}

struct Allocation {
    device: usize,
    bytes: usize,
}

fn allocations() -> MutexGuard<'static, BTreeMap<usize, Allocation>> {
    static BY_ADDRESS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());
    BY_ADDRESS.lock().expect("a panic aborts")
}

/// The addresses that `device` holds, in order.
pub(crate) fn ranges(device: usize) -> Vec<Range<usize>> {
    allocations().iter().filter(|(_, own)| own.device == device).map(|(&start, own)| start..start + own.bytes).collect()
}

pub(crate) fn used(device: usize) -> usize {
    ranges(device).iter().map(Range::len).sum()
}

/// Zeroed pages that cost nothing until they are touched.
pub(crate) fn reserve(bytes: usize) -> *mut c_void {
    const READ_WRITE: i32 = 3;
    const PRIVATE_ANONYMOUS_UNRESERVED: i32 = 0x4022;
    // SAFETY: a new anonymous mapping touches nothing that exists.
    let start = unsafe { mmap(std::ptr::null_mut(), bytes + GAP, READ_WRITE, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0) };
    assert!(start as isize != -1, "cannot map {bytes} bytes");
    start
}

/// A device's address is the host's. `None` if the device is full.
pub(crate) fn allocate(device: usize, bytes: usize) -> Option<usize> {
    let total = Some(used(device) + bytes).filter(|&total| total <= SETTINGS.memory)?;
    let start = reserve(bytes);
    let poisoned = if block_limit().is_some() { 0 } else { bytes.min(MAX_POISONED) };
    // SAFETY: the mapping is at least this long.
    unsafe { start.write_bytes(POISON, poisoned) };
    allocations().insert(start as usize, Allocation { device, bytes });
    log(device, format_args!("allocate {bytes} {total}"));
    Some(start as usize)
}

pub(crate) fn free(start: usize) -> Result<()> {
    let Allocation { bytes, .. } = allocations().remove(&start).ok_or("freeing what was not allocated")?;
    // SAFETY: `allocate` mapped it, and it is no longer listed.
    unsafe { munmap(start as *mut c_void, bytes + GAP) };
    Ok(())
}

pub(crate) fn check(ranges: &[Range<usize>], address: usize, bytes: usize) -> Result<()> {
    match ranges.get(ranges.partition_point(|range| range.end <= address)) {
        Some(range) if range.start <= address && address + bytes <= range.end => Ok(()),
        _ => Err(format!("{bytes} bytes at {address:#x} are outside the device's allocations")),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Space {
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    /// What makes its addresses generic.
    pub(crate) fn window(self) -> u64 {
        (self as u64) << WINDOW_BITS
    }
}

pub(crate) struct Spaces {
    pub global: Vec<Range<usize>>,
    pub shared: Vec<u8>,
    /// Each thread's own.
    pub local: Vec<Vec<u8>>,
    pub param: Vec<u8>,
    /// Bytes of global memory.
    pub loaded: usize,
    pub stored: usize,
}

/// One thread's load or store.
pub(crate) struct Access {
    /// `None` for a generic address.
    pub space: Option<Space>,
    pub address: u64,
    pub bytes: usize,
    pub thread: usize,
    pub is_store: bool,
}

impl Spaces {
    pub(crate) fn at(&mut self, Access { space, address, bytes, thread, is_store }: Access) -> Result<&mut [u8]> {
        let all = [Space::Global, Space::Shared, Space::Local, Space::Param];
        let space = space.or(all.get((address >> WINDOW_BITS) as usize).copied()).ok_or("a wild address")?;
        if address as usize & (bytes - 1) != 0 {
            return Err(format!("{bytes} bytes at {address:#x} of {space:?} memory are misaligned"));
        }
        let held = match space {
            Space::Global => {
                check(&self.global, address as usize, bytes)?;
                *(if is_store { &mut self.stored } else { &mut self.loaded }) += bytes;
                // SAFETY: it is within an allocation of this device, and only this device's thread frees those.
                return Ok(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) });
            }
            Space::Shared => &mut self.shared,
            Space::Local => &mut self.local[thread],
            Space::Param => &mut self.param,
        };
        let start = address as u32 as usize;
        held.get_mut(start..start + bytes)
            .ok_or_else(|| format!("{bytes} bytes at {start} are outside {space:?} memory"))
    }
}
