//! Which routes a request tries, in what order, and what it passes over on the way. Nothing is opened.

use std::cmp::Reverse;

use surefoot_core::{DeviceKind, Error, ErrorKind, Problem, Result, Spelling, setting};

use super::request::{Request, Selector};
use crate::inventory::{DeviceInfo, Inventory, Route, Status, masks, remedy};
use crate::probes::ids::{names, uuid_digits};
use crate::probes::{Api, Driver, Machine};

/// A route to try, or to pass over if it is closed.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub device: DeviceInfo,
    pub route: Route,
}

impl Candidate {
    fn closed(device: &DeviceInfo, id: &str, problem: Problem) -> Self {
        Self { device: device.clone(), route: Route::closed(id, problem) }
    }
}

/// The error for a route that is closed.
pub(crate) fn refusal(id: &str, problem: &Problem) -> Error {
    let what = match problem.what() {
        what if what.contains(id) => what.to_owned(),
        what => format!("cannot use {id}, as {what}"),
    };
    Error::new(ErrorKind::Device, what, problem.why(), problem.fix())
}

/// Refuses a request for a GPU where GPUs are forbidden, and says whether they are.
pub(crate) fn is_cpu_only(machine: &Machine, request: &Request) -> Result<bool> {
    let is_cpu_only = machine.is_cpu_only()?;
    let mut gpus = request.selectors().iter().filter(|it| !matches!(it, Selector::Auto | Selector::Cpu));
    match gpus.next().filter(|_| is_cpu_only) {
        Some(selector) => Err(Error::new(
            ErrorKind::Usage,
            format!("cannot use {selector}"),
            "DEVICE_SELECTION_MODE is cpu-only",
            "Unset it, or ask for the device cpu or auto.",
        )),
        None => Ok(is_cpu_only),
    }
}

