//! Builds as much of the inventory as a request needs, probing only what the cache cannot answer for.

use surefoot_core::{DeviceKind, Error};

use super::policy::{self, Candidate};
use super::request::Selector;
use crate::inventory::{Access, DeviceInfo, Inventory, Status, cache, forget_shared, unprobed};
use crate::probes::{Driver, Machine, ProbeResults, Target, scan};

/// A browser has none to probe or to open, and its module is smaller without the code for that.
pub(super) const HAS_DRIVERS: bool = !cfg!(target_family = "wasm");

/// What is known of the machine during one selection. All the selectors of a request share it.
pub(super) struct Discovery {
    pub machine: Machine,
    pub is_cpu_only: bool,
    /// `None` until a selector needs one.
    pub inventory: Option<Inventory>,
    results: ProbeResults,
    /// The drivers that have been probed during this selection. The others' reports come from the cache.
    fresh: Vec<Driver>,
}

impl Discovery {
    pub fn new(machine: Machine, is_cpu_only: bool) -> Self {
        Self { machine, is_cpu_only, inventory: None, results: ProbeResults::default(), fresh: vec![] }
    }

    /// The candidates of `selector`. `is_last` says that no other link follows.
    pub fn candidates(&mut self, selector: &Selector, is_last: bool, distrust_cache: bool) -> Vec<Candidate> {
        let needed = policy::drivers(&self.machine, selector);
        let has_only_cpu = needed.is_empty() && self.machine.registered.is_empty();
        if *selector == Selector::Cpu || self.is_cpu_only || (*selector == Selector::Auto && has_only_cpu) {
            let device = unprobed::bare_processor();
            return vec![Candidate { route: device.routes[0].clone(), device }];
        }
        if HAS_DRIVERS && self.inventory.is_none() {
            self.results = cache::load(&self.machine);
        }
        let mut unknown = needed.clone();
        unknown.retain(|driver| distrust_cache || !self.results.reports.contains_key(driver));
        let mut candidates = policy::candidates(self.probe(&unknown), selector, is_last);
        let doubtful = self.doubtful(needed, &candidates);
        if !doubtful.is_empty() {
            candidates = policy::candidates(self.probe(&doubtful), selector, is_last);
        }
        // A request that names no device is answered with those that it could name.
        if is_last && candidates.iter().all(|candidate| candidate.device.id.is_empty()) {
            candidates = policy::candidates(self.probe(&Driver::ALL), selector, is_last);
        }
        candidates
    }

    /// Those of `drivers` whose cached reports are not enough to decide between `candidates`.
    fn doubtful(&self, drivers: Vec<Driver>, candidates: &[Candidate]) -> Vec<Driver> {
        let first = candidates.first().map(|first| (first.device.status, &first.route.access));
        let is_in_trouble = matches!(first, Some((Status::Broken, _)))
            || candidates.iter().all(|candidate| candidate.route.problem().is_some());
        let is_at_best = matches!(first, Some((_, Access::Gpu(_) | Access::Registered(_))));
        // Free memory decides between discrete cards, and changes by the minute.
        let devices = candidates.iter().map(|candidate| &candidate.device);
        let rivals = devices.filter(|it| it.status == Status::Ready && it.kind == Some(DeviceKind::Discrete));
        let is_contested = rivals.clone().any(|one| rivals.clone().any(|other| other.id != one.id));
        let is_doubtful = |driver: Driver| {
            is_in_trouble
                || (self.results.report(driver).has_fault() && !is_at_best)
                || (is_contested && rivals.clone().any(|it| it.memory_source == Some(driver)))
        };
        drivers.into_iter().filter(|&driver| !self.is_fresh(driver) && is_doubtful(driver)).collect()
    }

    fn probe(&mut self, drivers: &[Driver]) -> &Inventory {
        let drivers: Vec<_> = drivers.iter().copied().filter(|&driver| !self.is_fresh(driver)).collect();
        if HAS_DRIVERS && !drivers.is_empty() {
            scan(&self.machine, &drivers, &mut self.results);
            cache::store(&self.machine, &self.results);
            self.fresh.extend(drivers);
        }
        let mut results = self.results.clone();
        results.forget_failed_tests();
        self.inventory.insert(Inventory::of(self.machine.clone(), results))
    }

    pub fn is_fresh(&self, driver: Driver) -> bool {
        self.fresh.contains(&driver)
    }

    pub fn has_passed_test(&self, target: &Target) -> bool {
        self.results.self_tests.get(&target.id) == Some(&Ok(()))
    }

    /// Notes how opening a route went, and caches that if it is news.
    pub fn note(&mut self, target: &Target, error: Option<&Error>) {
        let before = self.results.self_tests.get(&target.id).cloned();
        self.results.note(&target.id, error);
        if self.results.self_tests.get(&target.id) != before.as_ref() {
            cache::store(&self.machine, &self.results);
            if error.is_some() || before.is_some() {
                forget_shared();
            }
        }
    }

    /// The free and the total bytes of a device, from a new probe.
    pub fn memory_now(&self, device: &DeviceInfo) -> Option<(u64, u64)> {
        self.inventory.as_ref().filter(|_| HAS_DRIVERS)?.memory_now(device)
    }
}
