//! Turns what the probes found into causes and remedies.

mod nodes;
pub(crate) mod nvidia;

use surefoot_core::{Problem, setting};

use self::nodes::of_nodes;
use super::card::Card;
use crate::probes::files::{entries, file_name};
use crate::probes::ids::{AMD, INTEL, NVIDIA};
use crate::probes::report::Failure;
use crate::probes::{Driver, Machine, Os, ProbeResults, Report};

/// Why a driver fails as a whole, if it does.
pub(crate) fn of_report(machine: &Machine, results: &ProbeResults, driver: Driver) -> Option<Problem> {
    let report = results.reports.get(&driver)?;
    let failure = report.failure.as_ref()?;
    if matches!(driver, Driver::Cuda | Driver::Nvml) && failure.code().is_some() {
        return Some(nvidia::explain(machine, results, driver, None));
    }
    let problem = failure.problem(driver, "listing its devices");
    let Some(first) = report.faulty_manifests.first() else { return Some(problem) };
    let names: Vec<_> = report.faulty_manifests.iter().map(|path| path.to_string_lossy()).collect();
    let remove = match driver {
        Driver::Vulkan => format!("or set VK_LOADER_DRIVERS_DISABLE={} to use the others", file_name(first)),
        _ => "or move that file away to use the others".to_owned(),
    };
    let why = format!("{}, in the driver of {}", problem.why(), names.join(" and "));
    Some(Problem::new(problem.what(), why, format!("Update or reinstall that driver, {remove}.")))
}

/// Whether a driver's only complaint is that there is no card for it, which is no fault.
pub(crate) fn is_idle(driver: Driver, report: &Report) -> bool {
    match driver {
        Driver::Cuda => matches!(report.code(), Some(nvidia::NO_DEVICE | nvidia::INVALID_DEVICE)),
        Driver::Nvml => report.code() == Some(nvidia::NVML_NOT_LOADED),
        _ => false,
    }
}

/// What keeps ROCm, and so PyTorch and ROCm's OpenCL, from a card that KFD knows.
pub(crate) fn of_kfd(machine: &Machine, card: &Card) -> Option<Problem> {
    card.first_of(|it| it.kfd_order)?;
    let problem = of_nodes(machine, &["/dev/kfd".into()], "--device /dev/kfd --device /dev/dri")?;
    Some(Problem::new("ROCm cannot reach the card", problem.why(), problem.fix()))
}

/// Why a card that the kernel has is not this process's to use, though nothing is wrong with it.
pub(crate) fn of_withheld(
    machine: &Machine,
    results: &ProbeResults,
    card: &Card,
    cards: &[Card],
) -> Option<Problem> {
    if card.is_reached() {
        return None;
    }
    let kernel_driver = card.kernel_driver()?;
    if ["vfio-pci", "pci-stub", "ppt"].contains(&&*kernel_driver) {
        let why = format!("it is bound to {kernel_driver}, for a virtual machine");
        return Some(Problem::new("the card is set aside", why, "Bind it to its own driver to use it here."));
    }
    let is_sibling =
        |other: &Card| other.is_reached() && other.kernel_driver().as_ref() == Some(&kernel_driver);
    let is_denied = match card.render_node().filter(|_| card.vendor() != Some(NVIDIA)) {
        Some(node) => !(machine.may_use)(&machine.path(&node)),
        None => {
            let nodes = entries(&machine.path("/dev"));
            let mut nodes = nodes.into_iter().filter(|node| file_name(node).starts_with("nvidia"));
            !nvidia::has_lost_card(results)
                && (machine.is_container() || nodes.any(|node| !node.is_dir() && !(machine.may_use)(&node)))
        }
    };
    (is_denied && cards.iter().any(is_sibling)).then(|| {
        let fix = "Ask the container runtime or the job scheduler for more GPUs.";
        let why = "this container or job was given other cards, and not this one";
        Problem::new("the card is hidden", why, fix)
    })
}

