//! The memory allocator. Training frees and allocates gigabytes at every step; if they go back to the
//! kernel in between, touching fresh pages takes a large share of the time.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay` in `mimalloc.h`, which the bindings do not name.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
const TEN_MINUTES_IN_MS: std::ffi::c_long = 600_000;

/// Holds freed memory for ten minutes, which outlasts a step and an evaluation. Call it before any thread starts.
#[allow(unsafe_code)]
pub(crate) fn keep_freed_memory() {
    // SAFETY: the option exists, and no other thread is reading it.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, TEN_MINUTES_IN_MS) }
}

/// The most bytes that the process has had in memory so far.
#[allow(unsafe_code)]
pub(crate) fn peak_memory() -> usize {
    let mut peak = 0;
    let unasked = std::ptr::null_mut();
    // SAFETY: it writes only through the pointers that are not null.
    unsafe {
        libmimalloc_sys::mi_process_info(unasked, unasked, unasked, unasked, &mut peak, unasked, unasked, unasked)
    }
    peak
}
