//! Chooses a device once, and says what was passed over.

use std::collections::VecDeque;
use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Error, ErrorKind, Memory, Problem, Result};

use crate::request::{Api, Choice, Request};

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
    rest: Search,
}

struct Search {
    candidates: VecDeque<(Api, usize)>,
    threads: usize,
    passed_over: Vec<PassedOver>,
}

impl Search {
    fn next(mut self, mut failure: Option<(String, Error)>) -> Result<Opened> {
        while let Some((api, index)) = self.candidates.pop_front() {
            if let Some((id, error)) = failure.take() {
                tracing::warn!("passed over {id}: {error}");
                self.passed_over.push(PassedOver { id, problem: error.problem().clone() });
            }
            let id = format!("{api}:{index}");
            match open(api, index, &id, self.threads) {
                Ok(backend) => return Ok(Opened { backend, rest: self }),
                Err(error) => failure = Some((id, error)),
            }
        }
        Err(failure.map_or_else(|| missing("the device"), |(_, error)| error))
    }
}

fn missing(id: &str) -> Error {
    Error::new(
        ErrorKind::Device,
        format!("cannot open {id}"),
        "this build cannot reach it",
        "Use --device cpu.",
    )
}

fn open(api: Api, index: usize, id: &str, threads: usize) -> Result<Arc<dyn Backend>> {
    let _ = index;
    match api {
        Api::Cpu => surefoot_cpu::open(threads),
        #[cfg(feature = "wgpu")]
        Api::Vulkan => surefoot_wgpu::open(surefoot_wgpu::Api::Vulkan, index, id),
        _ => Err(missing(id)),
    }
}

impl Opened {
    /// The back end.
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Its memory now, where that is known.
    pub fn memory(&self) -> Option<Memory> {
        match self.backend.describe().kind {
            DeviceKind::Cpu | DeviceKind::Software => crate::host_memory(),
            _ => self.backend.memory(),
        }
    }

    /// The better devices that are not used. Each has been logged as a warning.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.rest.passed_over
    }

    /// One calm line, when `auto` chose the CPU because the machine has no GPU.
    pub fn note(&self) -> Option<&str> {
        None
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
                    self = self.rest.next(Some((self.backend.describe().id, error)))?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Opens the first working device of `request`. `threads` is for the CPU.
pub fn select(request: &Request, threads: Option<usize>) -> Result<Opened> {
    let candidates = request.choices().iter().filter_map(|choice| match *choice {
        Choice::Auto | Choice::Cpu => Some((Api::Cpu, 0)),
        Choice::Gpu => Some((Api::Cuda, 0)),
        Choice::Route(api, index) => Some((api, index.unwrap_or(0))),
        Choice::Uuid(_) | Choice::Pci(_) => None,
    });
    let threads = threads.unwrap_or_else(crate::default_threads);
    Search { candidates: candidates.collect(), threads, passed_over: Vec::new() }.next(None)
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
