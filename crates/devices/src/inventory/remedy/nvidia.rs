//! Why CUDA cannot use a card. The same few codes stand for many causes, which the machine tells apart.

use surefoot_core::Problem;

use super::nodes::of_nodes;
use crate::inventory::card::{Card, Entry};
use crate::probes::files::file_name;
use crate::probes::report::CUDA_STUB;
use crate::probes::{Driver, Machine, Os, ProbeResults, Report};

// Values of `CUresult`.
pub(crate) const NO_DEVICE: i32 = 100;
pub(crate) const INVALID_DEVICE: i32 = 101;
const NOT_READY: i32 = 802;
const MISMATCH: i32 = 803;
const NO_FORWARD_COMPATIBILITY: i32 = 804;
const MPS_FAILURES: std::ops::RangeInclusive<i32> = 805..=809;
const UNKNOWN: i32 = 999;

// Values of `nvmlReturn_t`, whose "unknown" is CUDA's.
pub(crate) const NVML_NOT_LOADED: i32 = 9;
const NVML_LOST: i32 = 15;
const NVML_RESET_REQUIRED: i32 = 16;
const NVML_MISMATCH: i32 = 18;

/// The oldest driver and card that Surefoot's CUDA kernels run on.
const OLDEST_RELEASE: i32 = 12_000;
const OLDEST_CAPABILITY: (u32, u32) = (7, 5);
#[cfg(all(feature = "cuda", not(target_family = "wasm")))]
const _: () = assert!(OLDEST_RELEASE == surefoot_cuda::OLDEST_DRIVER);

pub(super) fn has_lost_card(results: &ProbeResults) -> bool {
    matches!(results.report(Driver::Nvml).code(), Some(NVML_LOST | NVML_RESET_REQUIRED))
}

/// Such as "12.4".
pub(crate) fn release_name(release: i32) -> String {
    format!("{}.{}", release / 1000, release % 1000 / 10)
}

pub(crate) fn module_version(machine: &Machine) -> Option<String> {
    machine.read("/sys/module/nvidia/version")
}

/// The driver's version in the name of its library, such as `libcuda.so.580.95.05`.
pub(crate) fn library_version(report: &Report) -> Option<String> {
    let name = file_name(report.file.as_ref()?);
    let version = name.split_once(".so.")?.1;
    (version.split('.').next()?.len() >= 3).then(|| version.to_owned())
}

/// Why a card that CUDA lists cannot run Surefoot's CUDA kernels, if it cannot.
pub(crate) fn too_old(report: &Report, entry: &Entry) -> Option<Problem> {
    let what = format!("cuda:{} cannot run Surefoot's CUDA kernels", entry.index);
    if let Some((major, minor)) = entry.record.capability.filter(|&capability| capability < OLDEST_CAPABILITY)
    {
        let why = format!("the card is sm_{major}{minor}, and they need sm_75 or later");
        let fix = "Use it through Vulkan or OpenCL, which NVIDIA's driver includes.";
        return Some(Problem::new(what, why, fix));
    }
    let release = report.release.filter(|&release| release < OLDEST_RELEASE)?;
    let [found, needed] = [release, OLDEST_RELEASE].map(release_name);
    let why = format!("its driver is for CUDA {found}, and they need {needed}");
    Some(Problem::new(what, why, "Update NVIDIA's driver to 525 or later."))
}

/// Why `driver` (CUDA or NVML) fails, or does not list `card`.
pub(crate) fn explain(
    machine: &Machine,
    results: &ProbeResults,
    driver: Driver,
    card: Option<&Card>,
) -> Problem {
    let report = results.report(driver);
    if let Some(failure) = report.failure.as_ref().filter(|failure| failure.code().is_none()) {
        return failure.problem(driver, "listing its devices");
    }
    let name = driver.name();
    let (cause, fix) = match cause(machine, results, report, card) {
        Some(found) => found,
        None if report.failure.is_some() => ("its driver failed".into(), "Restart the machine; if that does not help, reinstall NVIDIA's driver.".into()),
        None if report.is_installed => (
            "the driver does not list this card".into(),
            "Install a driver whose branch supports it; `dmesg` tells why this one left it out.".into(),
        ),
        None if machine.is_container() => (
            "libcuda.so.1 is missing from this container".into(),
            "Start it with --gpus all, and with `compute` in NVIDIA_DRIVER_CAPABILITIES.".into(),
        ),
        None => (
            "its library was not found".into(),
            "Install NVIDIA's whole driver (libcuda1 on Debian, libnvidia-compute on Ubuntu). The CUDA toolkit is not needed.".into(),
        ),
    };
    let evidence = report.failure.as_ref().map(|failure| format!(" ({failure})"));
    Problem::new(format!("{name} does not work"), cause + &evidence.unwrap_or_default(), fix)
}

