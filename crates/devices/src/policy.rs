//! Which routes a request tries, in what order, and what it passes over on the way. Nothing is opened.

use std::cmp::Reverse;

use surefoot_core::{DeviceKind, Error, ErrorKind, Problem, Result};

use crate::device::{DeviceInfo, Route, Status, Way};
use crate::driver::Driver;
use crate::inventory::Inventory;
use crate::machine::Machine;
use crate::request::{Api, Choice, Request, uuid_digits};
use crate::{masks, registry, remedy};

/// A route to try, or with [`Way::Closed`] something to pass over.
#[derive(Clone)]
pub(crate) struct Step {
    pub device: DeviceInfo,
    pub route: Route,
}

impl Step {
    fn closed(device: &DeviceInfo, id: &str, problem: Problem) -> Self {
        let route =
            Route { api: Api::Custom, id: id.to_owned(), way: Way::Closed(problem), only_if_named: false };
        Self { device: device.clone(), route }
    }
}

/// Refuses a request for a GPU where GPUs are forbidden, and says whether they are.
pub(crate) fn is_cpu_only(machine: &Machine, request: &Request) -> Result<bool> {
    let is_cpu_only = machine.is_cpu_only()?;
    match request.choices().iter().find(|choice| is_cpu_only && !matches!(choice, Choice::Auto | Choice::Cpu))
    {
        Some(choice) => Err(Error::new(
            ErrorKind::Usage,
            format!("cannot use {choice}"),
            "DEVICE_SELECTION_MODE is cpu-only",
            "Unset it, or ask for the device cpu or auto.",
        )),
        None => Ok(is_cpu_only),
    }
}

/// The drivers that must be heard before `choice` can be decided.
pub(crate) fn drivers(machine: &Machine, choice: &Choice) -> Vec<Driver> {
    let is_set = |names: &[&str]| names.iter().any(|name| machine.variable(name).is_some());
    let is_needed = |driver: Driver| match *choice {
        Choice::Cpu | Choice::Registered(_) => false,
        Choice::Route(Api::Rocm | Api::DirectMl, _)
        | Choice::Auto
        | Choice::Gpu
        | Choice::Uuid(_)
        | Choice::Pci(_) => true,
        Choice::Route(api, _) => match driver {
            _ if driver.route() == Some(api) => true,
            Driver::Nvml | Driver::Pci => true,
            Driver::Sysfs | Driver::DirectMl => api != Api::Cuda,
            Driver::Cuda => is_set(&[masks::CUDA]),
            Driver::Hip => api != Api::Cuda && is_set(&[masks::CUDA, masks::HIP, masks::ROCR]),
            _ => false,
        },
    };
    Driver::ALL.into_iter().filter(|&driver| driver.is_probed_on(machine.os) && is_needed(driver)).collect()
}

fn class(device: &DeviceInfo) -> u8 {
    match device.kind {
        Some(DeviceKind::Discrete) => 4,
        Some(DeviceKind::Integrated) => 3,
        // A driver that named no card may be all that stands between the user and a GPU.
        None => 2,
        Some(DeviceKind::Cpu) => 1,
        Some(_) => 0,
    }
}

/// Whether `choice` covers a device, healthy or not.
pub(crate) fn covers(choice: &Choice, device: &DeviceInfo) -> bool {
    let is_hardware = class(device) >= 2;
    match choice {
        Choice::Auto => class(device) >= 1,
        Choice::Gpu => is_hardware,
        Choice::Cpu => device.id == "cpu",
        Choice::Route(Api::Rocm, None) => {
            is_hardware && (device.vendor() == Some("AMD") || device.id == "rocm")
        }
        Choice::Route(api, None) => {
            let is_alias = device.aliases().any(|alias| registry::names(api.name(), alias));
            is_hardware && (is_alias || device.routes.iter().any(|route| route.api == *api))
        }
        Choice::Route(..) => {
            let id = choice.to_string();
            device.routes.iter().any(|route| route.id == id) || device.aliases.contains(&id)
        }
        Choice::Uuid(start) => {
            device.uuid().is_some_and(|uuid| uuid_digits(uuid).starts_with(&uuid_digits(start)))
        }
        Choice::Pci(address) => device.pci.as_ref() == Some(address),
        Choice::Registered(name) => registry::names(name, &device.id),
    }
}

