//! All that the probes and the self-tests have found.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use surefoot_core::{Error, ErrorKind};

use super::driver::Driver;
use super::ids;
use super::report::{ProblemText, Report};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProbeResults {
    pub reports: BTreeMap<Driver, Report>,
    /// The outcome of the known-answer test on each route that has taken it, by its id.
    pub self_tests: BTreeMap<String, Result<(), ProblemText>>,
}

impl ProbeResults {
    /// A driver that has not been probed reads as one that is not installed.
    pub fn report(&self, driver: Driver) -> &Report {
        static ABSENT: LazyLock<Report> = LazyLock::new(Report::default);
        self.reports.get(&driver).unwrap_or(&ABSENT)
    }

    /// Replaces a driver's report. A self-test holds only as long as its driver lists the same cards.
    pub fn insert(&mut self, driver: Driver, report: Report) {
        let cards = |report: &Report| -> Vec<_> {
            report.records.iter().map(|card| (card.name.clone(), card.pci.clone())).collect()
        };
        if self.reports.get(&driver).is_none_or(|old| cards(old) != cards(&report)) {
            self.self_tests.retain(|id, _| !ids::names(driver.id(), id));
        }
        self.reports.insert(driver, report);
    }

    /// Notes how a route's test went. A full card, or a wrong setting, says nothing of the route's health.
    pub fn note(&mut self, id: &str, error: Option<&Error>) {
        if error.is_none_or(|error| error.kind() == ErrorKind::Device) {
            self.self_tests.insert(id.to_owned(), error.map_or(Ok(()), |error| Err(error.problem().into())));
        }
    }

    /// Forgets the self-tests that failed, so that they are taken again, and gives their routes.
    pub fn forget_failed_tests(&mut self) -> Vec<String> {
        self.self_tests.extract_if(.., |_, test| test.is_err()).map(|(id, _)| id).collect()
    }
}
