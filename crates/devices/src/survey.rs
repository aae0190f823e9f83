//! Probes drivers side by side, tries each of their libraries, and finds out who is to blame.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use surefoot_core::{Error, ErrorKind};

use crate::driver::Driver;
use crate::isolate::{self, Job, side_by_side};
use crate::machine::Machine;
use crate::report::{Failure, Report, Survey};

/// After a hang, further attempts share this fraction of a deadline.
const LAST_CHANCE: u32 = 4;

impl Survey {
    /// Replaces the reports of `drivers`. A proof holds only as long as its driver lists the same cards.
    pub fn probe(&mut self, machine: &Machine, drivers: &[Driver]) {
        let drivers: Vec<_> =
            drivers.iter().copied().filter(|driver| driver.is_probed_on(machine.os)).collect();
        for (&driver, report) in drivers.iter().zip(side_by_side(&drivers, |&driver| probe(machine, driver)))
        {
            let cards = |report: &Report| -> Vec<_> {
                report.sightings.iter().map(|card| (card.name.clone(), card.pci.clone())).collect()
            };
            if self.reports.get(&driver).is_none_or(|old| cards(old) != cards(&report)) {
                self.proofs.retain(|id, _| id.split(':').next() != Some(driver.names().0));
            }
            self.reports.insert(driver, report);
        }
    }

    /// Notes how a route's test went. A full card, or a wrong setting, says nothing of the route's health.
    pub fn note(&mut self, id: &str, error: Option<&Error>) {
        match error {
            None => self.proofs.insert(id.to_owned(), Ok(())),
            Some(error) if error.kind() == ErrorKind::Device => {
                self.proofs.insert(id.to_owned(), Err(error.problem().into()))
            }
            Some(_) => None,
        };
    }
}

fn probe(machine: &Machine, driver: Driver) -> Report {
    let start = Instant::now();
    let libraries = driver.libraries(machine);
    let Some((first, others)) = libraries.split_first() else { return Report::default() };
    let mut report = attempt(machine, driver, first, &[], machine.deadline);
    let rest = machine.deadline.saturating_sub(start.elapsed()).max(machine.deadline / LAST_CHANCE);
    if report.sightings.is_empty() {
        let is_new = |library: &&PathBuf| library.canonicalize().ok() != report.file;
        let others: Vec<_> = others.iter().filter(is_new).collect();
        let more = side_by_side(&others, |library| attempt(machine, driver, library, &[], rest));
        report = best(report, more);
    }
    if matches!(report.failure, Some(Failure::Crashed(_) | Failure::Hung(_))) {
        report.culprits = culprits(machine, driver, rest);
    } else if matches!(driver, Driver::Vulkan | Driver::OpenCl) && report.failure.is_none() {
        judge_loader(machine, driver, &mut report);
    }
    tracing::debug!("probed {} in {:.0?}", driver.names().0, start.elapsed());
    report
}

fn attempt(
    machine: &Machine,
    driver: Driver,
    library: &Path,
    variables: &[(&str, OsString)],
    deadline: Duration,
) -> Report {
    let job = Job::List { driver, library: library.into(), root: machine.root.clone() };
    // Vulkan's loader skips a driver that does not load, and says so only when it is asked to.
    let variables = [variables, &[("VK_LOADER_DEBUG", "error".into())]].concat();
    let outcome = isolate::run(machine, job, &variables, deadline);
    let failed = |failure| Report { library: library.into(), ..Report::failed(failure) };
    let mut report = outcome.answer.unwrap_or_else(failed);
    report.remarks.extend(outcome.remarks);
    report
}

/// The first that lists cards; else the first real driver, whose failure says the most. The failures of
/// the others are kept as remarks.
fn best(first: Report, others: Vec<Report>) -> Report {
    let mut all: Vec<_> = [first].into_iter().chain(others).collect();
    all.sort_by_key(|report| {
        let is_stub = report.code() == Some(crate::remedy::nvidia::STUB);
        let is_unloadable = matches!(report.failure, Some(Failure::Unloadable(_)));
        (report.sightings.is_empty(), !report.is_installed, is_stub, is_unloadable)
    });
    let mut best = all.remove(0);
    for other in all {
        let file = other.file.as_ref().unwrap_or(&other.library).display();
        let failure = other.failure.filter(|failure| Some(failure) != best.failure.as_ref());
        best.remarks.extend(failure.map(|it| format!("also tried {file}: {}", crate::remedy::briefly(&it))));
    }
    best
}

/// A loader that lists nothing is not installed, or has no driver for these cards, or has broken ones.
fn judge_loader(machine: &Machine, driver: Driver, report: &mut Report) {
    report.file = driver.files(machine).into_iter().next();
    report.is_installed = report.file.is_some() || !report.sightings.is_empty();
    let is_damage = |remark: &&String| {
        ["cannot open shared object", "Failed loading library", "Failed to open JSON"]
            .iter()
            .any(|it| remark.contains(it))
    };
    if let Some(remark) = report.remarks.iter().find(is_damage).filter(|_| report.sightings.is_empty()) {
        let text = remark.split_once("ERROR").map_or(&**remark, |(_, text)| text);
        report.failure = Some(Failure::Unloadable(text.trim_start_matches([':', ' ', '|']).to_owned()));
        report.is_installed = true;
    }
}

/// Runs each vendor's driver alone, since one that crashes takes the loader's whole list with it.
fn culprits(machine: &Machine, driver: Driver, deadline: Duration) -> Vec<PathBuf> {
    let manifests = driver.manifests(machine);
    if manifests.len() < 2 || machine.probe_command.is_none() {
        return manifests.into_iter().filter(|_| machine.probe_command.is_some()).collect();
    }
    let fails_alone = side_by_side(&manifests, |manifest| {
        let names: &[_] = if driver == Driver::Vulkan {
            &["VK_DRIVER_FILES", "VK_ICD_FILENAMES"]
        } else {
            &["OCL_ICD_VENDORS"]
        };
        let variables: Vec<_> = names.iter().map(|&name| (name, manifest.into())).collect();
        let report = attempt(machine, driver, "".as_ref(), &variables, deadline);
        matches!(report.failure, Some(Failure::Crashed(_) | Failure::Hung(_)))
    });
    // If all of them fail, the loader or a layer is at fault.
    let is_general = fails_alone.iter().all(|&fails| fails);
    manifests
        .into_iter()
        .zip(fails_alone)
        .filter(|&(_, fails)| fails && !is_general)
        .map(|(it, _)| it)
        .collect()
}