/// The devices that `choice` covers, each where it would stand if it worked. One that is hidden was
/// hidden on purpose, so it is of interest only if nothing as good is left.
pub(crate) fn ranked<'a>(devices: &'a [DeviceInfo], choice: &Choice) -> Vec<&'a DeviceInfo> {
    let mut covered: Vec<_> = devices.iter().filter(|device| covers(choice, device)).collect();
    let best = covered
        .iter()
        .filter(|it| it.status != Status::Hidden && it.kind.is_some())
        .map(|it| class(it))
        .max();
    covered.retain(|device| device.status != Status::Hidden || Some(class(device)) > best);
    covered.sort_by_key(|device| {
        let is_ready = device.status == Status::Ready;
        let score =
            if is_ready { device.score() } else { device.score_with(device.total.unwrap_or(u64::MAX)) };
        (Reverse(class(device)), Reverse(score), is_ready)
    });
    covered
}

/// What one link of a request tries. It is never empty. `is_last` says that no other link follows.
pub(crate) fn plan(inventory: &Inventory, choice: &Choice, is_last: bool) -> Vec<Step> {
    let mut devices = ranked(inventory.devices(), choice);
    let (api, id) = match *choice {
        Choice::Route(Api::Rocm, _) => (None, None),
        Choice::Route(Api::DirectMl, _) => (Some(Api::Dx12), None),
        Choice::Route(api, index) => (Some(api), index.map(|_| choice.to_string())),
        _ => (None, None),
    };
    let is_wanted = |route: &&Route| {
        api.is_none_or(|api| route.api == api) && id.as_ref().is_none_or(|id| route.id == *id)
    };
    // An API's name alone names a software driver only where it can mean nothing else.
    if is_last
        && matches!(*choice, Choice::Route(named, None) if Some(named) == api)
        && inventory.devices().iter().all(|device| class(device) < 3)
        && devices.is_empty()
    {
        devices.extend(
            inventory.devices().iter().filter(|device| device.routes.iter().any(|route| is_wanted(&route))),
        );
    }
    if matches!(choice, Choice::Uuid(_) | Choice::Pci(_)) && devices.len() > 1 {
        let ids = devices.iter().map(|device| device.id()).collect::<Vec<_>>().join(", ");
        let problem = Problem::new(
            format!("cannot use {choice}"),
            "it names several devices",
            format!("Name one of {ids}."),
        );
        return vec![Step::closed(&DeviceInfo::default(), &choice.to_string(), problem)];
    }
    let mut steps: Vec<Step> = vec![];
    for device in devices {
        let is_chosen = |route: &&Route| {
            is_wanted(route) && (!route.only_if_named || !matches!(choice, Choice::Auto | Choice::Gpu))
        };
        let routes: Vec<_> = device.routes.iter().filter(is_chosen).collect();
        let is_told = |problem: &Problem| steps.iter().any(|step| step.route.problem() == Some(problem));
        match (device.status, &device.problem) {
            (Status::Broken, Some(problem)) if device.kind.is_none() && is_told(problem) => {}
            (Status::Hidden, Some(problem)) => {
                steps.push(Step::closed(device, id.as_ref().unwrap_or(&device.id), problem.clone()))
            }
            (Status::Broken, Some(problem)) if api.is_none() => {
                steps.push(Step::closed(device, &device.id, problem.clone()))
            }
            _ if routes.is_empty() && api.is_some() => {}
            _ if routes.is_empty() => steps.push(Step::closed(device, &device.id, unnamed(device))),
            _ => steps.extend(
                routes.into_iter().map(|route| Step { device: device.clone(), route: route.clone() }),
            ),
        }
    }
    if steps.is_empty() {
        steps.push(Step::closed(&DeviceInfo::default(), &choice.to_string(), missing(inventory, choice)));
    }
    steps
}

