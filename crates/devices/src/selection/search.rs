//! Walks through a request's links, and each link's candidates, until one opens and passes the known-answer test.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use surefoot_core::{Backend, Bytes, DeviceKind, Error, ErrorKind, Problem, Result, conformance, setting};

use super::discovery::{Discovery, HAS_DRIVERS};
use super::limits::MemoryLimits;
use super::passed_over::Failures;
use super::policy::{self, Candidate, refusal};
use super::request::{Request, Selector};
use crate::inventory::{Access, DeviceInfo, cache, unprobed};
use crate::probes::{Driver, Machine, Target, host, isolate, open};

/// The CPU's back end, tested.
pub(crate) fn open_cpu(threads: Option<usize>) -> Result<Arc<dyn Backend>> {
    let backend = surefoot_cpu::open(threads.unwrap_or_else(host::default_threads))?;
    conformance::known_answer(backend.as_ref()).map(|()| backend)
}

/// An open device.
#[derive(Clone)]
pub(super) struct Member {
    pub backend: Arc<dyn Backend>,
    pub device: DeviceInfo,
    /// The bytes that its driver took on being opened; 0 unless they were measured.
    pub driver: u64,
}

pub(super) struct Search {
    pub limits: MemoryLimits,
    /// Whether to measure what drivers take, which costs two more probes of each card.
    pub measures: bool,
    pub discovery: Discovery,
    /// The routes that did not open, so that none is tried twice.
    failed: Vec<(Target, Error)>,
    /// How long drivers took to open.
    pub opening_time: Duration,
    pub failures: Failures,
    /// For the CPU.
    threads: Option<usize>,
    /// The link in hand, what is left of its candidates, and the links after it.
    pub link: Selector,
    candidates: VecDeque<Candidate>,
    later: VecDeque<Selector>,
}

impl Search {
    pub fn new(machine: Machine, request: &Request, threads: Option<usize>) -> Result<Self> {
        let is_cpu_only = policy::is_cpu_only(&machine, request)?;
        Ok(Self {
            limits: MemoryLimits::default(),
            measures: false,
            discovery: Discovery::new(machine, is_cpu_only),
            failed: vec![],
            opening_time: Duration::ZERO,
            failures: Failures::default(),
            threads,
            link: Selector::Auto,
            candidates: VecDeque::new(),
            later: request.selectors().iter().cloned().collect(),
        })
    }

    /// The next candidate that opens, or all of a link that joins several. Those before have been warned of.
    pub fn open_next(&mut self) -> Result<Vec<Member>> {
        let mut members = Vec::from_iter(self.open_in_link()?);
        while members.is_empty() {
            let link = self.later.pop_front().ok_or_else(|| self.failures.give_up())?;
            members = self.open_link(link)?;
        }
        self.failures.warn();
        Ok(members)
    }

    /// A device for each part of `link` with the CPU last, or none at all.
    fn open_link(&mut self, link: Selector) -> Result<Vec<Member>> {
        let mut members = Vec::<Member>::new();
        for part in link.parts() {
            self.link = part.clone();
            self.failures.start_link();
            self.find_candidates(false);
            // In `cuda+cuda:0`, or `gpu+cuda:1`, one part must not take what the other has.
            let is_taken =
                |it: &Candidate| members.iter().any(|member| member.backend.describe().id == it.route.id);
            self.candidates.retain(|candidate| !is_taken(candidate));
            if self.candidates.is_empty() {
                let (what, why) =
                    (format!("cannot use {link}"), format!("{part} is a device that it has named already"));
                return Err(Error::new(ErrorKind::Usage, what, why, "Name each device once."));
            }
            let Some(member) = self.open_in_link()? else { return Ok(vec![]) };
            members.push(member);
        }
        if members.len() > 1 {
            members.sort_by_key(|member| member.device.kind == Some(DeviceKind::Cpu));
            (self.link, self.candidates) = (link, VecDeque::new());
        }
        Ok(members)
    }

    fn open_in_link(&mut self) -> Result<Option<Member>> {
        while let Some(candidate) = self.candidates.pop_front() {
            match self.open(&candidate) {
                Ok(member) => return Ok(Some(member)),
                Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
                // The cache spoke of a healthier machine, and a new look may explain what has happened.
                Err(error) if error.kind() == ErrorKind::Device && self.may_be_stale(&candidate) => {
                    self.failures.restart_link();
                    self.find_candidates(true);
                }
                Err(error) => self.pass_over(&candidate.device, candidate.route.id, error),
            }
        }
        Ok(None)
    }

