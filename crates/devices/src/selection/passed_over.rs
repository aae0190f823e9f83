//! What failed on the way to a device, and the warnings that it becomes.

use surefoot_core::{Error, Problem};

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

#[derive(Default)]
pub(super) struct Failures {
    /// What has failed since a device was last opened, and where the last link's share of it starts.
    pending: Vec<(String, Error)>,
    link_start: usize,
    /// What has been warned of.
    pub passed_over: Vec<PassedOver>,
}

impl Failures {
    pub fn push(&mut self, id: String, error: Error) {
        self.pending.push((id, error));
    }

    pub fn start_link(&mut self) {
        self.link_start = self.pending.len();
    }

    /// Forgets the last link's failures, since it is tried again.
    pub fn restart_link(&mut self) {
        self.pending.truncate(self.link_start);
    }

    pub fn warn(&mut self) {
        for (id, error) in self.pending.drain(..) {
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
    pub fn give_up(&mut self) -> Error {
        if self.link_start >= self.pending.len() {
            return Error::internal("cannot choose a device", "nothing was tried");
        }
        let (_, error) = self.pending.remove(self.link_start);
        self.pending.retain(|(_, other)| other.problem().why() != error.problem().why());
        self.warn();
        error
    }
}
