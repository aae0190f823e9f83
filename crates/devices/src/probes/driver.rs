//! The sources of facts about devices.

use serde::{Deserialize, Serialize};

use super::api::Api;
use super::os::Os;

/// Something that is probed. Where two tell the same fact of a card, the earlier is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Driver {
    Cuda,
    Nvml,
    Hip,
    DirectMl,
    Dx12,
    Metal,
    Vulkan,
    OpenCl,
    /// What the kernel's graphics drivers and KFD say in sysfs.
    Sysfs,
    Pci,
}

impl Driver {
    pub const ALL: [Self; 10] = [
        Self::Cuda,
        Self::Nvml,
        Self::Hip,
        Self::DirectMl,
        Self::Dx12,
        Self::Metal,
        Self::Vulkan,
        Self::OpenCl,
        Self::Sysfs,
        Self::Pci,
    ];

    /// Its id in a listing.
    pub fn id(self) -> &'static str {
        self.names().0
    }

    /// Its name in a sentence.
    pub fn name(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Cuda => ("cuda", "CUDA"),
            Self::Nvml => ("nvml", "NVML"),
            Self::Hip => ("rocm", "HIP"),
            Self::DirectMl => ("directml", "DXCore"),
            Self::Dx12 => ("dx12", "DX12"),
            Self::Metal => ("metal", "Metal"),
            Self::Vulkan => ("vulkan", "Vulkan"),
            Self::OpenCl => ("opencl", "OpenCL"),
            Self::Sysfs => ("sysfs", "the kernel's graphics driver"),
            Self::Pci => ("pci", "the PCI bus"),
        }
    }

    /// The route that computes through it, if this build has that back end.
    pub fn route(self) -> Option<Api> {
        match self {
            Self::Cuda if cfg!(feature = "cuda") => Some(Api::Cuda),
            Self::Dx12 if cfg!(feature = "wgpu") => Some(Api::Dx12),
            Self::Metal if cfg!(feature = "wgpu") => Some(Api::Metal),
            Self::Vulkan if cfg!(feature = "wgpu") => Some(Api::Vulkan),
            Self::OpenCl if cfg!(feature = "opencl") => Some(Api::OpenCl),
            _ => None,
        }
    }

    pub fn of(api: Api) -> Option<Self> {
        Self::ALL.into_iter().find(|driver| driver.route() == Some(api))
    }

    /// Whether this build has a GPU back end.
    pub fn any_has_route() -> bool {
        Self::ALL.iter().any(|driver| driver.route().is_some())
    }

    /// Whether this platform may have it, and this build asks it.
    pub fn is_probed_on(self, os: Os) -> bool {
        let is_wanted = match self {
            Self::Dx12 | Self::Metal | Self::Vulkan | Self::OpenCl => self.route().is_some(),
            _ => Self::any_has_route(),
        };
        is_wanted
            && match self {
                Self::Cuda | Self::Hip => matches!(os, Os::Linux | Os::Windows),
                Self::Nvml | Self::Vulkan => matches!(os, Os::Linux | Os::Windows | Os::FreeBsd),
                Self::DirectMl | Self::Dx12 => os == Os::Windows,
                Self::Metal => matches!(os, Os::Mac { .. }),
                Self::Sysfs => os == Os::Linux,
                Self::OpenCl | Self::Pci => os != Os::Other,
            }
    }
}