fn cause(
    machine: &Machine,
    results: &ProbeResults,
    report: &Report,
    card: Option<&Card>,
) -> Option<(String, String)> {
    let found = |cause: &str, fix: &str| Some((cause.to_owned(), fix.to_owned()));
    let (cuda, nvml) = (results.report(Driver::Cuda).code(), results.report(Driver::Nvml).code());
    let file = report.file.as_ref().unwrap_or(&report.library).display();
    let module = module_version(machine);
    let versions =
        module.as_ref().zip(library_version(report)).filter(|(module, library)| *module != library);
    let is_linux = machine.os == Os::Linux && !machine.is_wsl();

    if cuda == Some(CUDA_STUB) {
        let then = if machine.is_container() {
            "start the container with --gpus all"
        } else {
            "install NVIDIA's driver"
        };
        let fix = format!("Take the toolkit's `stubs` folder out of LD_LIBRARY_PATH, and {then}.");
        return found(&format!("{file} is the CUDA toolkit's stub, which is only for linking"), &fix);
    }
    if cuda == Some(NO_FORWARD_COMPATIBILITY) {
        let cause = format!("{file} is newer than the kernel module, which only data-centre cards allow");
        return found(
            &cause,
            "Restart after a driver update. Otherwise remove the cuda-compat package, or update the host's driver.",
        );
    }
    if cuda == Some(MISMATCH) || nvml == Some(NVML_MISMATCH) {
        let detail =
            versions.map(|(module, library)| format!(": the module is {module} and the library {library}"));
        let cause =
            format!("the driver's library and its kernel module differ{}", detail.unwrap_or_default());
        return found(&cause, "Restart the machine, so that the updated module is loaded.");
    }
    if has_lost_card(results) {
        return found(
            "the card has fallen off the bus or needs a reset",
            "Restart the machine. If it recurs, look for Xid in `dmesg`, and check power and cooling.",
        );
    }
    if card.is_some_and(|card| card.0.iter().any(|entry| entry.record.is_mig_enabled)) {
        return found(
            "the card is in MIG mode and has no instance for this process",
            "Create one with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off.",
        );
    }
    match card.and_then(Card::kernel_driver).as_deref() {
        Some("") if module.is_none() => {
            let fix = "Install NVIDIA's driver. If it is installed, run `sudo modprobe nvidia`: after a kernel update the module must be rebuilt, and under Secure Boot signed.";
            return found("the card is on the PCI bus, and no kernel driver has claimed it", fix);
        }
        Some(other @ ("nouveau" | "nova" | "NovaCore")) => {
            return found(
                &format!("the card is driven by {other}, which has no CUDA"),
                "Install NVIDIA's own driver and restart.",
            );
        }
        _ => {}
    }
    if machine.is_wsl() && cuda.is_some() {
        let fix = "Remove any Linux NVIDIA driver from the distribution, update the driver in Windows, and run `wsl --shutdown`.";
        return found(
            "no libcuda reaches the card, and in WSL only Windows' own in /usr/lib/wsl/lib can",
            fix,
        );
    }
    if is_linux && machine.is_container() && !machine.has("/dev/nvidiactl") {
        return found(
            "this container was started without the GPU, so /dev/nvidiactl is missing",
            "Start it with --gpus all, which needs NVIDIA's container toolkit on the host.",
        );
    }
    if is_linux && machine.is_container() && nvml == Some(UNKNOWN) {
        let fix = "Restart the container. To prevent it, also pass each /dev/nvidia* node with --device, or use CDI.";
        return found(
            "the container lost its GPU when systemd reloaded its cgroups, and NVML says \"Unknown Error\"",
            fix,
        );
    }
    if is_linux && nvml == Some(NVML_NOT_LOADED) && module.is_none() {
        return found(
            "NVIDIA's kernel module is not loaded",
            "Run `sudo modprobe nvidia`. After a kernel update it must be rebuilt, and under Secure Boot signed.",
        );
    }
    if is_linux && cuda.is_some() && machine.has("/dev/nvidiactl") {
        if !machine.has("/dev/nvidia-uvm") {
            let place = if machine.is_container() { " on the host, and restart the container" } else { "" };
            return found(
                "nvidia-uvm is not loaded, so /dev/nvidia-uvm is missing",
                &format!("Run `sudo nvidia-modprobe -u -c 0`{place}."),
            );
        }
        if let Some(denied) =
            of_nodes(machine, &["/dev/nvidiactl", "/dev/nvidia-uvm"].map(String::from), "--gpus all")
        {
            return found(denied.why(), denied.fix());
        }
    }
    match cuda? {
        UNKNOWN if is_linux => found(
            "the driver is in a bad state, as it often is after a suspend",
            "Stop whatever uses CUDA and run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or restart the machine.",
        ),
        NOT_READY => found(
            "the cards' NVSwitch fabric is not up",
            "Start nvidia-fabricmanager, in the driver's own version.",
        ),
        code if MPS_FAILURES.contains(&code) => found(
            "the MPS server cannot be used",
            "Restart nvidia-cuda-mps-control, or unset CUDA_MPS_PIPE_DIRECTORY.",
        ),
        NO_DEVICE | INVALID_DEVICE => found(
            "the driver finds no card that it can use",
            "See whether `nvidia-smi` lists it, and what `dmesg` says of NVRM.",
        ),
        _ => None,
    }
}
