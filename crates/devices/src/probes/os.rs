//! The operating systems, and the routes that each prefers.

use super::api::Api;
use super::host;

/// An operating system, as far as devices differ by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Os {
    Linux,
    Windows,
    Mac { intel: bool, version: Option<u32> },
    FreeBsd,
    Other,
}

impl Os {
    pub fn host() -> Self {
        match std::env::consts::OS {
            "linux" | "android" => Self::Linux,
            "windows" => Self::Windows,
            "macos" => {
                let version = host::os_version().and_then(|text| text.split('.').next()?.parse().ok());
                Self::Mac { intel: cfg!(target_arch = "x86_64") && !is_rosetta(), version }
            }
            "freebsd" => Self::FreeBsd,
            _ => Self::Other,
        }
    }

    /// Whether a GPU that shares the host's memory can have only what the host has free. macOS keeps few pages idle,
    /// and makes room for all of Metal's recommended working set by giving up cached ones and compressing others.
    pub fn shares_only_free_memory(self) -> bool {
        !matches!(self, Self::Mac { .. })
    }

    /// The routes that are tried unasked, best first. Any other is used only when it is named.
    pub fn routes(self) -> &'static [Api] {
        match self {
            Self::Linux => &[Api::Cuda, Api::Vulkan, Api::OpenCl],
            // DX12 has no matrix units, and without DXC neither subgroups nor a quick compiler.
            Self::Windows => &[Api::Cuda, Api::Vulkan, Api::Dx12],
            Self::Mac { intel: false, .. } => &[Api::Metal],
            Self::FreeBsd => &[Api::OpenCl, Api::Vulkan],
            Self::Mac { .. } | Self::Other => &[],
        }
    }
}

/// Whether this is an Intel build on Apple Silicon.
fn is_rosetta() -> bool {
    host::name_and_vendor().is_some_and(|[name, _]| name.contains("Apple"))
}
