//! What the probes answer, in a form that can cross a pipe and be cached.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use surefoot_core::{DeviceKind, Error, ErrorKind, Problem};

use super::driver::Driver;
use super::ids;

/// The `CUresult` of the CUDA toolkit's stub library.
pub(crate) const CUDA_STUB: i32 = 34;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Discrete,
    Integrated,
    Software,
}

impl From<Kind> for DeviceKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Discrete => Self::Discrete,
            Kind::Integrated => Self::Integrated,
            Kind::Software => Self::Software,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pool {
    pub total: u64,
    pub free: Option<u64>,
}

impl Pool {
    /// Drivers say 0 for a size that they do not know, and some report more free than there is.
    pub fn new(total: u64, free: Option<u64>) -> Option<Self> {
        (total > 0).then(|| Self { total, free: free.map(|free| free.min(total)) })
    }
}

/// A [`Problem`] on its way through a pipe or the cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProblemText([String; 3]);

impl From<&Problem> for ProblemText {
    fn from(problem: &Problem) -> Self {
        Self([problem.what(), problem.why(), problem.fix()].map(str::to_owned))
    }
}

impl From<&ProblemText> for Problem {
    fn from(ProblemText([what, why, fix]): &ProblemText) -> Self {
        Self::new(what, why, fix)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// A call gave the driver's own error code.
    Code {
        call: String,
        code: i32,
    },
    /// The library is there, but does not load or lacks a function.
    Unloadable(String),
    /// How the probe's process ended.
    Crashed(String),
    /// After how many seconds it was given up.
    Hung(f64),
    /// The probe never ran, so nothing is known of the driver.
    NotRun(String),
    Explained(ProblemText),
}

impl Failure {
    pub fn not_run(error: impl ToString) -> Self {
        Self::NotRun(error.to_string())
    }

    pub fn code(&self) -> Option<i32> {
        if let Self::Code { code, .. } = self { Some(*code) } else { None }
    }

    /// The problem to give when no more is known than what happened, and `during` what.
    pub fn problem(&self, driver: Driver, during: &str) -> Problem {
        let (name, brief) = (driver.name(), self.to_string());
        let (why, fix) = match self {
            Self::Explained(text) => return text.into(),
            Self::Hung(_) => (
                format!("{name} hung while {during}{}", brief.trim_start_matches("it hung")),
                "Restart the machine or update the driver. If it is only slow, raise SUREFOOT_PROBE_TIMEOUT.",
            ),
            Self::Crashed(how) => {
                (format!("{name} crashed while {during} ({how})"), "Update or reinstall the driver.")
            }
            Self::NotRun(_) => {
                (brief, "Let this program start its probe command, which must call isolate_probes first.")
            }
            Self::Unloadable(_) => (brief, "Reinstall the driver, with the libraries that it needs."),
            Self::Code { .. } => (brief, "Restart the machine; if that does not help, reinstall the driver."),
        };
        Problem::new(format!("{name} does not work"), why, fix)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code { call, code } if *code < 0 => write!(f, "{call} gave error {code:#x}"),
            Self::Code { call, code } => write!(f, "{call} gave error {code}"),
            Self::Unloadable(text) => write!(f, "it does not load ({text})"),
            Self::Crashed(how) => write!(f, "it crashed ({how})"),
            Self::Hung(seconds) => write!(f, "it hung, and was given up after {seconds} s"),
            Self::NotRun(text) => write!(f, "it could not be probed ({text})"),
            Self::Explained(text) => f.write_str(Problem::from(text).why()),
        }
    }
}

/// One card as one driver sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceRecord {
    pub name: Option<String>,
    pub kind: Option<Kind>,
    /// PCI's ids of the maker and of the product.
    pub vendor: Option<u32>,
    pub product: Option<u32>,
    pub pci: Option<String>,
    pub uuid: Option<String>,
    pub luid: Option<u64>,
    /// A MIG instance, which shares its card's address.
    pub is_mig_instance: bool,
    /// A card in MIG mode, which computes only through its instances.
    pub is_mig_enabled: bool,
    pub driver_version: Option<String>,
    pub own_memory: Option<Pool>,
    /// The host's memory, as far as the card can use it.
    pub shared_memory: Option<Pool>,
    /// From 0 to 1.
    pub utilization: Option<f64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub capability: Option<(u32, u32)>,
    pub architecture: Option<String>,
    pub cores: Option<u32>,
    pub formats: Vec<String>,
    /// The kernel's driver that has claimed it: empty for none, and `None` where that is not known.
    pub kernel_driver: Option<String>,
    /// Such as `/dev/dri/renderD128`.
    pub render_node: Option<String>,
    /// Its place among KFD's GPUs.
    pub kfd_order: Option<usize>,
    /// Why this driver lists it but cannot use it.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub is_installed: bool,
    /// What the probe was told to load.
    pub library: PathBuf,
    /// The file that this turned out to be, links followed.
    pub file: Option<PathBuf>,
    /// CUDA's and HIP's own number for their release.
    pub release: Option<i32>,
    /// In the driver's own order, which numbers its routes.
    pub records: Vec<DeviceRecord>,
    pub failure: Option<Failure>,
    /// The manifests of the vendors' drivers that fail in the same way on their own.
    pub faulty_manifests: Vec<PathBuf>,
    /// What the driver printed, and faults that did no harm.
    pub remarks: Vec<String>,
}

impl Report {
    /// With nothing known yet but what is to be loaded.
    pub fn of_library(library: &Path) -> Self {
        Self { is_installed: true, library: library.into(), ..Self::default() }
    }

    pub fn code(&self) -> Option<i32> {
        self.failure.as_ref()?.code()
    }

    pub fn has_crashed_or_hung(&self) -> bool {
        matches!(self.failure, Some(Failure::Crashed(_) | Failure::Hung(_)))
    }

    /// Whether it holds a fault, which may have been mended since.
    pub fn has_fault(&self) -> bool {
        self.failure.is_some() || self.records.iter().any(|record| record.failure.is_some())
    }
}

pub(crate) fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// All that the probes and the self-tests have found.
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
