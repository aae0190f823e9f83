//! Tests every route, and gathers what a bug report needs.

use std::path::Path;

use surefoot_core::{Error, ErrorKind, Problem, Result, conformance};

use crate::inventory::remedy::{self, nvidia};
use crate::inventory::{Access, DeviceInfo, Inventory, Route, Status, cache, forget_shared};
use crate::probes::{Driver, Machine, ProbeResults, Report, cgroup, host, isolate, parallel_map, scan};
use crate::selection::policy::{self, Candidate, refusal};
use crate::selection::{Request, open_cpu};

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
        policy::is_cpu_only(self.inventory.machine(), request)?;
        let mut verdict = Err(not_tested());
        for (at, link) in request.selectors().iter().enumerate() {
            let is_last = at + 1 == request.selectors().len();
            let routes =
                link.parts().iter().map(|it| self.passed(&policy::candidates(&self.inventory, it, is_last)));
            verdict = verdict.or_else(|_| routes.collect::<Result<Vec<_>>>());
        }
        verdict.map(|routes| routes.join("+"))
    }

    /// The first of `candidates` that passed its test, or why the best one did not.
    fn passed(&self, candidates: &[Candidate]) -> Result<String> {
        let checks = |id| self.checks.iter().filter(move |check| check.route == id);
        let mut open = candidates.iter().map(|it| &it.route).filter(|route| route.problem().is_none());
        if let Some(route) = open.find(|route| checks(&*route.id).any(|check| check.problem.is_none())) {
            return Ok(route.id.clone());
        }
        let refused = candidates.first().and_then(|Candidate { route, .. }| {
            let problem = route.problem().or_else(|| checks(&*route.id).next()?.problem.as_ref())?;
            Some(refusal(&route.id, problem))
        });
        Err(refused.unwrap_or_else(not_tested))
    }
}

fn not_tested() -> Error {
    Error::internal("cannot judge a device", "it was not tested")
}

/// Probes every driver and tests every route, or only those that `only` could choose.
pub fn diagnose(only: Option<&Request>) -> Result<Diagnosis> {
    diagnose_on(Machine::host()?, only).inspect(|_| forget_shared())
}

pub(crate) fn diagnose_on(machine: Machine, only: Option<&Request>) -> Result<Diagnosis> {
    let is_cpu_only = policy::is_cpu_only(&machine, only.unwrap_or(&Request::default()))?;
    let mut results = ProbeResults::default();
    let needed =
        |request: &Request| request.selectors().iter().flat_map(|it| policy::drivers(&machine, it)).collect();
    let needed: Vec<_> = if is_cpu_only { vec![] } else { only.map_or(Driver::ALL.into(), needed) };
    if !needed.is_empty() {
        results = cache::load(&machine);
        results.reports.retain(|driver, _| only.is_some() && !needed.contains(driver));
        results.forget_failed_tests();
        scan(&machine, &needed, &mut results);
    }
    let inventory = Inventory::of(machine.clone(), results.clone());

    let wanted = only.map(|request| policy::candidates_by_link(&inventory, request).concat());
    let tests: Vec<(&DeviceInfo, Vec<Route>)> = match &wanted {
        None => inventory.devices().iter().map(|device| (device, routes_to_test(device))).collect(),
        Some(candidates) => candidates
            .chunk_by(|a, b| a.device.id == b.device.id)
            .map(|same| (&same[0].device, same.iter().map(|it| it.route.clone()).collect()))
            .collect(),
    };
    // One card's routes take turns, since it may allow only one process at a time.
    let outcomes = parallel_map(&tests, |(_, routes)| {
        routes.iter().map(|route| test(&machine, route)).collect::<Vec<_>>()
    });
    let mut checks = vec![];
    for ((device, routes), outcomes) in tests.iter().zip(outcomes) {
        for (route, outcome) in routes.iter().zip(outcomes) {
            if route.target().is_some() {
                results.note(&route.id, outcome.as_ref().err());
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
        cache::store(&machine, &results);
    }
    let ours = ["SUREFOOT_DEVICE", "SUREFOOT_PROBE_TIMEOUT"]
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), machine.variable(name)?)));
    let probed = results.reports.iter().filter(|(driver, _)| needed.contains(driver));
    Ok(Diagnosis {
        system: system(&machine),
        variables: machine.driver_variables().into_iter().chain(ours).collect(),
        drivers: probed.map(|(&driver, report)| driver_state(driver, report)).collect(),
        checks,
        inventory: Inventory::of(machine, results),
    })
}

/// A ready device's routes. Any other has one closed route, which tells what is wrong with it.
fn routes_to_test(device: &DeviceInfo) -> Vec<Route> {
    let problem = device.problem();
    let closed = |id| problem.map(|problem| Route::closed(id, problem.clone()));
    if device.status != Status::Ready {
        return Vec::from_iter(closed(&device.id));
    }
    // Every card has a closed route for a failing driver, which has an entry of its own.
    let is_own = |route: &&Route| route.id.contains(':') || [None, problem].contains(&route.problem());
    let mut routes: Vec<_> = device.routes.iter().filter(is_own).cloned().collect();
    if routes.iter().all(|route| route.problem() != problem) {
        routes.extend(closed(device.aliases().next().unwrap_or(&device.id)));
    }
    routes
}

fn test(machine: &Machine, route: &Route) -> Result<()> {
    match &route.access {
        Access::Cpu => open_cpu(None).map(drop),
        Access::Gpu(target) => isolate::self_test(machine, target),
        Access::Registered(backend) => conformance::known_answer(backend.as_ref()),
        Access::Closed(problem) => Err(Error::from_problem(ErrorKind::Device, problem.clone())),
    }
}

fn driver_state(driver: Driver, report: &Report) -> DriverState {
    let state = match &report.failure {
        _ if !report.is_installed => "absent",
        Some(_) if !remedy::is_idle(driver, report) => "failing",
        _ if report.records.is_empty() => "idle",
        _ => "working",
    };
    let release = report.release.filter(|&release| release > 0).map(|release| match driver {
        Driver::Hip => format!("{}.{}", release / 10_000_000, release / 100_000 % 100),
        _ => nvidia::release_name(release),
    });
    let library = report.file.as_deref().unwrap_or(&report.library);
    let failure = report.failure.iter().map(ToString::to_string);
    DriverState {
        id: driver.id(),
        state,
        version: release
            .or_else(|| report.records.first().filter(|_| driver == Driver::Nvml)?.driver_version.clone()),
        library: (report.is_installed && library != Path::new("")).then(|| library.display().to_string()),
        devices: report.records.len(),
        remarks: failure.chain(report.remarks.iter().cloned()).collect(),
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
    parts.extend(nvidia::module_version(machine).map(|version| format!("nvidia module {version}")));
    parts.join(", ")
}
