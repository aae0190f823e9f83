//! Probes drivers in parallel, tries each of their libraries, and finds which vendor's driver is at fault.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::driver::Driver;
use super::isolate::{self, Job};
use super::libraries;
use super::machine::Machine;
use super::report::{CUDA_STUB, Failure, ProbeResults, Report};
use super::threads::parallel_map;

/// After a hang, further attempts share this fraction of a deadline.
const RETRY_DIVISOR: u32 = 4;

/// Replaces the reports of those of `drivers` that this platform may have. Each is probed once.
pub(crate) fn scan(machine: &Machine, drivers: &[Driver], results: &mut ProbeResults) {
    let is_wanted = |driver: &Driver| drivers.contains(driver) && driver.is_probed_on(machine.os);
    let drivers: Vec<_> = Driver::ALL.into_iter().filter(is_wanted).collect();
    for (&driver, report) in drivers.iter().zip(parallel_map(&drivers, |&driver| probe(machine, driver))) {
        results.insert(driver, report);
    }
}

fn probe(machine: &Machine, driver: Driver) -> Report {
    let start = Instant::now();
    let libraries = libraries::to_load(machine, driver);
    let Some((first, others)) = libraries.split_first() else { return Report::default() };
    let mut report = attempt(machine, driver, first, &[], machine.deadline);
    let rest = machine.deadline.saturating_sub(start.elapsed()).max(machine.deadline / RETRY_DIVISOR);
    if report.records.is_empty() {
        let is_new = |library: &&PathBuf| library.canonicalize().ok() != report.file;
        let others: Vec<_> = others.iter().filter(is_new).collect();
        let more = parallel_map(&others, |library| attempt(machine, driver, library, &[], rest));
        report = best(report, more);
    }
    if report.has_crashed_or_hung() {
        report.faulty_manifests = faulty_manifests(machine, driver, rest);
    } else if matches!(driver, Driver::Vulkan | Driver::OpenCl) && report.failure.is_none() {
        check_loader(machine, driver, &mut report);
    }
    tracing::debug!("probed {} in {:.0?}", driver.id(), start.elapsed());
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
    let (answer, remarks) = isolate::run(machine, job, &variables, deadline);
    let failed = |failure| Report { failure: Some(failure), ..Report::of_library(library) };
    let mut report = answer.unwrap_or_else(failed);
    report.remarks.extend(remarks);
    report
}

/// The first that lists cards; else the first real driver, whose failure says the most. The failures of
/// the others are kept as remarks.
fn best(first: Report, others: Vec<Report>) -> Report {
    let mut all: Vec<_> = [first].into_iter().chain(others).collect();
    all.sort_by_key(|report| {
        let is_stub = report.code() == Some(CUDA_STUB);
        let is_unloadable = matches!(report.failure, Some(Failure::Unloadable(_)));
        (report.records.is_empty(), !report.is_installed, is_stub, is_unloadable)
    });
    let mut best = all.remove(0);
    for other in all {
        let file = other.file.as_ref().unwrap_or(&other.library).display();
        let failure = other.failure.filter(|failure| Some(failure) != best.failure.as_ref());
        best.remarks.extend(failure.map(|it| format!("also tried {file}: {it}")));
    }
    best
}

/// A loader that lists nothing is not installed, or has no driver for these cards, or has broken ones.
fn check_loader(machine: &Machine, driver: Driver, report: &mut Report) {
    report.file = libraries::files(machine, driver).into_iter().next();
    report.is_installed = report.file.is_some() || !report.records.is_empty();
    let is_damage = |remark: &&String| {
        ["cannot open shared object", "Failed loading library", "Failed to open JSON"]
            .iter()
            .any(|it| remark.contains(it))
    };
    if let Some(remark) = report.remarks.iter().find(is_damage).filter(|_| report.records.is_empty()) {
        let text = remark.split_once("ERROR").map_or(&**remark, |(_, text)| text);
        report.failure = Some(Failure::Unloadable(text.trim_start_matches([':', ' ', '|']).to_owned()));
        report.is_installed = true;
    }
}

/// Runs each vendor's driver alone, since one that crashes takes the loader's whole list with it.
fn faulty_manifests(machine: &Machine, driver: Driver, deadline: Duration) -> Vec<PathBuf> {
    let manifests = libraries::manifests(machine, driver);
    if manifests.len() < 2 || machine.probe_command.is_none() {
        return manifests.into_iter().filter(|_| machine.probe_command.is_some()).collect();
    }
    let fails_alone = parallel_map(&manifests, |manifest| {
        let variables: Vec<_> =
            libraries::manifest_variables(driver).iter().map(|&name| (name, manifest.into())).collect();
        attempt(machine, driver, "".as_ref(), &variables, deadline).has_crashed_or_hung()
    });
    // If all of them fail, the loader or a layer is at fault.
    let is_general = fails_alone.iter().all(|&fails| fails);
    manifests
        .into_iter()
        .zip(fails_alone)
        .filter_map(|(it, fails)| (fails && !is_general).then_some(it))
        .collect()
}
