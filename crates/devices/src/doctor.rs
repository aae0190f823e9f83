//! Tests every route, and gathers what a bug report needs.

use std::path::Path;

use surefoot_core::{Error, Problem, Result, conformance};

use crate::device::{DeviceInfo, Route, Status, Way};
use crate::driver::Driver;
use crate::inventory::{self, Inventory};
use crate::machine::Machine;
use crate::policy::Step;
use crate::remedy::{self, nvidia};
use crate::report::{Report, Survey};
use crate::request::Request;
use crate::select::refusal;
use crate::{cache, cgroup, host, isolate, open, policy};

/// The test of one route, or the fault of a device that has none.
#[derive(Clone, Debug)]
pub struct Check {
    /// Its id.
    pub route: String,
    /// The name of its device.
    pub device: String,
    /// Whether its device is withheld, which is no fault, and so was not tested.
    pub is_hidden: bool,
    /// `None` if it computed the known answer.
    pub problem: Option<Problem>,
}

/// What was found of one driver.
#[derive(Clone, Debug)]
pub struct DriverState {
    /// Such as `cuda` or `nvml`.
    pub id: &'static str,
    /// `working`, `idle` (installed, with no card), `failing` or `absent`.
    pub state: &'static str,
    /// Its release, where it tells one.
    pub version: Option<String>,
    /// Its library.
    pub library: Option<String>,
    /// How many devices it lists.
    pub devices: usize,
    /// What it printed, and what else was tried.
    pub remarks: Vec<String>,
}

/// All that `doctor` reports.
#[derive(Debug)]
pub struct Diagnosis {
    /// The devices, with the routes that failed their tests closed.
    pub inventory: Inventory,
    /// The operating system, and what confines this process.
    pub system: String,
    /// The variables that bear on devices.
    pub variables: Vec<(String, String)>,
    /// Each driver that this platform may have.
    pub drivers: Vec<DriverState>,
    /// By device, best first.
    pub checks: Vec<Check>,
}

impl Diagnosis {
    /// The route on which `request` has been seen to compute, or why there is none.
    pub fn verdict(&self, request: &Request) -> Result<String> {
        let passed =
            |step: &Step| self.checks.iter().any(|it| it.route == step.route.id && it.problem.is_none());
        policy::is_cpu_only(self.inventory.machine(), request)?;
        let steps = policy::plan_all(&self.inventory, request);
        if let Some(step) = steps.iter().flatten().find(|step| step.route.problem().is_none() && passed(step))
        {
            return Ok(step.route.id.clone());
        }
        let route = steps.last().and_then(|steps| steps.first()).map(|step| &step.route);
        let failed = |route: &Route| self.checks.iter().find(|it| it.route == route.id)?.problem.clone();
        let problem =
            route.and_then(|route| Some((&route.id, route.problem().cloned().or_else(|| failed(route))?)));
        Err(problem.map_or_else(
            || Error::internal("cannot judge a device", "it was not tested"),
            |(id, it)| refusal(id, &it),
        ))
    }
}

/// Probes every driver and tests every route, or only those that `only` could choose.
pub fn diagnose(only: Option<&Request>) -> Result<Diagnosis> {
    diagnose_on(Machine::host()?, only).inspect(|_| inventory::forget_shared())
}

