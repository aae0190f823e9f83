//! What a probe answers. It crosses a pipe and is cached, and holds facts but no advice.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use surefoot_core::{DeviceKind, Problem};

use crate::driver::Driver;

pub(crate) const NVIDIA: u32 = 0x10de;
pub(crate) const AMD: u32 = 0x1002;
pub(crate) const INTEL: u32 = 0x8086;
pub(crate) const APPLE: u32 = 0x106b;

pub(crate) fn vendor_name(vendor: u32) -> Option<&'static str> {
    Some(match vendor {
        NVIDIA => "NVIDIA",
        AMD => "AMD",
        INTEL => "Intel",
        APPLE => "Apple",
        0x13b5 => "Arm",
        0x5143 | 0x4d4f_4351 => "Qualcomm",
        0x14e4 => "Broadcom",
        0x1010 => "Imagination",
        0x1414 => "Microsoft",
        0x1ae0 => "Google",
        0x1_0005 => "Mesa",
        0x1_0006 => "PoCL",
        _ => return None,
    })
}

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
pub(crate) struct Told([String; 3]);

impl From<&Problem> for Told {
    fn from(problem: &Problem) -> Self {
        Self([problem.what(), problem.why(), problem.fix()].map(str::to_owned))
    }
}

impl From<&Told> for Problem {
    fn from(Told([what, why, fix]): &Told) -> Self {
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
    Told(Told),
}

impl Failure {
    pub fn code(&self) -> Option<i32> {
        if let Self::Code { code, .. } = self { Some(*code) } else { None }
    }
}

/// One card as one driver sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub name: Option<String>,
    pub kind: Option<Kind>,
    /// PCI's ids of the maker and of the product.
    pub vendor: Option<u32>,
    pub product: Option<u32>,
    pub pci: Option<String>,
    pub uuid: Option<String>,
    pub luid: Option<u64>,
    /// A MIG instance, which shares its card's address.
    pub is_slice: bool,
    /// A card in MIG mode, which computes only through its instances.
    pub is_sliced: bool,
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
    pub sightings: Vec<Sighting>,
    pub failure: Option<Failure>,
    /// The manifests of the vendors' drivers that fail in the same way on their own.
    pub culprits: Vec<PathBuf>,
    /// What the driver printed, and faults that did no harm.
    pub remarks: Vec<String>,
}

impl Report {
    pub fn failed(failure: Failure) -> Self {
        Self { is_installed: true, failure: Some(failure), ..Self::default() }
    }

    pub fn code(&self) -> Option<i32> {
        self.failure.as_ref()?.code()
    }

    /// Whether it holds a fault, which may have been mended since.
    pub fn has_fault(&self) -> bool {
        self.failure.is_some() || self.sightings.iter().any(|sighting| sighting.failure.is_some())
    }
}

/// All that has been learnt of a machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub reports: BTreeMap<Driver, Report>,
    /// The outcome of the known-answer test on each route that has taken it, by its id.
    pub proofs: BTreeMap<String, Result<(), Told>>,
}

/// The usual form of a UUID, with no prefix; `None` for the zeros that stand for none.
pub(crate) fn uuid_text(bytes: [u8; 16]) -> Option<String> {
    let dash = |at| if [4, 6, 8, 10].contains(&at) { "-" } else { "" };
    (bytes != [0; 16])
        .then(|| bytes.iter().enumerate().map(|(at, byte)| format!("{}{byte:02x}", dash(at))).collect())
}

pub(crate) fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}
