//! Chooses a device once, and says what was passed over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use surefoot_core::{Backend, Bytes, DeviceKind, Error, ErrorKind, Memory, Problem, Result, conformance};

use crate::device::{DeviceInfo, Status, Way};
use crate::driver::Driver;
use crate::inventory::{self, Inventory};
use crate::machine::Machine;
use crate::open::{self, Target};
use crate::policy::{self, Step};
use crate::report::Survey;
use crate::request::{Choice, Request};
use crate::{cache, host};

/// A device that would have been preferred, and why it is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassedOver {
    id: String,
    problem: Problem,
}

impl PassedOver {
    /// The device's id, or the part of the request that named no device.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The cause and the remedy.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }
}

/// An open device that has passed the known-answer test.
pub struct Opened {
    backend: Arc<dyn Backend>,
    device: DeviceInfo,
    rest: Search,
}

impl Opened {
    /// The open CPU, or `webgpu` in its place, with what failed before either.
    #[cfg(target_family = "wasm")]
    pub(crate) fn in_browser(mut self, webgpu: Option<Arc<dyn Backend>>, failures: Vec<Error>) -> Self {
        if let Some(backend) = webgpu {
            (self.device, self.backend) = (crate::registry::device(&backend), backend);
        }
        self.rest.failures.extend(failures.into_iter().map(|error| ("webgpu".to_owned(), error)));
        self.rest.warn();
        self
    }

    /// The back end.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Its memory now. Where no driver tells what is free, all of it is taken to be.
    pub fn memory(&self) -> Option<Memory> {
        let (device, host) = (&self.device, self.rest.machine.memory);
        if matches!(device.kind, Some(DeviceKind::Cpu | DeviceKind::Software)) {
            return host();
        }
        let memory = self.backend.memory().or_else(|| {
            let now = self.rest.inventory.as_ref().and_then(|inventory| inventory.memory_now(device));
            now.or(device.total.zip(device.total)).map(|(free, total)| Memory { total, free })
        })?;
        let shared = host().filter(|_| device.kind == Some(DeviceKind::Integrated));
        let most = shared.map_or(u64::MAX, |host| host.free.saturating_add(device.dedicated));
        Some(Memory { free: memory.free.min(memory.total).min(most), ..memory })
    }

    /// The better devices that are not used. Each has been logged as a warning.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.rest.passed_over
    }

    /// One calm line, when `auto` found no GPU or the device is software.
    pub fn note(&self) -> Option<&str> {
        let is_alone = self.rest.choice == Choice::Auto && self.passed_over().is_empty();
        match self.device.kind? {
            DeviceKind::Software => Some("this device is software, and computes on the CPU"),
            DeviceKind::Cpu if is_alone && self.rest.is_cpu_only => {
                Some("DEVICE_SELECTION_MODE is cpu-only, so no GPU was looked for")
            }
            DeviceKind::Cpu if is_alone && self.rest.inventory.is_none() => {
                Some("this build has no GPU back end, so the CPU is used")
            }
            DeviceKind::Cpu if is_alone => Some("no GPU was found, so the CPU is used"),
            _ => None,
        }
    }

    /// Settles on the first device that `fits` accepts, starting with this one.
    ///
    /// After an error of the kind `OutOfMemory` or `Device`, the request's next candidate is opened and
    /// asked. Any other error, and that of the last candidate, is returned.
    pub fn settle<T>(mut self, mut fits: impl FnMut(&Self) -> Result<T>) -> Result<(Self, T)> {
        loop {
            match fits(&self) {
                Ok(value) => return Ok((self, value)),
                Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Device) => {
                    let Self { backend, device, mut rest } = self;
                    let id = backend.describe().id;
                    drop(backend);
                    rest.pass_over(&device, id, error);
                    self = rest.next()?;
                }
                Err(error) => return Err(error),
            }
        }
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

/// A walk through a request's links, and each link's steps.
struct Search {
    machine: Machine,
    threads: Option<usize>,
    is_cpu_only: bool,
    /// The link in hand, and those after it.
    choice: Choice,
    later: VecDeque<Choice>,
    steps: VecDeque<Step>,
    /// `None` until a link needs one.
    inventory: Option<Inventory>,
    survey: Option<Survey>,
    /// The drivers that have been probed during this search. The others' reports come from the cache.
    fresh: Vec<Driver>,
    /// The routes that did not open, so that none is tried twice.
    unopened: Vec<(Target, Error)>,
    /// What has failed since a device was last opened, and where the last link's share of it starts.
    failures: Vec<(String, Error)>,
    link_start: usize,
    passed_over: Vec<PassedOver>,
    /// How long drivers took to open.
    opening: Duration,
}

