//! The host's processor and memory.

use std::path::Path;

use surefoot_core::Memory;

use super::cgroup;

/// What `sysinfo` tells, which a browser does not.
#[cfg(not(target_family = "wasm"))]
mod system {
    use sysinfo::{CpuRefreshKind, MemoryRefreshKind, System};

    pub fn useful_cores() -> Option<usize> {
        crate::probes::cores::of_hybrid().or_else(System::physical_core_count)
    }

    pub fn total_and_free() -> (u64, u64) {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        // On macOS and FreeBSD, what sysinfo calls available leaves out pages that can be reclaimed.
        let unused = system.total_memory().saturating_sub(system.used_memory());
        (system.total_memory(), system.available_memory().max(unused))
    }

    pub fn name_and_vendor() -> Option<[String; 2]> {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        system.cpus().first().map(|cpu| [cpu.brand(), cpu.vendor_id()].map(|text| text.trim().to_owned()))
    }

    pub fn os_version() -> Option<String> {
        System::os_version()
    }

    pub fn os_and_kernel() -> Option<String> {
        Some(format!("{}, kernel {}", System::long_os_version()?, System::kernel_version()?))
    }

    /// Some systems work it out from the clock, so its seconds waver.
    pub fn boot_minute() -> u64 {
        System::boot_time() / 60
    }
}

#[cfg(target_family = "wasm")]
mod system {
    pub fn useful_cores() -> Option<usize> {
        None
    }

    pub fn total_and_free() -> (u64, u64) {
        (0, 0)
    }

    pub fn name_and_vendor() -> Option<[String; 2]> {
        None
    }

    pub fn os_version() -> Option<String> {
        None
    }

    pub fn os_and_kernel() -> Option<String> {
        None
    }

    pub fn boot_minute() -> u64 {
        0
    }
}

pub(crate) use system::{boot_minute, name_and_vendor, os_and_kernel, os_version};

/// One thread for each physical core that this process may use, within its CPU quota, but none for
/// efficiency cores that would hold the others back.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    cgroup::limit_threads(Path::new("/"), allowed.min(system::useful_cores().unwrap_or(allowed)))
}

/// The host's memory now, within this process's limits.
pub fn host_memory() -> Option<Memory> {
    let (total, free) = system::total_and_free();
    (total > 0).then(|| cgroup::limit_memory(Path::new("/"), Memory { total, free: free.min(total) }))
}

pub(crate) fn instruction_sets() -> Vec<String> {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    macro_rules! detected {
        ($detect:ident: $($name:tt)*) => { [$(($name, std::arch::$detect!($name))),*] };
    }
    #[cfg(target_arch = "x86_64")]
    let sets = detected!(is_x86_feature_detected: "avx" "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512vnni" "avx512bf16" "avx512fp16");
    #[cfg(target_arch = "aarch64")]
    let sets = detected!(is_aarch64_feature_detected: "neon" "fp16" "dotprod" "i8mm" "bf16" "sve" "sve2");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let sets = [("simd128", cfg!(target_feature = "simd128"))];
    sets.into_iter().filter(|&(_, is_there)| is_there).map(|(name, _)| name.to_owned()).collect()
}
