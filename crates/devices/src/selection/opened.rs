//! The device that a request has opened.

use std::sync::Arc;
use std::time::Instant;

use surefoot_core::{Backend, DeviceKind, ErrorKind, Memory, Result};

use super::passed_over::PassedOver;
use super::request::{Request, Selector};
use super::search::Search;
use crate::inventory::DeviceInfo;
use crate::probes::Machine;

/// An open device that has passed the known-answer test.
pub struct Opened {
    backend: Arc<dyn Backend>,
    device: DeviceInfo,
    /// Where to go on from, if the model does not fit.
    rest: Search,
}

impl Opened {
    fn next_of(mut rest: Search) -> Result<Self> {
        let (backend, device) = rest.open_next()?;
        Ok(Self { backend, device, rest })
    }

    /// The open CPU, or `webgpu` in its place, with what failed before either.
    #[cfg(target_family = "wasm")]
    pub(super) fn in_browser(
        mut self,
        webgpu: Option<Arc<dyn Backend>>,
        failures: Vec<surefoot_core::Error>,
    ) -> Self {
        if let Some(backend) = webgpu {
            (self.device, self.backend) = (crate::inventory::unprobed::registered(&backend), backend);
        }
        for error in failures {
            self.rest.failures.push("webgpu".to_owned(), error);
        }
        self.rest.failures.warn();
        self
    }

    /// The back end.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Its memory now. Where no driver tells what is free, all of it is taken to be.
    pub fn memory(&self) -> Option<Memory> {
        let (device, host) = (&self.device, self.rest.discovery.machine.memory);
        if matches!(device.kind, Some(DeviceKind::Cpu | DeviceKind::Software)) {
            return host();
        }
        let memory = self.backend.memory().or_else(|| {
            let now = self.rest.discovery.memory_now(device);
            now.or(device.total.zip(device.total)).map(|(free, total)| Memory { total, free })
        })?;
        let shared = host().filter(|_| device.kind == Some(DeviceKind::Integrated));
        let most = shared.map_or(u64::MAX, |host| host.free.saturating_add(device.dedicated));
        Some(Memory { free: memory.free.min(memory.total).min(most), ..memory })
    }

    /// The better devices that are not used. Each has been logged as a warning.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.rest.failures.passed_over
    }

    /// One calm line, when `auto` found no GPU or the device is software.
    pub fn note(&self) -> Option<&str> {
        let is_alone = self.rest.link == Selector::Auto && self.passed_over().is_empty();
        match self.device.kind? {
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
    pub fn settle<T>(mut self, mut fits: impl FnMut(&Self) -> Result<T>) -> Result<(Self, T)> {
        loop {
            match fits(&self) {
                Ok(value) => return Ok((self, value)),
                Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Device) => {
                    let Self { backend, device, mut rest } = self;
                    let id = backend.describe().id;
                    drop(backend);
                    rest.pass_over(&device, id, error);
                    self = Self::next_of(rest)?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Opens the first working device of `request`. `threads` is for the CPU.
pub fn select(request: &Request, threads: Option<usize>) -> Result<Opened> {
    select_on(Machine::host()?, request, threads)
}

pub(crate) fn select_on(machine: Machine, request: &Request, threads: Option<usize>) -> Result<Opened> {
    let start = (!cfg!(target_family = "wasm")).then(Instant::now);
    Opened::next_of(Search::new(machine, request, threads)?).inspect(|opened| {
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
        Ok(opened) => opened.backend,
        Err(error) => panic!("SUREFOOT_TEST_DEVICES names {name:?}: {error}"),
    };
    names.split(',').map(open).collect()
}
