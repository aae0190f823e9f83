//! The devices that a request has opened.

use std::sync::Arc;
use std::time::Instant;

use surefoot_core::{Backend, DeviceKind, Error, ErrorKind, Memory, Problem, Result, setting};

use super::limits::MemoryLimits;
use super::passed_over::PassedOver;
use super::request::{Request, Selector};
use super::room::{self, Room};
use super::search::{Member, Search};
use crate::probes::Machine;

/// One or more open devices that have passed the known-answer test.
pub struct Opened {
    /// Never empty. The CPU is last.
    members: Vec<Member>,
    /// The one that is meant where there is room for only one.
    leader: usize,
    /// Why the best device is not alone, if the request left that open.
    crowding: Option<Problem>,
    /// Where to go on from, if the model does not fit.
    rest: Search,
}

impl Opened {
    fn next_of(mut rest: Search) -> Result<Self> {
        Ok(Self { members: rest.open_next()?, leader: 0, crowding: None, rest })
    }

    /// The open CPU, or `webgpu` in its place, with what failed before either.
    #[cfg(target_family = "wasm")]
    pub(super) fn in_browser(
        mut self,
        webgpu: Option<Arc<dyn Backend>>,
        failures: Vec<surefoot_core::Error>,
    ) -> Self {
        if let Some(backend) = webgpu {
            let device = crate::inventory::unprobed::registered(&backend);
            self.members = vec![Member { backend, device, driver: 0 }];
        }
        for error in failures {
            self.rest.failures.push("webgpu".to_owned(), error);
        }
        self.rest.failures.warn();
        self
    }