impl Search {
    fn next(mut self) -> Result<Opened> {
        loop {
            let Some(step) = self.steps.pop_front() else {
                let Some(choice) = self.later.pop_front() else { return Err(self.give_up()) };
                (self.choice, self.link_start) = (choice, self.failures.len());
                self.plan(false);
                continue;
            };
            match self.open(&step) {
                Ok(backend) => {
                    self.warn();
                    return Ok(Opened { backend, device: step.device, rest: self });
                }
                Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
                // The cache spoke of a healthier machine, and a new look may explain what has happened.
                Err(error) if error.kind() == ErrorKind::Device && self.may_be_stale(&step) => {
                    self.failures.truncate(self.link_start);
                    self.plan(true);
                }
                Err(error) => self.pass_over(&step.device, step.route.id, error),
            }
        }
    }

    fn may_be_stale(&self, step: &Step) -> bool {
        matches!(&step.route.way, Way::Gpu(target) if !self.fresh.contains(&target.driver))
            && self.passed_over.is_empty()
    }

    fn pass_over(&mut self, device: &DeviceInfo, id: String, error: Error) {
        if error.kind() == ErrorKind::OutOfMemory {
            // No other route gives the card more memory, and only `auto` settles for a lesser device.
            self.steps.retain(|step| self.choice == Choice::Auto && step.device.id != device.id);
        }
        self.failures.push((id, error));
    }

    fn warn(&mut self) {
        for (id, error) in self.failures.drain(..) {
            match self.passed_over.iter().find(|earlier| earlier.problem.why() == error.problem().why()) {
                Some(earlier) if earlier.id == id => continue,
                Some(earlier) => tracing::warn!("passed over {id} for the same reason as {}", earlier.id),
                None => {
                    let (text, start) = (error.to_string(), format!("cannot use {id}"));
                    let rest = [", as ", ": "]
                        .iter()
                        .find_map(|joint| text.strip_prefix(&start)?.strip_prefix(joint));
                    tracing::warn!("passed over {id}: {}", rest.unwrap_or(&text));
                }
            }
            self.passed_over.push(PassedOver { id, problem: error.problem().clone() });
        }
        self.link_start = 0;
    }

    /// The failure of the last link's best candidate. The others become warnings.
    fn give_up(mut self) -> Error {
        if self.link_start >= self.failures.len() {
            return Error::internal("cannot choose a device", "nothing was tried");
        }
        let (_, error) = self.failures.remove(self.link_start);
        self.failures.retain(|(_, other)| other.problem().why() != error.problem().why());
        self.warn();
        error
    }

    /// Lays out the steps of the link in hand, probing only what the cache cannot answer for.
    fn plan(&mut self, distrust_cache: bool) {
        let needed = if self.is_cpu_only { vec![] } else { policy::drivers(&self.machine, &self.choice) };
        if self.choice == Choice::Cpu
            || self.is_cpu_only
            || (self.choice == Choice::Auto && needed.is_empty() && self.machine.registered.is_empty())
        {
            let device = host::bare_processor();
            self.steps = device
                .routes
                .iter()
                .map(|route| Step { device: device.clone(), route: route.clone() })
                .collect();
            return;
        }
        let known = &self.survey.get_or_insert_with(|| cache::load(&self.machine)).reports;
        let unknown: Vec<_> =
            needed.iter().copied().filter(|it| distrust_cache || !known.contains_key(it)).collect();
        self.probe(&unknown);

        let first = self.steps.front().map(|step| (step.device.status, &step.route.way));
        let is_in_trouble = matches!(first, Some((Status::Broken, _)))
            || self.steps.iter().all(|step| step.route.problem().is_some());
        let is_at_best = matches!(first, Some((_, Way::Gpu(_) | Way::Registered(_))));
        // Free memory decides between discrete cards, and changes by the minute.
        let rivals = self
            .steps
            .iter()
            .map(|step| &step.device)
            .filter(|it| it.status == Status::Ready && it.kind == Some(DeviceKind::Discrete));
        let is_contested = rivals.clone().any(|one| rivals.clone().any(|other| other.id != one.id));
        let is_doubtful = |driver: &Driver| {
            let has_fault = self
                .survey
                .as_ref()
                .and_then(|survey| survey.reports.get(driver))
                .is_some_and(|it| it.has_fault());
            is_in_trouble
                || (has_fault && !is_at_best)
                || (is_contested && rivals.clone().any(|it| it.gauge == Some(*driver)))
        };
        let doubtful: Vec<_> =
            needed.into_iter().filter(|it| !self.fresh.contains(it) && is_doubtful(it)).collect();
        if !doubtful.is_empty() {
            self.probe(&doubtful);
        }
        // A request that names no device is answered with those that it could name.
        if self.later.is_empty() && self.steps.iter().all(|step| step.device.id.is_empty()) {
            self.probe(&Driver::ALL);
        }
    }