    /// Opens each card that the link in hand has yet to try, but for `first`. One that fails is passed over.
    pub fn open_other_cards(&mut self, first: &DeviceInfo) -> Vec<Member> {
        let mut members = Vec::<Member>::new();
        for candidate in self.candidates.clone() {
            let Candidate { device, route } = &candidate;
            let is_new = device.id != first.id && members.iter().all(|member| member.device.id != device.id);
            if is_new && device.kind == Some(DeviceKind::Discrete) {
                match self.open(&candidate) {
                    Ok(member) => members.push(member),
                    Err(error) => self.failures.push(route.id.clone(), error),
                }
            }
        }
        members
    }

    pub fn open_host(&self) -> Result<Member> {
        Ok(Member { backend: open_cpu(self.threads)?, device: unprobed::bare_processor(), driver: 0 })
    }

    fn open(&mut self, Candidate { device, route }: &Candidate) -> Result<Member> {
        /// A route is open once in a process, so later selections find its driver's memory taken already.
        static TAKEN: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
        let is_measured =
            self.measures && route.target().is_some() && device.kind == Some(DeviceKind::Discrete);
        let free =
            |it: &Self| is_measured.then(|| it.discovery.memory_now(device)).flatten().map(|now| now.0);
        let before = free(self);
        let backend = match &route.access {
            Access::Cpu => open_cpu(self.threads),
            Access::Gpu(_) if !HAS_DRIVERS => {
                Err(Error::internal("cannot open a route", "there are no drivers"))
            }
            Access::Gpu(target) => self.open_gpu(target).map_err(|error| self.with_memory(error, device)),
            Access::Registered(it) => conformance::known_answer(it.as_ref()).map(|()| Arc::clone(it)),
            Access::Closed(problem) => Err(refusal(&route.id, problem)),
        }?;
        let driver = before.zip(free(self)).map_or(0, |(before, now)| {
            let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
            let most = taken.entry(route.id.clone()).or_default();
            *most = before.saturating_sub(now).max(*most);
            *most
        });
        Ok(Member { backend, device: device.clone(), driver })
    }

    fn open_gpu(&mut self, target: &Target) -> Result<Arc<dyn Backend>> {
        if let Some((_, error)) = self.failed.iter().find(|(other, _)| other == target) {
            return Err(error.clone());
        }
        let machine = &self.discovery.machine;
        let has_passed = self.discovery.has_passed_test(target);
        if target.compiles_all && !has_passed {
            tracing::warn!(
                "the driver compiles the kernels for {} when it is first used, which takes minutes",
                target.id
            );
        }
        if target.driver == Driver::Cuda
            && target.name.as_deref().is_some_and(surefoot_gpu::lacks_tensor_cores)
        {
            let fix = format!(
                "Use {}, once the card's Vulkan driver is installed.",
                setting("device").to("vulkan")
            );
            let (what, why) = (
                format!("{} will be slow", target.id),
                "CUDA's kernels need tensor cores, and this card imitates them",
            );
            tracing::warn!("{}", Problem::new(what, why, fix));
        }
        // A driver is let into this process only after it has been seen to behave in another.
        let is_trusted = machine.probe_command.is_none() || has_passed;
        let opened = if is_trusted { Ok(()) } else { isolate::self_test(machine, target) }.and_then(|()| {
            cache::while_opening(machine, || {
                let start = Instant::now();
                let opened = open::in_process(machine.opener, target);
                self.opening_time += start.elapsed();
                opened
            })
        });
        self.discovery.note(target, opened.as_ref().err());
        opened.inspect_err(|error| self.failed.push((target.clone(), error.clone())))
    }

    /// Adds the figures to the error of a card that is too full even to be opened.
    fn with_memory(&self, error: Error, device: &DeviceInfo) -> Error {
        let memory = (error.kind() == ErrorKind::OutOfMemory).then(|| self.discovery.memory_now(device));
        let Some((free, total)) = memory.flatten() else { return error };
        let (free, total, cause) = (Bytes(free), Bytes(total), error.problem().why());
        let why = format!("its driver alone needs more than the {free} that is free of {total} ({cause})");
        let fix = format!("Stop a program that holds its memory, or choose another {}.", setting("device"));
        Error::new(error.kind(), error.problem().what(), why, fix)
    }

    fn find_candidates(&mut self, distrust_cache: bool) {
        self.candidates = self.discovery.candidates(&self.link, self.later.is_empty(), distrust_cache).into();
    }

    fn may_be_stale(&self, candidate: &Candidate) -> bool {
        candidate.route.target().is_some_and(|target| !self.discovery.is_fresh(target.driver))
            && self.failures.passed_over.is_empty()
    }

    pub fn pass_over(&mut self, device: &DeviceInfo, id: String, error: Error) {
        if error.kind() == ErrorKind::OutOfMemory {
            // No other route gives the card more memory, and only `auto` settles for a lesser device.
            self.candidates.retain(|other| self.link == Selector::Auto && other.device.id != device.id);
        }
        self.failures.push(id, error);
    }
}
