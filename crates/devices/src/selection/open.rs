//! Opens a candidate, and gives it the known-answer test.

use std::sync::Arc;
use std::time::{Duration, Instant};

use surefoot_core::{Backend, Bytes, Error, ErrorKind, Result, conformance, setting};

use super::discovery::Discovery;
use super::policy::{Candidate, refusal};
use crate::inventory::{Access, DeviceInfo, cache};
use crate::probes::{Target, host, isolate, open};

/// The CPU's back end, tested.
pub(crate) fn cpu(threads: Option<usize>) -> Result<Arc<dyn Backend>> {
    let backend = surefoot_cpu::open(threads.unwrap_or_else(host::default_threads))?;
    conformance::known_answer(backend.as_ref()).map(|()| backend)
}

/// The attempts of one selection.
#[derive(Default)]
pub(super) struct Attempts {
    /// The routes that did not open, so that none is tried twice.
    failed: Vec<(Target, Error)>,
    /// How long drivers took to open.
    pub time: Duration,
}

impl Attempts {
    pub fn open(
        &mut self,
        discovery: &mut Discovery,
        candidate: &Candidate,
        threads: Option<usize>,
    ) -> Result<Arc<dyn Backend>> {
        let Candidate { device, route } = candidate;
        match &route.access {
            Access::Cpu => cpu(threads),
            Access::Gpu(target) => {
                self.gpu(discovery, target).map_err(|error| with_memory(error, discovery, device))
            }
            Access::Registered(backend) => {
                conformance::known_answer(backend.as_ref()).map(|()| Arc::clone(backend))
            }
            Access::Closed(problem) => Err(refusal(&route.id, problem)),
        }
    }

    fn gpu(&mut self, discovery: &mut Discovery, target: &Target) -> Result<Arc<dyn Backend>> {
        if let Some((_, error)) = self.failed.iter().find(|(other, _)| other == target) {
            return Err(error.clone());
        }
        let machine = &discovery.machine;
        // A driver is let into this process only after it has been seen to behave in another.
        let is_trusted = machine.probe_command.is_none() || discovery.has_passed_test(target);
        let opened = if is_trusted { Ok(()) } else { isolate::self_test(machine, target) }.and_then(|()| {
            cache::while_opening(machine, || {
                let start = Instant::now();
                let opened = open::in_process(machine.opener, target);
                self.time += start.elapsed();
                opened
            })
        });
        discovery.note(target, opened.as_ref().err());
        opened.inspect_err(|error| self.failed.push((target.clone(), error.clone())))
    }
}

/// Adds the figures to the error of a card that is too full even to be opened.
fn with_memory(error: Error, discovery: &Discovery, device: &DeviceInfo) -> Error {
    let memory = (error.kind() == ErrorKind::OutOfMemory).then(|| discovery.memory_now(device));
    let Some((free, total)) = memory.flatten() else { return error };
    let (free, total, cause) = (Bytes(free), Bytes(total), error.problem().why());
    let why = format!("its driver alone needs more than the {free} that is free of {total} ({cause})");
    let fix = format!("Stop a program that holds its memory, or choose another {}.", setting("device"));
    Error::new(error.kind(), error.problem().what(), why, fix)
}
