//! Every device in the machine.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::{DeviceKind, Result, Spelling};

use super::device::{DeviceInfo, Route, Status};
use super::{assemble, cache};
use crate::probes::{Api, Driver, Machine, Os, ProbeResults, ids, isolate, parallel_map, registry, scan};

/// Every compute device in the machine, at one moment. Clones are cheap, and any thread may use them.
#[derive(Clone)]
pub struct Inventory(Arc<Snapshot>);

struct Snapshot {
    machine: Machine,
    results: ProbeResults,
    devices: Vec<DeviceInfo>,
}

/// The shared inventory, with what it depends on that a running program can change.
static SHARED: Mutex<Option<(Key, Inventory)>> = Mutex::new(None);

/// The drivers' variables, the registered back ends' ids, and the spelling of messages.
type Key = (Vec<(String, String)>, Vec<String>, Spelling);

/// Makes the next [`Inventory::shared`] look again, since a device has turned out otherwise.
pub(crate) fn forget_shared() {
    *SHARED.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

impl Inventory {
    /// The process's own inventory. The first call probes every driver, and so does a call after a
    /// driver's variable has changed. A driver's fault is never an error here: it is a broken device.
    pub fn shared() -> Result<Self> {
        Self::share(false)
    }

    /// Probes every driver again, and makes the result the shared inventory.
    pub fn refresh() -> Result<Self> {
        Self::share(true)
    }

    fn share(afresh: bool) -> Result<Self> {
        let machine = Machine::host()?;
        let key = (machine.driver_variables(), registry::ids(), machine.spelling);
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, inventory)) = shared.as_ref().filter(|(old, _)| !afresh && *old == key) {
            return Ok(inventory.clone());
        }
        Ok(shared.insert((key, Self::take(machine)?)).1.clone())
    }

    /// Probes every driver, and tests again each route that is known to have failed.
    pub(crate) fn take(machine: Machine) -> Result<Self> {
        if machine.is_cpu_only()? {
            return Ok(Self::of(machine, ProbeResults::default()));
        }
        let mut results = cache::load(&machine);
        scan(&machine, &Driver::ALL, &mut results);
        let failed = results.forget_failed_tests();
        if !failed.is_empty() {
            let devices = assemble::devices(&machine, &results);
            let ready = devices.iter().filter(|device| device.status == Status::Ready);
            let targets = ready.flat_map(|device| &device.routes).filter_map(Route::target);
            let targets: Vec<_> = targets.filter(|target| failed.contains(&target.id)).collect();
            let outcomes = parallel_map(&targets, |target| isolate::self_test(&machine, target));
            for (target, outcome) in targets.iter().zip(outcomes) {
                results.note(&target.id, outcome.as_ref().err());
            }
        }
        cache::store(&machine, &results);
        Ok(Self::of(machine, results))
    }

    pub(crate) fn of(machine: Machine, results: ProbeResults) -> Self {
        let mut devices = assemble::devices(&machine, &results);
        if machine.is_cpu_only() == Ok(true) {
            devices.retain(|device| device.id == "cpu");
        }
        Self(Arc::new(Snapshot { machine, results, devices }))
    }

    pub(crate) fn machine(&self) -> &Machine {
        &self.0.machine
    }

    pub(crate) fn results(&self) -> &ProbeResults {
        &self.0.results
    }

    /// A copy with fresh memory, load, temperature and power. Only the drivers that tell these are asked.
    #[must_use]
    pub fn remeasured(&self) -> Self {
        self.with_fresh(self.devices().iter().filter(|device| device.kind != Some(DeviceKind::Software)))
    }

    fn with_fresh<'a>(&self, devices: impl Iterator<Item = &'a DeviceInfo>) -> Self {
        let sources: Vec<_> = devices.filter_map(|device| device.memory_source).collect();
        let mut results = self.results().clone();
        scan(self.machine(), &sources, &mut results);
        Self::of(self.machine().clone(), results)
    }

    /// The free and the total bytes of one of these devices now, where its driver tells both.
    pub fn memory_now(&self, device: &DeviceInfo) -> Option<(u64, u64)> {
        let fresh = self.with_fresh([device].into_iter());
        let device = fresh.devices().iter().find(|other| other.id == device.id)?;
        device.free.zip(device.total)
    }

    /// Every device by falling score, the broken and the hidden ones included. The CPU is always there.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.0.devices
    }

    /// What `auto` would try first.
    pub fn best(&self) -> &DeviceInfo {
        let usable = |device: &&DeviceInfo| {
            device.score() > 0 && device.open_routes().any(|route| !route.only_if_named)
        };
        self.devices().iter().find(usable).unwrap_or(&self.devices()[0])
    }

    /// Whether some ready GPU is reached through `api`, or named by it.
    pub fn is_available(&self, api: Api) -> bool {
        let mut ready = self.devices().iter().filter(|device| device.score() > 0);
        ready.any(|device| {
            device.open_routes().any(|route| route.api == api)
                || device.aliases().any(|alias| ids::names(api.name(), alias))
        })
    }
}

impl fmt::Debug for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.devices()).finish()
    }
}

/// The route that this platform tries first, among those of this build: CUDA on Linux and Windows, Metal
/// on Apple Silicon, OpenCL on FreeBSD, and the CPU elsewhere. No driver is asked.
pub fn default_api() -> Api {
    Os::host().routes().iter().copied().find(|&api| Driver::of(api).is_some()).unwrap_or(Api::Cpu)
}
