//! A setting of the C library's allocator.

/// Blocks of this size or more are large.
pub const LARGE_BYTES: usize = 1 << 20;

/// Makes glibc give large blocks back when they are freed, which costs page faults. By itself it comes to keep
/// those of up to 32 MB, for each thread apart, so that every copy of a long row would stay in memory.
#[cfg_attr(all(target_os = "linux", target_env = "gnu"), expect(unsafe_code))]
pub fn return_large_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes no pointers, and these two settings only say where later blocks go.
        unsafe { libc::mallopt(setting, LARGE_BYTES as libc::c_int) };
    }
}