    /// The back end.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.members[self.leader].backend
    }

    /// Its memory now, within any limit. Where no driver tells what is free, all of it is taken to be.
    pub fn memory(&self) -> Option<Memory> {
        let memory = room::memory(&self.members[self.leader], &self.rest);
        if self.rest.limits.is_empty() {
            return memory;
        }
        let free = self.rooms().swap_remove(self.leader).free?;
        Some(Memory { total: memory.map_or(free, |it| it.total), free })
    }

    /// Each of the devices, with the memory that it has for a model now.
    pub fn rooms(&self) -> Vec<Room> {
        room::rooms(&self.members, &self.rest)
    }

    /// The same if the CPU were one of them.
    pub fn rooms_with_host(&self) -> Result<Vec<Room>> {
        let host = self.members.iter().all(|member| member.device.kind != Some(DeviceKind::Cpu));
        let host = host.then(|| self.rest.open_host()).transpose()?;
        Ok(room::rooms(&Vec::from_iter(self.members.iter().cloned().chain(host)), &self.rest))
    }

    /// These with the route `id` as the one that is meant where there is room for only one.
    pub fn led_by(self, id: &str) -> Self {
        let leader = self.members.iter().position(|member| member.backend.describe().id == id);
        Self { leader: leader.unwrap_or(self.leader), ..self }
    }

    /// Their routes, with `+` between them.
    pub fn link(&self) -> String {
        Vec::from_iter(self.members.iter().map(|member| member.backend.describe().id)).join("+")
    }

    /// Whether the request lets Surefoot take any device, the CPU included.
    pub fn is_automatic(&self) -> bool {
        self.rest.link == Selector::Auto
    }

    /// The host's memory now, within any limit on the CPU.
    pub fn host_memory(&self) -> Option<Memory> {
        let memory = (self.rest.discovery.machine.memory)()?;
        if self.rest.limits.is_empty() {
            return Some(memory);
        }
        let free =
            self.rest.open_host().ok().and_then(|host| room::rooms(&[host], &self.rest).swap_remove(0).free);
        Some(Memory { free: free.unwrap_or(memory.free), ..memory })
    }

    /// Why `auto` or `gpu` has taken several devices: the best one's refusal.
    pub fn crowding(&self) -> Option<&Problem> {
        self.crowding.as_ref()
    }

    /// Refuses several devices for work that runs on one, such as "tensors".
    pub fn require_single(&self, purpose: &str) -> Result<()> {
        if self.members.len() == 1 {
            return Ok(());
        }
        let what = format!("cannot use {} for {purpose}", self.rest.link);
        let fix = format!("Name one device, as in {}.", setting("device").to(self.backend().describe().id));
        Err(Error::new(ErrorKind::Usage, what, "only a model that generates can span devices", fix))
    }

    /// The better devices that are not used. Each has been logged as a warning.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.rest.failures.passed_over
    }

    /// One calm line, when `auto` found no GPU or the device is software.
    pub fn note(&self) -> Option<&str> {
        let is_alone =
            self.rest.link == Selector::Auto && self.passed_over().is_empty() && self.members.len() == 1;
        match self.members[0].device.kind? {
            DeviceKind::Software => Some("this device is software, and computes on the CPU"),
            DeviceKind::Cpu if is_alone && self.rest.discovery.is_cpu_only => {
                Some("DEVICE_SELECTION_MODE is cpu-only, so no GPU was looked for")
            }
            DeviceKind::Cpu if is_alone && self.rest.discovery.inventory.is_none() => {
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
    pub fn settle<T>(self, mut fits: impl FnMut(&Self) -> Result<T>) -> Result<(Self, T)> {
        self.search(false, |opened| opened.require_single("this work").and_then(|()| fits(opened)))
    }

    /// As [`Opened::settle`], for work that can span devices. `fits` is also given those that a link joins. Where the
    /// best card of `auto` or `gpu` has too little memory, it is given all cards, and then for `auto` the CPU too.
    pub fn settle_or_split<T>(self, fits: impl FnMut(&Self) -> Result<T>) -> Result<(Self, T)> {
        self.search(!cfg!(target_family = "wasm"), fits)
    }

    fn search<T>(mut self, may_split: bool, mut fits: impl FnMut(&Self) -> Result<T>) -> Result<(Self, T)> {
        // If all devices together are too small, that says more than what the last of them lacks alone.
        let mut widest = None;
        loop {
            let error = match fits(&self) {
                Ok(value) => return Ok((self, value)),
                Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Device) => error,
                Err(error) => return Err(error),
            };
            if may_split && widest.is_none() && error.kind() == ErrorKind::OutOfMemory {
                for partners in self.partners()? {
                    self.members.extend(partners);
                    match fits(&self) {
                        Ok(value) => {
                            self.rest.failures.warn();
                            return Ok((Self { crowding: Some(error.problem().clone()), ..self }, value));
                        }
                        Err(error) if error.kind() == ErrorKind::OutOfMemory => widest = Some(error),
                        Err(error) if error.kind() == ErrorKind::Device => tracing::warn!("{error}"),
                        Err(error) => return Err(error),
                    }
                }
            }
            let Self { members, mut rest, .. } = self;
            let is_joined = rest.link.parts().len() > 1;
            let id = if is_joined { rest.link.to_string() } else { members[0].backend.describe().id };
            rest.pass_over(&members[0].device, id, error);
            drop(members);
            self = Self::next_of(rest).map_err(|last| match widest.take() {
                Some(widest) if last.kind() == ErrorKind::OutOfMemory => widest,
                _ => last,
            })?;
        }
    }

    /// The devices that may join a GPU which the request did not name, in the order in which they are added.
    fn partners(&mut self) -> Result<Vec<Vec<Member>>> {
        let first = self.members[0].device.clone();
        if !matches!(self.rest.link, Selector::Auto | Selector::Gpu)
            || first.kind == Some(DeviceKind::Cpu)
            || self.members.len() > 1
        {
            return Ok(vec![]);
        }
        let host = (self.rest.link == Selector::Auto).then(|| self.rest.open_host()).transpose()?;
        let groups = [self.rest.open_other_cards(&first), Vec::from_iter(host)];
        Ok(groups.into_iter().filter(|group| !group.is_empty()).collect())
    }
}

/// Opens the first working device of `request`. `threads` is for the CPU.
pub fn select(request: &Request, threads: Option<usize>) -> Result<Opened> {
    select_within(request, threads, &[])
}

/// The same, where each device that `limits` names may be asked for at most so many bytes, its driver's included.
pub fn select_within(request: &Request, threads: Option<usize>, limits: &[(String, u64)]) -> Result<Opened> {
    select_on(Machine::host()?, request, threads, (limits, false))
}

/// The same, and measures what a card's driver takes even if it has no limit.
pub fn select_measured(
    request: &Request,
    threads: Option<usize>,
    limits: &[(String, u64)],
) -> Result<Opened> {
    select_on(Machine::host()?, request, threads, (limits, true))
}

pub(crate) fn select_on(
    machine: Machine,
    request: &Request,
    threads: Option<usize>,
    (limits, measures): (&[(String, u64)], bool),
) -> Result<Opened> {
    let start = (!cfg!(target_family = "wasm")).then(Instant::now);
    let mut search = Search::new(machine, request, threads)?;
    if !cfg!(target_family = "wasm") {
        search.limits = MemoryLimits::new(limits, &mut search.discovery)?;
        search.measures = measures || !limits.is_empty();
    }
    Opened::next_of(search).inspect(|opened| {
        let opening = opened.rest.opening_time;
        let own = start.map(|start| start.elapsed()).unwrap_or_default().saturating_sub(opening);
        tracing::debug!("selection took {own:.1?}, and opening the driver {opening:.1?} more");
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
        Ok(opened) => Arc::clone(opened.backend()),
        Err(error) => panic!("SUREFOOT_TEST_DEVICES names {name:?}: {error}"),
    };
    names.split(',').map(open).collect()
}