/// The drivers that must be heard before `selector` can be decided.
pub(crate) fn drivers(machine: &Machine, selector: &Selector) -> Vec<Driver> {
    let is_set = |names: &[&str]| names.iter().any(|name| machine.variable(name).is_some());
    let is_needed = |driver: Driver| match *selector {
        Selector::Cpu | Selector::Registered(_) => false,
        Selector::Together(ref parts) => parts.iter().any(|part| drivers(machine, part).contains(&driver)),
        Selector::Route(Api::Rocm | Api::DirectMl, _)
        | Selector::Auto
        | Selector::Gpu
        | Selector::Uuid(_)
        | Selector::Pci(_) => true,
        Selector::Route(api, _) => match driver {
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

/// Whether `selector` covers a device, healthy or not.
pub(crate) fn covers(selector: &Selector, device: &DeviceInfo) -> bool {
    let is_hardware = class(device) >= 2;
    match selector {
        Selector::Auto => class(device) >= 1,
        Selector::Gpu => is_hardware,
        Selector::Cpu => device.id == "cpu",
        Selector::Route(Api::Rocm, None) => {
            is_hardware && (device.vendor() == Some("AMD") || device.id == "rocm")
        }
        Selector::Route(api, None) => {
            let is_alias = device.aliases().any(|alias| names(api.name(), alias));
            is_hardware && (is_alias || device.routes.iter().any(|route| route.api == *api))
        }
        Selector::Route(..) => {
            let id = selector.to_string();
            device.routes.iter().any(|route| route.id == id) || device.aliases.contains(&id)
        }
        Selector::Uuid(start) => {
            device.uuid().is_some_and(|uuid| uuid_digits(uuid).starts_with(&uuid_digits(start)))
        }
        Selector::Pci(address) => device.pci.as_ref() == Some(address),
        Selector::Registered(name) => names(name, &device.id),
        Selector::Together(parts) => parts.iter().any(|part| covers(part, device)),
    }
}

/// The devices that `selector` covers, each where it would stand if it worked. One that is hidden was
/// hidden on purpose, so it is of interest only if nothing as good is left.
pub(crate) fn ranked<'a>(devices: &'a [DeviceInfo], selector: &Selector) -> Vec<&'a DeviceInfo> {
    let mut covered: Vec<_> = devices.iter().filter(|device| covers(selector, device)).collect();
    let shown = covered.iter().filter(|it| it.status != Status::Hidden && it.kind.is_some());
    let best = shown.map(|it| class(it)).max();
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
pub(crate) fn candidates(inventory: &Inventory, selector: &Selector, is_last: bool) -> Vec<Candidate> {
    if let Selector::Together(parts) = selector {
        // One part that cannot be opened closes the whole link.
        let parts: Vec<_> = parts.iter().map(|part| candidates(inventory, part, is_last)).collect();
        let closed = parts.iter().find(|part| part.iter().all(|it| it.route.problem().is_some()));
        return closed.cloned().unwrap_or_else(|| parts.concat());
    }
    let mut devices = ranked(inventory.devices(), selector);
    let (api, id) = match *selector {
        Selector::Route(Api::Rocm, _) => (None, None),
        Selector::Route(Api::DirectMl, _) => (Some(Api::Dx12), None),
        Selector::Route(api, index) => (Some(api), index.map(|_| selector.to_string())),
        _ => (None, None),
    };
    let is_wanted = |route: &&Route| {
        api.is_none_or(|api| route.api == api) && id.as_ref().is_none_or(|id| route.id == *id)
    };
    let refused = |problem| vec![Candidate::closed(&DeviceInfo::default(), &selector.to_string(), problem)];
    // An API's name alone names a software driver only where it can mean nothing else.
    if is_last
        && matches!(*selector, Selector::Route(named, None) if Some(named) == api)
        && inventory.devices().iter().all(|device| class(device) < 3)
        && devices.is_empty()
    {
        devices.extend(
            inventory.devices().iter().filter(|device| device.routes.iter().any(|route| is_wanted(&route))),
        );
    }
    if matches!(selector, Selector::Uuid(_) | Selector::Pci(_)) && devices.len() > 1 {
        let ids = devices.iter().map(|device| device.id()).collect::<Vec<_>>().join(", ");
        let (what, fix) = (format!("cannot use {selector}"), format!("Name one of {ids}."));
        return refused(Problem::new(what, "it names several devices", fix));
    }
    let mut candidates: Vec<Candidate> = vec![];
    for device in devices {
        let is_chosen = |route: &&Route| {
            is_wanted(route) && (!route.only_if_named || !matches!(selector, Selector::Auto | Selector::Gpu))
        };
        let routes: Vec<_> = device.routes.iter().filter(is_chosen).collect();
        let is_told =
            |problem: &Problem| candidates.iter().any(|candidate| candidate.route.problem() == Some(problem));
        match (device.status, &device.problem) {
            (Status::Broken, Some(problem)) if device.kind.is_none() && is_told(problem) => {}
            (Status::Hidden, Some(problem)) => {
                candidates.push(Candidate::closed(device, id.as_ref().unwrap_or(&device.id), problem.clone()))
            }
            (Status::Broken, Some(problem)) if api.is_none() => {
                candidates.push(Candidate::closed(device, &device.id, problem.clone()))
            }
            _ if routes.is_empty() && api.is_some() => {}
            _ if routes.is_empty() => candidates.push(Candidate::closed(device, &device.id, unnamed(device))),
            _ => candidates.extend(
                routes.into_iter().map(|route| Candidate { device: device.clone(), route: route.clone() }),
            ),
        }
    }
    if candidates.is_empty() { refused(missing(inventory, selector)) } else { candidates }
}

/// The candidates of each link of a request.
pub(crate) fn candidates_by_link(inventory: &Inventory, request: &Request) -> Vec<Vec<Candidate>> {
    let links = request.selectors().iter().enumerate();
    links.map(|(at, selector)| candidates(inventory, selector, at + 1 == request.selectors().len())).collect()
}

fn unnamed(device: &DeviceInfo) -> Problem {
    let id = &device.id;
    Problem::new(
        format!("{id} is used only when it is named"),
        "its driver is not one that Surefoot relies on for this kind of machine",
        format!("Use {} to try it.", setting("device").to(id)),
    )
}

/// Why `selector` covers no device, and what could be named instead.
pub(crate) fn missing(inventory: &Inventory, selector: &Selector) -> Problem {
    let (machine, devices) = (inventory.machine(), inventory.devices());
    let what = format!("cannot use {selector}");
    // A card that the driver does not list has no number, and may well be the one that was meant.
    if let Selector::Route(api, Some(_)) = *selector {
        let is_unlisted = |device: &&DeviceInfo| {
            device.routes.iter().any(|route| route.id == api.name())
                || (api == Api::Rocm && device.aliases.is_empty())
        };
        let cause =
            ranked(devices, &Selector::Route(api, None)).into_iter().find(is_unlisted).and_then(|device| {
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
    let (why, fix) = match *selector {
        _ if !Driver::any_has_route() => ("this build has no GPU back end".to_owned(), ""),
        Selector::Gpu => match software {
            Some(software) => (format!("no GPU was found, and {} is software", software.name), ""),
            None => ("no GPU was found".to_owned(), ""),
        },
        Selector::Route(api @ (Api::Rocm | Api::DirectMl), _) => (format!("{api} lists no such card"), ""),
        Selector::Route(api, index) => match Driver::of(api) {
            None => (format!("this build has no {api} back end"), ""),
            Some(driver) if !driver.is_probed_on(machine.os) => {
                (format!("this platform has no {}", driver.name()), "")
            }
            Some(driver) => {
                let (name, absence) =
                    (driver.name(), remedy::of_absence(machine, inventory.results(), driver));
                match inventory.results().report(driver).records.len() {
                    0 => absence,
                    _ if index.is_none() => (
                        format!("{name} lists only software, which runs when it is named with its number"),
                        absence.1,
                    ),
                    1 => (format!("{name} lists only {api}:0"), ""),
                    count => (format!("{name} lists only {api}:0 to {api}:{}", count - 1), ""),
                }
            }
        },
        _ => ("no device has that id".to_owned(), ""),
    };
    // A list from only some of the drivers would leave out the very device that was meant.
    let is_whole = Driver::ALL
        .iter()
        .all(|it| !it.is_probed_on(machine.os) || inventory.results().reports.contains_key(it));
    let others = match Spelling::current() {
        _ if is_whole => &format!("Ready are: {ids}."),
        Spelling::Flags => "`surefoot devices` lists what is ready.",
        _ => "The inventory lists what is ready.",
    };
    Problem::new(what, why, format!("{fix} {others}").trim_start())
}
