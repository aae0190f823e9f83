//! The sources of facts about devices, and where each is looked for.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::machine::{Machine, Os, entries};
use crate::request::Api;

/// Where distributions, WSL, container runtimes and ROCm put drivers, whether the loader knows or not.
const LIBRARY_FOLDERS: &str = "/usr/lib/wsl/lib /usr/lib/x86_64-linux-gnu /usr/lib/aarch64-linux-gnu \
    /usr/lib64 /usr/lib /usr/local/nvidia/lib64 /run/opengl-driver/lib /usr/lib64-nvidia \
    /usr/lib/aarch64-linux-gnu/nvidia /usr/lib/aarch64-linux-gnu/tegra /opt/rocm/lib /usr/local/lib";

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

    /// Its id in a listing, and its name in a sentence.
    pub fn names(self) -> (&'static str, &'static str) {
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

    /// Whether this platform may have it, and this build asks it.
    pub fn is_probed_on(self, os: Os) -> bool {
        let is_wanted = match self {
            Self::Dx12 | Self::Metal | Self::Vulkan | Self::OpenCl => self.route().is_some(),
            _ => Self::ALL.iter().any(|driver| driver.route().is_some()),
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

    fn file_names(self, os: Os) -> &'static [&'static str] {
        match (self, os) {
            (Self::Cuda, Os::Windows) => &["nvcuda.dll"],
            (Self::Nvml, Os::Windows) => &["nvml.dll"],
            (Self::Hip, Os::Windows) => &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"],
            (Self::Vulkan, Os::Windows) => &["vulkan-1.dll"],
            (Self::OpenCl, Os::Windows) => &["OpenCL.dll"],
            (Self::DirectMl, _) => &["dxcore.dll"],
            (Self::Cuda, _) => &["libcuda.so.1", "libcuda.so"],
            (Self::Nvml, _) => &["libnvidia-ml.so.1"],
            (Self::Hip, _) => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
            (Self::Vulkan, _) => &["libvulkan.so.1"],
            (Self::OpenCl, _) => &["libOpenCL.so.1", "libOpenCL.so"],
            _ => &[],
        }
    }

    /// Its library's files, each once, in the order in which they are tried.
    pub fn files(self, machine: &Machine) -> Vec<PathBuf> {
        let folders: Vec<PathBuf> = if machine.os == Os::Windows {
            let below = |variable, folder| Some(PathBuf::from(machine.setting(variable)?).join(folder));
            let folders = [("SYSTEMROOT", "System32"), ("PROGRAMFILES", r"NVIDIA Corporation\NVSMI")];
            folders.into_iter().filter_map(|(variable, folder)| below(variable, folder)).collect()
        } else {
            let usual = LIBRARY_FOLDERS.split_whitespace().map(|folder| machine.path(folder));
            machine.paths_in("LD_LIBRARY_PATH").into_iter().chain(usual).collect()
        };
        let names = self.file_names(machine.os).iter();
        let mut seen = HashSet::new();
        names
            .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
            .filter(|file| file.canonicalize().is_ok_and(|file| seen.insert(file)))
            .collect()
    }

    /// What a probe is told to load, for each attempt. An empty path leaves the choice to the probe.
    pub fn libraries(self, machine: &Machine) -> Vec<PathBuf> {
        match self {
            Self::Cuda | Self::Nvml | Self::Hip | Self::DirectMl => {
                // By a bare name Windows would also search the current folder.
                let ask_loader = machine.is_real() && machine.os != Os::Windows;
                let bare = self.file_names(machine.os).first().filter(|_| ask_loader);
                bare.map(PathBuf::from).into_iter().chain(self.files(machine)).collect()
            }
            Self::Vulkan | Self::OpenCl if !machine.is_real() && self.files(machine).is_empty() => vec![],
            _ => vec![PathBuf::new()],
        }
    }

    /// The files by which Vulkan's or OpenCL's loader finds each vendor's driver.
    pub fn manifests(self, machine: &Machine) -> Vec<PathBuf> {
        let (variables, folder, extension): (&[&str], _, _) = match self {
            Self::Vulkan => (&["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "vulkan/icd.d", "json"),
            Self::OpenCl => (&["OCL_ICD_VENDORS"], "OpenCL/vendors", "icd"),
            _ => return vec![],
        };
        let named = variables.iter().map(|name| machine.paths_in(name)).find(|paths| !paths.is_empty());
        let usual = ["/etc", "/usr/local/etc", "/usr/local/share", "/usr/share"];
        let places = named.unwrap_or_else(|| usual.map(|top| machine.path(top).join(folder)).into());
        let files =
            places.into_iter().flat_map(|place| if place.is_dir() { entries(&place) } else { vec![place] });
        files.filter(|file| file.extension().is_some_and(|it| it == extension)).collect()
    }
}
