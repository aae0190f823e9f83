//! Walks through a request's links, and each link's candidates, until one opens.

use std::collections::VecDeque;
use std::sync::Arc;

use surefoot_core::{Backend, Error, ErrorKind, Result};

use super::discovery::Discovery;
use super::open::Attempts;
use super::passed_over::Failures;
use super::policy::{self, Candidate};
use super::request::{Request, Selector};
use crate::inventory::DeviceInfo;
use crate::probes::Machine;

pub(super) struct Search {
    pub discovery: Discovery,
    pub attempts: Attempts,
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
            discovery: Discovery::new(machine, is_cpu_only),
            attempts: Attempts::default(),
            failures: Failures::default(),
            threads,
            link: Selector::Auto,
            candidates: VecDeque::new(),
            later: request.selectors().iter().cloned().collect(),
        })
    }

    /// The next candidate that opens. Those before it have been warned of.
    pub fn open_next(&mut self) -> Result<(Arc<dyn Backend>, DeviceInfo)> {
        loop {
            let Some(candidate) = self.candidates.pop_front() else {
                self.link = self.later.pop_front().ok_or_else(|| self.failures.give_up())?;
                self.failures.start_link();
                self.find_candidates(false);
                continue;
            };
            match self.attempts.open(&mut self.discovery, &candidate, self.threads) {
                Ok(backend) => {
                    self.failures.warn();
                    return Ok((backend, candidate.device));
                }
                Err(error) if error.kind() == ErrorKind::Usage => return Err(error),
                // The cache spoke of a healthier machine, and a new look may explain what has happened.
                Err(error) if error.kind() == ErrorKind::Device && self.may_be_stale(&candidate) => {
                    self.failures.restart_link();
                    self.find_candidates(true);
                }
                Err(error) => self.pass_over(&candidate.device, candidate.route.id, error),
            }
        }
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
