//! Lists the adapters of one graphics API without opening them.

use std::fmt;
use std::sync::Mutex;

use surefoot_core::{DeviceKind, Error, ErrorKind, Result};
use surefoot_gpu::{SEE_ROUTES, lock};

use crate::driver::{self, Heap, immediately, without_panic};

/// A native graphics API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    /// On Linux, Windows and FreeBSD.
    Vulkan,
    /// On macOS.
    Metal,
    /// On Windows.
    Dx12,
}

impl Api {
    /// The name in a route, such as the `vulkan` of `vulkan:0`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
            Self::Dx12 => "dx12",
        }
    }

    /// Whether this platform has the API at all.
    pub fn is_compiled(self) -> bool {
        wgpu::Instance::enabled_backend_features().contains(self.backends())
    }

    fn backends(self) -> wgpu::Backends {
        match self {
            Self::Vulkan => wgpu::Backends::VULKAN,
            Self::Metal => wgpu::Backends::METAL,
            Self::Dx12 => wgpu::Backends::DX12,
        }
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// An adapter as its driver describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adapter {
    /// The maker's name for it.
    pub name: String,
    /// Its class. A virtual GPU, or one of no stated class, counts as integrated.
    pub kind: DeviceKind,
    /// The PCI vendor id; 0 where the API gives none.
    pub vendor: u32,
    /// The PCI device id; 0 where the API gives none.
    pub device: u32,
    /// The driver's name and version.
    pub driver: String,
    /// Its PCI address, such as `0000:01:00.0`.
    pub pci: Option<String>,
    /// Vulkan's device UUID, which is also CUDA's.
    pub uuid: Option<[u8; 16]>,
    /// Windows' id for it, which is the same through DXGI, Vulkan and CUDA.
    pub luid: Option<[u8; 8]>,
    /// Which of `f16`, `subgroups` and `matrix` it offers.
    pub features: Vec<&'static str>,
    /// Its memory; empty where the driver does not tell.
    pub heaps: Vec<Heap>,
}

/// Every adapter of `api`, in the order that [`open`](crate::open) counts them. The list is empty
/// where the API's loader or a driver is missing. This loads the drivers, which may crash or hang.
pub fn adapters(api: Api) -> Result<Vec<Adapter>> {
    Ok(enumerate(api)?.iter().map(describe).collect())
}

pub(crate) fn enumerate(api: Api) -> Result<Vec<wgpu::Adapter>> {
    // Vulkan's loader and some drivers race when two threads create instances.
    static CREATING: Mutex<()> = Mutex::new(());

    if !api.is_compiled() {
        let why = format!("{} does not have that API", std::env::consts::OS);

        return Err(Error::new(ErrorKind::Device, format!("cannot use {api}"), why, SEE_ROUTES));
    }
    let _alone = lock(&CREATING);
    let descriptor = wgpu::InstanceDescriptor {
        backends: api.backends(),
        flags: wgpu::InstanceFlags::empty().with_env(),
        #[cfg(windows)]
        backend_options: wgpu::BackendOptions {
            dx12: wgpu::Dx12BackendOptions {
                shader_compiler: crate::hlsl::dxc_library()
                    .map_or(wgpu::Dx12Compiler::Fxc, |dxc_path| wgpu::Dx12Compiler::DynamicDxc { dxc_path }),
                ..Default::default()
            },
            ..Default::default()
        },
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let list = || immediately(wgpu::Instance::new(descriptor).enumerate_adapters(api.backends()));
    without_panic(list).map_err(|why| {
        Error::new(ErrorKind::Device, format!("cannot list the devices of {api}"), why, "Update its drivers.")
    })?
}

pub(crate) fn describe(adapter: &wgpu::Adapter) -> Adapter {
    let (info, facts) = (adapter.get_info(), driver::facts(adapter));
    let features = [
        (wgpu::Features::SHADER_F16, "f16"),
        (wgpu::Features::SUBGROUP, "subgroups"),
        (wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX, "matrix"),
    ];
    let offered = features.into_iter().filter(|&(feature, _)| adapter.features().contains(feature));
    Adapter {
        kind: match info.device_type {
            wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
            wgpu::DeviceType::Cpu => DeviceKind::Software,
            _ => DeviceKind::Integrated,
        },
        vendor: info.vendor,
        device: info.device,
        driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
        pci: Some(info.device_pci_bus_id).filter(|address| !address.is_empty()),
        // Browsers withhold it.
        name: if info.name.is_empty() { "WebGPU adapter".to_owned() } else { info.name },
        uuid: facts.uuid,
        luid: facts.luid,
        features: offered.map(|(_, name)| name).collect(),
        heaps: facts.heaps,
    }
}