/// The steps of each link of a request.
pub(crate) fn plan_all(inventory: &Inventory, request: &Request) -> Vec<Vec<Step>> {
    let links = request.choices().iter().enumerate();
    links.map(|(at, choice)| plan(inventory, choice, at + 1 == request.choices().len())).collect()
}

fn unnamed(device: &DeviceInfo) -> Problem {
    let id = &device.id;
    Problem::new(
        format!("{id} is used only when it is named"),
        "its driver is not one that Surefoot relies on for this kind of machine",
        format!("Use --device {id} to try it."),
    )
}

/// Why `choice` covers no device, and what could be named instead.
pub(crate) fn missing(inventory: &Inventory, choice: &Choice) -> Problem {
    let (machine, devices) = (inventory.machine(), inventory.devices());
    let what = format!("cannot use {choice}");
    // A card that the driver does not list has no number, and may well be the one that was meant.
    if let Choice::Route(api, Some(_)) = *choice {
        let is_unlisted = |device: &&DeviceInfo| {
            device.routes.iter().any(|route| route.id == api.name())
                || (api == Api::Rocm && device.aliases.is_empty())
        };
        let cause =
            ranked(devices, &Choice::Route(api, None)).into_iter().find(is_unlisted).and_then(|device| {
                let of_route = device.routes.iter().find(|route| route.api == api).and_then(Route::problem);
                of_route.filter(|_| device.status != Status::Hidden).or(device.problem())
            });
        if let Some(cause) = cause {
            return cause.clone();
        }
    }
    let ready = devices.iter().filter(|device| device.status == Status::Ready);
    let ids = ready.flat_map(|device| device.routes().chain(device.aliases())).collect::<Vec<_>>().join(", ");
    let software = devices.iter().find(|device| device.kind == Some(DeviceKind::Software));
    let (why, fix) = match *choice {
        _ if !Driver::ALL.iter().any(|driver| driver.route().is_some()) => {
            ("this build has no GPU back end".to_owned(), "")
        }
        Choice::Gpu => match software {
            Some(software) => (format!("no GPU was found, and {} is software", software.name), ""),
            None => ("no GPU was found".to_owned(), ""),
        },
        Choice::Route(api @ (Api::Rocm | Api::DirectMl), _) => (format!("{api} lists no such card"), ""),
        Choice::Route(api, index) => match Driver::of(api) {
            None => (format!("this build has no {api} back end"), ""),
            Some(driver) if !driver.is_probed_on(machine.os) => {
                (format!("this platform has no {}", driver.names().1), "")
            }
            Some(driver) => {
                match inventory.survey().reports.get(&driver).map_or(0, |report| report.sightings.len()) {
                    0 => remedy::of_absence(machine, inventory.survey(), driver),
                    _ if index.is_none() => {
                        let fix = remedy::of_absence(machine, inventory.survey(), driver).1;
                        (
                            format!(
                                "{} lists only software, which runs when it is named with its number",
                                driver.names().1
                            ),
                            fix,
                        )
                    }
                    1 => (format!("{} lists only {api}:0", driver.names().1), ""),
                    count => (format!("{} lists only {api}:0 to {api}:{}", driver.names().1, count - 1), ""),
                }
            }
        },
        _ => ("no device has that id".to_owned(), ""),
    };
    // A list from only some of the drivers would leave out the very device that was meant.
    let is_whole = Driver::ALL
        .iter()
        .all(|it| !it.is_probed_on(machine.os) || inventory.survey().reports.contains_key(it));
    let others = if is_whole {
        format!("Ready are: {ids}.")
    } else {
        "`surefoot devices` lists what is ready.".into()
    };
    Problem::new(what, why, format!("{fix} {others}").trim_start())
}
