//! Turns what the probes found into causes and remedies.

pub(crate) mod nvidia;

use surefoot_core::Problem;

use crate::card::Card;
use crate::driver::Driver;
use crate::machine::{Machine, Os, entries, file_name};
use crate::process;
use crate::report::{AMD, Failure, INTEL, NVIDIA, Report, Survey};

pub(crate) fn briefly(failure: &Failure) -> String {
    match failure {
        Failure::Code { call, code } if *code < 0 => format!("{call} gave error {code:#x}"),
        Failure::Code { call, code } => format!("{call} gave error {code}"),
        Failure::Unloadable(text) => format!("it does not load ({text})"),
        Failure::Crashed(how) => format!("it crashed ({how})"),
        Failure::Hung(seconds) => format!("it hung, and was given up after {seconds} s"),
        Failure::NotRun(text) => format!("it could not be probed ({text})"),
        Failure::Told(told) => Problem::from(told).why().to_owned(),
    }
}

/// A failure for which nothing better is known than what happened, and during what.
pub(crate) fn of_driver(driver: Driver, failure: &Failure, during: &str) -> Problem {
    let (name, brief) = (driver.names().1, briefly(failure));
    let (why, fix) = match failure {
        Failure::Told(told) => return told.into(),
        Failure::Hung(_) => (
            format!("{name} hung while {during}{}", brief.trim_start_matches("it hung")),
            "Restart the machine or update the driver. If it is only slow, raise SUREFOOT_PROBE_TIMEOUT.",
        ),
        Failure::Crashed(how) => {
            (format!("{name} crashed while {during} ({how})"), "Update or reinstall the driver.")
        }
        Failure::NotRun(_) => {
            (brief, "Let this program start its probe command, which must call isolate_probes first.")
        }
        Failure::Unloadable(_) => (brief, "Reinstall the driver, with the libraries that it needs."),
        Failure::Code { .. } => (brief, "Restart the machine; if that does not help, reinstall the driver."),
    };
    Problem::new(format!("{name} does not work"), why, fix)
}

/// Why a driver fails as a whole, if it does.
pub(crate) fn of_report(machine: &Machine, survey: &Survey, driver: Driver) -> Option<Problem> {
    let report = survey.reports.get(&driver)?;
    let failure = report.failure.as_ref()?;
    if matches!(driver, Driver::Cuda | Driver::Nvml) && failure.code().is_some() {
        return Some(nvidia::explain(machine, survey, driver, None));
    }
    let problem = of_driver(driver, failure, "listing its devices");
    let Some(first) = report.culprits.first() else { return Some(problem) };
    let names =
        report.culprits.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" and ");
    let remove = match driver {
        Driver::Vulkan => format!("or set VK_LOADER_DRIVERS_DISABLE={} to use the others", file_name(first)),
        _ => "or move that file away to use the others".to_owned(),
    };
    let why = format!("{}, in the driver of {names}", problem.why());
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

/// What is wrong with the first of these device nodes that is missing or may not be used.
pub(crate) fn of_nodes(machine: &Machine, nodes: &[String], container_flags: &str) -> Option<Problem> {
    let node = nodes.iter().find(|node| !(machine.may_use)(&machine.path(node)))?;
    let number = process::group_of(&machine.path(node));
    let named = |number: u32| {
        let (groups, number) = (machine.read("/etc/group")?, number.to_string());
        let line = groups.lines().find(|line| line.split(':').nth(2) == Some(&number))?;
        line.split(':').next().map(str::to_owned)
    };
    let group = number.map(|number| named(number).unwrap_or_else(|| number.to_string()));
    let (why, fix) = match (group, number, machine.is_container()) {
        (None, _, true) => (
            format!("{node} is missing from this container"),
            format!(
                "Start the container with {container_flags}, and --group-add for the group that owns it (render or video)."
            ),
        ),
        (None, _, false) => (
            format!("{node} is missing"),
            "Load the card's kernel driver; `dmesg` tells why it did not start.".into(),
        ),
        (Some(group), number, true) => (
            format!("this user may not open {node}, which belongs to the group {group}"),
            format!("Start the container with {container_flags} --group-add {}.", number.unwrap_or_default()),
        ),
        (Some(group), _, false) => (
            format!("this user may not open {node}, which belongs to the group {group}"),
            format!(
                "Run `sudo usermod -aG {group} $USER` and log in again. In a cluster's job, ask for a GPU."
            ),
        ),
    };
    Some(Problem::new("the card cannot be reached", why, fix))
}

