//! The APIs through which devices are reached.

use std::fmt;

/// A way to reach a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Api {
    /// The host's processor.
    Cpu,
    /// NVIDIA's driver.
    Cuda,
    /// Vulkan.
    Vulkan,
    /// Apple's Metal.
    Metal,
    /// Direct3D 12.
    Dx12,
    /// OpenCL.
    OpenCl,
    /// AMD's ROCm. It names a card, which computes through another route.
    Rocm,
    /// DirectML. It names an adapter, which computes through Direct3D 12.
    DirectMl,
    /// A back end that the program has registered.
    Custom,
}

impl Api {
    pub(crate) const OF_GPUS: [Self; 7] =
        [Self::Cuda, Self::Vulkan, Self::Metal, Self::Dx12, Self::OpenCl, Self::Rocm, Self::DirectMl];

    /// The name in a device id, such as the `cuda` of `cuda:0`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
            Self::Dx12 => "dx12",
            Self::OpenCl => "opencl",
            Self::Rocm => "rocm",
            Self::DirectMl => "directml",
            Self::Custom => "custom",
        }
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