pub(crate) fn diagnose_on(machine: Machine, only: Option<&Request>) -> Result<Diagnosis> {
    let is_cpu_only = policy::is_cpu_only(&machine, only.unwrap_or(&Request::default()))?;
    let mut survey = Survey::default();
    let needed =
        |request: &Request| request.choices().iter().flat_map(|it| policy::drivers(&machine, it)).collect();
    let needed: Vec<_> = if is_cpu_only { vec![] } else { only.map_or(Driver::ALL.into(), needed) };
    if !needed.is_empty() {
        survey = cache::load(&machine);
        survey.reports.retain(|driver, _| only.is_some() && !needed.contains(driver));
        survey.proofs.retain(|_, proof| proof.is_ok());
        survey.probe(&machine, &Driver::ALL.into_iter().filter(|it| needed.contains(it)).collect::<Vec<_>>());
    }
    let inventory = Inventory::of(machine.clone(), survey.clone());

    let wanted = only.map(|request| policy::plan_all(&inventory, request).concat());
    let patients: Vec<(&DeviceInfo, Vec<Route>)> = match &wanted {
        None => inventory.devices().iter().map(|device| (device, routes_to_test(device))).collect(),
        Some(steps) => steps
            .chunk_by(|a, b| a.device.id == b.device.id)
            .map(|steps| (&steps[0].device, steps.iter().map(|step| step.route.clone()).collect()))
            .collect(),
    };
    // One card's routes take turns, since it may allow only one process at a time.
    let outcomes = isolate::side_by_side(&patients, |(_, routes)| {
        routes.iter().map(|route| test(&machine, route)).collect::<Vec<_>>()
    });
    let mut checks = vec![];
    for ((device, routes), outcomes) in patients.iter().zip(outcomes) {
        for (route, outcome) in routes.iter().zip(outcomes) {
            if matches!(route.way, Way::Gpu(_)) {
                survey.note(&route.id, outcome.as_ref().err());
            }
            let problem = outcome.err().map(|error| error.problem().clone());
            checks.push(Check {
                route: route.id.clone(),
                device: device.name.clone(),
                is_hidden: device.status == Status::Hidden,
                problem,
            });
        }
    }
    if !needed.is_empty() {
        cache::store(&machine, &survey);
    }
    let ours = ["SUREFOOT_DEVICE", "SUREFOOT_PROBE_TIMEOUT"]
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), machine.variable(name)?)));
    let probed = survey.reports.iter().filter(|(driver, _)| needed.contains(driver));
    Ok(Diagnosis {
        system: system(&machine),
        variables: machine.driver_variables().into_iter().chain(ours).collect(),
        drivers: probed.map(|(&driver, report)| driver_state(driver, report)).collect(),
        checks,
        inventory: Inventory::of(machine, survey),
    })
}

/// A ready device's routes. Any other has one closed route, which tells what is wrong with it.
fn routes_to_test(device: &DeviceInfo) -> Vec<Route> {
    let whole = |problem: &Problem, id: &str| Route {
        api: crate::Api::Custom,
        id: id.to_owned(),
        way: Way::Closed(problem.clone()),
        only_if_named: false,
    };
    match (device.status, &device.problem) {
        (Status::Ready, problem) => {
            // Every card has a closed route for a failing driver, which has an entry of its own.
            let is_own = |route: &&Route| {
                route.id.contains(':') || route.problem().is_none() || route.problem() == problem.as_ref()
            };
            let mut routes: Vec<_> = device.routes.iter().filter(is_own).cloned().collect();
            let untold = problem
                .as_ref()
                .filter(|problem| routes.iter().all(|route| route.problem() != Some(problem)));
            routes
                .extend(untold.map(|problem| whole(problem, device.aliases().next().unwrap_or(&device.id))));
            routes
        }
        (_, problem) => Vec::from_iter(problem.as_ref().map(|problem| whole(problem, &device.id))),
    }
}

fn test(machine: &Machine, route: &Route) -> Result<()> {
    match &route.way {
        Way::Cpu => conformance::known_answer(surefoot_cpu::open(host::default_threads())?.as_ref()),
        Way::Gpu(target) => open::prove(machine, target),
        Way::Registered(backend) => conformance::known_answer(backend.as_ref()),
        Way::Closed(problem) => Err(Error::from_problem(surefoot_core::ErrorKind::Device, problem.clone())),
    }
}

fn driver_state(driver: Driver, report: &Report) -> DriverState {
    let state = match &report.failure {
        _ if !report.is_installed => "absent",
        Some(_) if !remedy::is_idle(driver, report) => "failing",
        _ if report.sightings.is_empty() => "idle",
        _ => "working",
    };
    let release = report.release.filter(|&release| release > 0).map(|release| match driver {
        Driver::Hip => format!("{}.{}", release / 10_000_000, release / 100_000 % 100),
        _ => nvidia::release_name(release),
    });
    let library = report.file.as_deref().unwrap_or(&report.library);
    DriverState {
        id: driver.names().0,
        state,
        version: release
            .or_else(|| report.sightings.first().filter(|_| driver == Driver::Nvml)?.driver_version.clone()),
        library: (report.is_installed && library != Path::new("")).then(|| library.display().to_string()),
        devices: report.sightings.len(),
        remarks: report.failure.iter().map(remedy::briefly).chain(report.remarks.iter().cloned()).collect(),
    }
}

fn system(machine: &Machine) -> String {
    let mut parts = vec![
        host::os_and_kernel().unwrap_or_else(|| std::env::consts::OS.into()),
        std::env::consts::ARCH.into(),
    ];
    parts.extend(machine.is_wsl().then(|| "WSL".into()));
    parts.extend(machine.is_container().then(|| "in a container".into()));
    parts.extend(cgroup::cpu_quota(&machine.root).map(|quota| format!("CPU quota {quota:.1}")));
    parts
        .extend(machine.read("/sys/module/nvidia/version").map(|version| format!("nvidia module {version}")));
    parts.join(", ")
}