/// What keeps ROCm, and so PyTorch and ROCm's OpenCL, from a card that KFD knows.
pub(crate) fn of_kfd(machine: &Machine, card: &Card) -> Option<Problem> {
    card.fact(|it| it.kfd_order)?;
    let problem = of_nodes(machine, &["/dev/kfd".into()], "--device /dev/kfd --device /dev/dri")?;
    Some(Problem::new("ROCm cannot reach the card", problem.why(), problem.fix()))
}

/// Why a card that the kernel has is not this process's to use, though nothing is wrong with it.
pub(crate) fn of_withheld(
    machine: &Machine,
    survey: &Survey,
    card: &Card,
    cards: &[Card],
) -> Option<Problem> {
    if card.is_reached() {
        return None;
    }
    let kernel_driver = card.fact(|it| it.kernel_driver.clone())?;
    if ["vfio-pci", "pci-stub", "ppt"].contains(&&*kernel_driver) {
        let why = format!("it is bound to {kernel_driver}, for a virtual machine");
        return Some(Problem::new("the card is set aside", why, "Bind it to its own driver to use it here."));
    }
    let is_sibling = |other: &Card| {
        other.is_reached() && other.fact(|it| it.kernel_driver.clone()).as_ref() == Some(&kernel_driver)
    };
    let is_denied = match card.fact(|it| it.render_node.clone()).filter(|_| card.vendor() != Some(NVIDIA)) {
        Some(node) => !(machine.may_use)(&machine.path(&node)),
        None => {
            let mut nodes = entries(&machine.path("/dev"))
                .into_iter()
                .filter(|node| file_name(node).starts_with("nvidia"));
            !nvidia::has_lost_card(survey)
                && (machine.is_container() || nodes.any(|node| !node.is_dir() && !(machine.may_use)(&node)))
        }
    };
    (is_denied && cards.iter().any(is_sibling)).then(|| {
        let fix = "Ask the container runtime or the job scheduler for more GPUs.";
        Problem::new(
            "the card is hidden",
            "this container or job was given other cards, and not this one",
            fix,
        )
    })
}

/// What the system says is wrong with a card, whatever the drivers above it say.
pub(crate) fn of_kernel(machine: &Machine, card: &Card) -> Option<Problem> {
    if let Some(Failure::Told(told)) = card.by(Driver::Pci).and_then(|seen| seen.sighting.failure.as_ref()) {
        return Some(told.into());
    }
    if card.vendor() == Some(NVIDIA) && machine.os == Os::Linux {
        return None;
    }
    if card.fact(|it| it.kernel_driver.clone()).is_some_and(|name| name.is_empty()) {
        let fix = match (machine.os, card.vendor()) {
            (Os::Linux, Some(AMD)) => {
                "Load amdgpu and install its firmware; remove `nomodeset` from the kernel's options."
            }
            (Os::Linux, _) => "Load i915 or xe and install its firmware; a new card may need a newer kernel.",
            _ => "Install the driver from its maker's site.",
        };
        return Some(Problem::new(
            "the card has no driver",
            "it is on the PCI bus, and no kernel driver has claimed it",
            fix,
        ));
    }
    let flags =
        if card.vendor() == Some(AMD) { "--device /dev/kfd --device /dev/dri" } else { "--device /dev/dri" };
    of_nodes(machine, &Vec::from_iter(card.fact(|it| it.render_node.clone())), flags)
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
        (Os::Mac { .. }, _) => "Use --device cpu: macOS has no Metal driver for it.",
        _ => "Install its maker's driver, with Vulkan or OpenCL.",
    };
    let built =
        Driver::ALL.into_iter().filter(|driver| driver.route().is_some() && driver.is_probed_on(machine.os));
    let names = built.map(|driver| driver.names().1).collect::<Vec<_>>().join(", ");
    Problem::new("the card has no route", format!("none of this build's routes ({names}) lists it"), fix)
}

/// Why a driver that does not fail has no card to offer.
pub(crate) fn of_absence(machine: &Machine, survey: &Survey, driver: Driver) -> (String, &'static str) {
    let name = driver.names().1;
    let is_installed = survey.reports.get(&driver).is_some_and(|report| report.is_installed);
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
    Problem::new("Metal cannot be used", why, "Update macOS, or use --device cpu.")
}
