//! Where each driver's files are looked for.

use std::collections::HashSet;
use std::path::PathBuf;

use super::driver::Driver;
use super::files::entries;
use super::machine::Machine;
use super::os::Os;

/// Where distributions, WSL, container runtimes and ROCm put drivers, whether the loader knows or not.
const LIBRARY_FOLDERS: &str = "/usr/lib/wsl/lib /usr/lib/x86_64-linux-gnu /usr/lib/aarch64-linux-gnu \
    /usr/lib64 /usr/lib /usr/local/nvidia/lib64 /run/opengl-driver/lib /usr/lib64-nvidia \
    /usr/lib/aarch64-linux-gnu/nvidia /usr/lib/aarch64-linux-gnu/tegra /opt/rocm/lib /usr/local/lib";

fn file_names(driver: Driver, os: Os) -> &'static [&'static str] {
    match (driver, os) {
        (Driver::Cuda, Os::Windows) => &["nvcuda.dll"],
        (Driver::Nvml, Os::Windows) => &["nvml.dll"],
        (Driver::Hip, Os::Windows) => &["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"],
        (Driver::Vulkan, Os::Windows) => &["vulkan-1.dll"],
        (Driver::OpenCl, Os::Windows) => &["OpenCL.dll"],
        (Driver::DirectMl, _) => &["dxcore.dll"],
        (Driver::Cuda, _) => &["libcuda.so.1", "libcuda.so"],
        (Driver::Nvml, _) => &["libnvidia-ml.so.1"],
        (Driver::Hip, _) => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
        (Driver::Vulkan, _) => &["libvulkan.so.1"],
        (Driver::OpenCl, _) => &["libOpenCL.so.1", "libOpenCL.so"],
        _ => &[],
    }
}

/// A driver's library files, each once, in the order in which they are tried.
pub(crate) fn files(machine: &Machine, driver: Driver) -> Vec<PathBuf> {
    let folders: Vec<PathBuf> = if machine.os == Os::Windows {
        let below = |variable, folder| Some(PathBuf::from(machine.non_empty(variable)?).join(folder));
        let folders = [("SYSTEMROOT", "System32"), ("PROGRAMFILES", r"NVIDIA Corporation\NVSMI")];
        folders.into_iter().filter_map(|(variable, folder)| below(variable, folder)).collect()
    } else {
        let usual = LIBRARY_FOLDERS.split_whitespace().map(|folder| machine.path(folder));
        machine.paths_in("LD_LIBRARY_PATH").into_iter().chain(usual).collect()
    };
    let names = file_names(driver, machine.os).iter();
    let mut seen = HashSet::new();
    names
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
        .filter(|file| file.canonicalize().is_ok_and(|file| seen.insert(file)))
        .collect()
}

/// What a probe is told to load, for each attempt. An empty path leaves the choice to the probe.
pub(crate) fn to_load(machine: &Machine, driver: Driver) -> Vec<PathBuf> {
    // For a library that the system lacks, Windows would also search the current folder.
    let ask_loader = machine.is_real() && machine.os != Os::Windows;
    match driver {
        Driver::Cuda | Driver::Nvml | Driver::Hip | Driver::DirectMl => {
            let bare = file_names(driver, machine.os).first().filter(|_| ask_loader);
            bare.map(PathBuf::from).into_iter().chain(files(machine, driver)).collect()
        }
        Driver::Vulkan | Driver::OpenCl if !ask_loader && files(machine, driver).is_empty() => vec![],
        _ => vec![PathBuf::new()],
    }
}

/// The variables that name the manifests of Vulkan, or else of OpenCL.
pub(crate) fn manifest_variables(driver: Driver) -> &'static [&'static str] {
    if driver == Driver::Vulkan { &["VK_DRIVER_FILES", "VK_ICD_FILENAMES"] } else { &["OCL_ICD_VENDORS"] }
}

/// The files by which Vulkan's or OpenCL's loader finds each vendor's driver.
pub(crate) fn manifests(machine: &Machine, driver: Driver) -> Vec<PathBuf> {
    let (folder, extension) = match driver {
        Driver::Vulkan => ("vulkan/icd.d", "json"),
        Driver::OpenCl => ("OpenCL/vendors", "icd"),
        _ => return vec![],
    };
    let named =
        manifest_variables(driver).iter().map(|name| machine.paths_in(name)).find(|paths| !paths.is_empty());
    let usual = ["/etc", "/usr/local/etc", "/usr/local/share", "/usr/share"];
    let places = named.unwrap_or_else(|| usual.map(|top| machine.path(top).join(folder)).into());
    let files =
        places.into_iter().flat_map(|place| if place.is_dir() { entries(&place) } else { vec![place] });
    files.filter(|file| file.extension().is_some_and(|it| it == extension)).collect()
}