/// What the system says is wrong with a card, whatever the drivers above it say.
pub(crate) fn of_kernel(machine: &Machine, card: &Card) -> Option<Problem> {
    if let Some(Failure::Explained(text)) =
        card.by(Driver::Pci).and_then(|entry| entry.record.failure.as_ref())
    {
        return Some(text.into());
    }
    if card.vendor() == Some(NVIDIA) && machine.os == Os::Linux {
        return None;
    }
    if card.kernel_driver().is_some_and(|name| name.is_empty()) {
        let fix = match (machine.os, card.vendor()) {
            (Os::Linux, Some(AMD)) => {
                "Load amdgpu and install its firmware; remove `nomodeset` from the kernel's options."
            }
            (Os::Linux, _) => "Load i915 or xe and install its firmware; a new card may need a newer kernel.",
            _ => "Install the driver from its maker's site.",
        };
        let why = "it is on the PCI bus, and no kernel driver has claimed it";
        return Some(Problem::new("the card has no driver", why, fix));
    }
    let flags =
        if card.vendor() == Some(AMD) { "--device /dev/kfd --device /dev/dri" } else { "--device /dev/dri" };
    of_nodes(machine, &Vec::from_iter(card.render_node()), flags)
}

/// For a card that no installed driver offers a route to.
pub(crate) fn of_unrouted(machine: &Machine, card: &Card) -> Problem {
    let fix = match (machine.os, card.vendor()) {
        (Os::Linux, Some(AMD)) => {
            "Install Vulkan's loader and Mesa's driver (libvulkan1 and mesa-vulkan-drivers), or for an Instinct card ROCm's OpenCL (rocm-opencl)."
        }
        (Os::Linux, Some(INTEL)) => {
            "Install Vulkan's loader and Mesa's driver (libvulkan1 and mesa-vulkan-drivers), or intel-opencl-icd."
        }
        (Os::FreeBsd, Some(AMD | INTEL)) => {
            "Install drm-kmod, mesa-dri and vulkan-loader, and join the group video."
        }
        (Os::Mac { .. }, _) => {
            &format!("Use {}: macOS has no Metal driver for it.", setting("device").to("cpu"))
        }
        _ => "Install its maker's driver, with Vulkan or OpenCL.",
    };
    let built =
        Driver::ALL.into_iter().filter(|driver| driver.route().is_some() && driver.is_probed_on(machine.os));
    let names = built.map(|driver| driver.name()).collect::<Vec<_>>().join(", ");
    Problem::new("the card has no route", format!("none of this build's routes ({names}) lists it"), fix)
}

/// Why a driver that does not fail has no card to offer.
pub(crate) fn of_absence(
    machine: &Machine,
    results: &ProbeResults,
    driver: Driver,
) -> (String, &'static str) {
    let name = driver.name();
    let is_installed = results.report(driver).is_installed;
    let fix = match (driver, machine.is_container()) {
        (Driver::Cuda | Driver::Nvml, true) => {
            "On a host with an NVIDIA card, start the container with --gpus all."
        }
        (Driver::Cuda | Driver::Nvml, false) => "It needs an NVIDIA card and NVIDIA's driver.",
        (Driver::Vulkan, true) => {
            "Install libvulkan1, and start the container with --device /dev/dri (with Mesa's drivers inside) or with --gpus all and NVIDIA_DRIVER_CAPABILITIES=all."
        }
        (Driver::Vulkan, false) => "Install Vulkan's loader (libvulkan1) and the card's Vulkan driver.",
        (Driver::OpenCl, _) => "Install OpenCL's loader (ocl-icd) and the card's OpenCL driver.",
        _ => "Install the card's driver.",
    };
    (format!("{name} {}", if is_installed { "lists no card" } else { "is not installed" }), fix)
}

pub(crate) fn of_old_macos(version: u32) -> Problem {
    let why = format!("this is macOS {version}, and Surefoot's Metal kernels need macOS 12 or later");
    let fix = format!("Update macOS, or use {}.", setting("device").to("cpu"));
    Problem::new("Metal cannot be used", why, fix)
}