    fn probe(&mut self, drivers: &[Driver]) {
        let drivers: Vec<_> = drivers.iter().copied().filter(|driver| !self.fresh.contains(driver)).collect();
        let survey = self.survey.get_or_insert_default();
        if !drivers.is_empty() {
            survey.probe(&self.machine, &drivers);
            cache::store(&self.machine, survey);
            self.fresh.extend(drivers);
        }
        // A route that failed its test in an earlier run takes it again.
        let mut survey = survey.clone();
        survey.proofs.retain(|_, proof| proof.is_ok());
        let inventory = Inventory::of(self.machine.clone(), survey);
        self.steps = policy::plan(&inventory, &self.choice, self.later.is_empty()).into();
        self.inventory = Some(inventory);
    }

    fn open(&mut self, step: &Step) -> Result<Arc<dyn Backend>> {
        let backend = match &step.route.way {
            Way::Closed(problem) => return Err(refusal(&step.route.id, problem)),
            Way::Gpu(target) => {
                return self.open_gpu(target).map_err(|error| self.with_memory(error, &step.device));
            }
            Way::Cpu => surefoot_cpu::open(self.threads.unwrap_or_else(host::default_threads))?,
            Way::Registered(backend) => Arc::clone(backend),
        };
        conformance::known_answer(backend.as_ref()).map(|()| backend)
    }

    fn open_gpu(&mut self, target: &Target) -> Result<Arc<dyn Backend>> {
        if let Some((_, error)) = self.unopened.iter().find(|(other, _)| other == target) {
            return Err(error.clone());
        }
        let (machine, survey) = (&self.machine, self.survey.get_or_insert_default());
        let before = survey.proofs.get(&target.id).cloned();
        // A driver is let into this process only after it has been seen to behave in another.
        let is_trusted = machine.probe_command.is_none() || before == Some(Ok(()));
        let opened = if is_trusted { Ok(()) } else { open::prove(machine, target) }.and_then(|()| {
            cache::while_opening(machine, || {
                let start = Instant::now();
                let opened = open::here(machine, target);
                self.opening += start.elapsed();
                opened
            })
        });
        survey.note(&target.id, opened.as_ref().err());
        if survey.proofs.get(&target.id) != before.as_ref() {
            cache::store(machine, survey);
            if opened.is_err() || before.is_some() {
                inventory::forget_shared();
            }
        }
        opened.inspect_err(|error| self.unopened.push((target.clone(), error.clone())))
    }

    /// Adds the figures to the error of a card that is too full even to be opened.
    fn with_memory(&self, error: Error, device: &DeviceInfo) -> Error {
        let inventory = self.inventory.as_ref().filter(|_| error.kind() == ErrorKind::OutOfMemory);
        let Some((free, total)) = inventory.and_then(|inventory| inventory.memory_now(device)) else {
            return error;
        };
        let why = format!(
            "its driver alone needs more than the {} that is free of {} ({})",
            Bytes(free),
            Bytes(total),
            error.problem().why()
        );
        Error::new(
            error.kind(),
            error.problem().what(),
            why,
            "Stop a program that holds its memory, or choose another --device.",
        )
    }
}

/// Opens the first working device of `request`. `threads` is for the CPU.
pub fn select(request: &Request, threads: Option<usize>) -> Result<Opened> {
    select_on(Machine::host()?, request, threads)
}

pub(crate) fn select_on(machine: Machine, request: &Request, threads: Option<usize>) -> Result<Opened> {
    let start = (!cfg!(target_family = "wasm")).then(Instant::now);
    let search = Search {
        is_cpu_only: policy::is_cpu_only(&machine, request)?,
        machine,
        threads,
        choice: Choice::Auto,
        later: request.choices().iter().cloned().collect(),
        steps: VecDeque::new(),
        inventory: None,
        survey: None,
        fresh: vec![],
        unopened: vec![],
        failures: vec![],
        link_start: 0,
        passed_over: vec![],
        opening: Duration::ZERO,
    };
    search.next().inspect(|opened| {
        let (all, opening) = (start.map(|start| start.elapsed()).unwrap_or_default(), opened.rest.opening);
        tracing::debug!(
            "selection took {:.1?}, and opening the driver {opening:.1?} more",
            all.saturating_sub(opening)
        );
    })
}

/// Opens each device of `SUREFOOT_TEST_DEVICES` (by default `cpu`), for tests.
///
/// # Panics
///
/// When one cannot be opened, so that no test passes by skipping it.
pub fn test_devices() -> Vec<Arc<dyn Backend>> {
    let names = std::env::var("SUREFOOT_TEST_DEVICES").unwrap_or_else(|_| "cpu".to_owned());
    let open = |name: &str| match name.parse().and_then(|request| select(&request, None)) {
        Ok(opened) => opened.backend,
        Err(error) => panic!("SUREFOOT_TEST_DEVICES names {name:?}: {error}"),
    };
    names.split(',').map(open).collect()
}
