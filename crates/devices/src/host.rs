//! The host's processor and memory.

use std::path::Path;

use surefoot_core::Memory;

use crate::cgroup;

/// One thread for each physical core that this process may use, within its CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    #[cfg(not(target_family = "wasm"))]
    let allowed = allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed));
    cgroup::cpu_quota(Path::new("/")).map_or(allowed, |quota| allowed.min(quota as usize)).max(1)
}

/// The host's memory now, within this process's limits.
pub fn host_memory() -> Option<Memory> {
    #[cfg(not(target_family = "wasm"))]
    {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let memory = Memory { total: system.total_memory(), free: system.available_memory() };
        (memory.total > 0).then(|| cgroup::limit_memory(Path::new("/"), memory))
    }
    #[cfg(target_family = "wasm")]
    None
}
