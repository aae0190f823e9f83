//! One entry of the inventory.

use std::fmt;
use std::sync::Arc;

use surefoot_core::{Backend, DeviceKind, Problem};

use crate::probes::{Api, Driver, Target};

/// Shared memory adds no more to a score, so that it never outranks a discrete card.
const MOST_FOR_SHARED: u32 = 49;

/// Whether a device can be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// Some route reaches it.
    #[default]
    Ready,
    /// No route works.
    Broken,
    /// A variable such as `CUDA_VISIBLE_DEVICES`, a container or a scheduler withholds it.
    Hidden,
}

impl Status {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Broken => "broken",
            Self::Hidden => "hidden",
        }
    }
}

/// How a route is opened, or why it cannot be.
#[derive(Clone)]
pub(crate) enum Access {
    Cpu,
    Gpu(Target),
    Registered(Arc<dyn Backend>),
    Closed(Problem),
}

#[derive(Clone)]
pub(crate) struct Route {
    pub api: Api,
    /// Such as `cuda:0`, or `cuda` for a driver that should list the card and does not.
    pub id: String,
    pub access: Access,
    /// Not among the platform's own routes.
    pub only_if_named: bool,
}

impl Route {
    /// Stands for a whole device, or a part of a request, that cannot be used.
    pub fn closed(id: &str, problem: Problem) -> Self {
        Self { api: Api::Custom, id: id.to_owned(), access: Access::Closed(problem), only_if_named: false }
    }

    pub fn target(&self) -> Option<&Target> {
        if let Access::Gpu(target) = &self.access { Some(target) } else { None }
    }

    pub fn problem(&self) -> Option<&Problem> {
        if let Access::Closed(problem) = &self.access { Some(problem) } else { None }
    }
}

/// A physical device as it was when the inventory was taken. What is not known is `None`.
///
/// A driver that fails is listed too, as a broken device of no kind, unless a broken card tells of it.
#[derive(Clone, Default)]
pub struct DeviceInfo {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) kind: Option<DeviceKind>,
    pub(crate) status: Status,
    pub(crate) problem: Option<Problem>,
    pub(crate) routes: Vec<Route>,
    pub(crate) aliases: Vec<String>,
    pub(crate) vendor: Option<String>,
    pub(crate) driver_version: Option<String>,
    pub(crate) pci: Option<String>,
    pub(crate) uuid: Option<String>,
    pub(crate) total: Option<u64>,
    pub(crate) free: Option<u64>,
    /// The part of `total` that is not the host's.
    pub(crate) dedicated: u64,
    /// The driver that tells its memory.
    pub(crate) memory_source: Option<Driver>,
    pub(crate) utilization: Option<f64>,
    pub(crate) celsius: Option<f64>,
    pub(crate) watts: Option<f64>,
    pub(crate) capability: Option<(u32, u32)>,
    pub(crate) architecture: Option<String>,
    pub(crate) cores: Option<u32>,
    pub(crate) formats: Vec<String>,
    pub(crate) instruction_sets: Vec<String>,
    pub(crate) torch: Option<String>,
}

impl DeviceInfo {
    /// Its best route, such as `cuda:0` or `cpu`. With no route, its PCI address or its driver's name.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The maker's name for it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its class. A driver that named no card has none.
    pub fn kind(&self) -> Option<DeviceKind> {
        self.kind
    }

    /// Whether it can be used.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Why it is broken or hidden. For a ready device, why a better route than its own cannot be used.
    pub fn problem(&self) -> Option<&Problem> {
        self.problem.as_ref()
    }

    /// 100 for a discrete GPU, 50 for an integrated one and 10 for the CPU, plus 1 for each GB of free
    /// video memory (49 at most, if it is shared). 0 if it is broken, hidden or software.
    pub fn score(&self) -> u32 {
        if self.status == Status::Ready { self.score_with(self.free.or(self.total).unwrap_or(0)) } else { 0 }
    }

    pub(crate) fn score_with(&self, bytes: u64) -> u32 {
        let gigabytes = (bytes / 1_000_000_000).min(1 << 20) as u32;
        match self.kind {
            Some(DeviceKind::Discrete) => 100 + gigabytes,
            Some(DeviceKind::Integrated) => 50 + gigabytes.min(MOST_FOR_SHARED),
            Some(DeviceKind::Cpu) => 10,
            _ => 0,
        }
    }

    pub(crate) fn open_routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(|route| route.problem().is_none())
    }

    /// The ids of its working routes, best first.
    pub fn routes(&self) -> impl Iterator<Item = &str> {
        self.open_routes().map(|route| route.id.as_str())
    }

    /// The API of its best working route.
    pub fn api(&self) -> Option<Api> {
        self.open_routes().next().map(|route| route.api)
    }

    /// Other ids that name it, such as `rocm:0` and `directml:1`.
    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        self.aliases.iter().map(String::as_str)
    }

    /// Its maker.
    pub fn vendor(&self) -> Option<&str> {
        self.vendor.as_deref()
    }

    /// Its driver's version, in the driver's own form.
    pub fn driver_version(&self) -> Option<&str> {
        self.driver_version.as_deref()
    }

    /// Such as `0000:01:00.0`.
    pub fn pci_address(&self) -> Option<&str> {
        self.pci.as_deref()
    }

    /// Its UUID, in the form that its vendor's tools print.
    pub fn uuid(&self) -> Option<&str> {
        self.uuid.as_deref()
    }

    /// Bytes. An integrated GPU's include the host memory that it can use; the CPU's are within cgroups.
    pub fn total_memory(&self) -> Option<u64> {
        self.total
    }

    /// Bytes that could be allocated, never more than the total.
    pub fn free_memory(&self) -> Option<u64> {
        self.free
    }

    /// How busy it is, from 0 to 1.
    pub fn utilization(&self) -> Option<f64> {
        self.utilization
    }

    /// Degrees Celsius.
    pub fn temperature(&self) -> Option<f64> {
        self.celsius
    }

    /// The watts that it draws.
    pub fn power(&self) -> Option<f64> {
        self.watts
    }

    /// CUDA's or HIP's major and minor number for it.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        self.capability
    }

    /// Such as `sm_90`, `gfx1100` or `x86_64`.
    pub fn architecture(&self) -> Option<&str> {
        self.architecture.as_deref()
    }

    /// A GPU's multiprocessors or compute units. The physical cores of the CPU that this process may use.
    pub fn cores(&self) -> Option<u32> {
        self.cores
    }

    /// The number formats that it is known to compute in, such as `f16`, `bf16` and `int8`.
    pub fn number_formats(&self) -> impl Iterator<Item = &str> {
        self.formats.iter().map(String::as_str)
    }

    /// The CPU's vector instructions, such as `avx2` and `neon`.
    pub fn instruction_sets(&self) -> impl Iterator<Item = &str> {
        self.instruction_sets.iter().map(String::as_str)
    }

    /// PyTorch's name for it, in PyTorch's own numbering: `cuda:1` (for ROCm too), `mps` or `cpu`.
    pub fn torch_device(&self) -> Option<&str> {
        self.torch.as_deref()
    }
}

impl fmt::Debug for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, name, status, problem, .. } = self;
        let mut fields = f.debug_struct("DeviceInfo");
        fields.field("id", id).field("name", name).field("status", status).field("problem", problem);
        fields.finish_non_exhaustive()
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id, self.name)
    }
}
