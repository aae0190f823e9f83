//! Every device in the machine.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::{DeviceKind, Error, ErrorKind, Problem, Result};

use crate::device::{DeviceInfo, Status, Way};
use crate::driver::Driver;
use crate::machine::{Machine, Os};
use crate::report::Survey;
use crate::request::{Api, Choice, Request};
use crate::{assemble, cache, isolate, open, policy, registry};

/// Every compute device in the machine, at one moment. Clones are cheap, and any thread may use them.
#[derive(Clone)]
pub struct Inventory(Arc<Snapshot>);

struct Snapshot {
    machine: Machine,
    survey: Survey,
    devices: Vec<DeviceInfo>,
}

/// The shared inventory, with what it depends on that a running program can change.
static SHARED: Mutex<Option<(Settings, Inventory)>> = Mutex::new(None);
type Settings = (Vec<(String, String)>, Vec<String>);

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
        let settings = (machine.driver_variables(), registry::ids());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, inventory)) = shared.as_ref().filter(|(old, _)| !afresh && *old == settings) {
            return Ok(inventory.clone());
        }
        Ok(shared.insert((settings, Self::take(machine)?)).1.clone())
    }

    /// Probes every driver, and tests again each route that is known to have failed.
    pub(crate) fn take(machine: Machine) -> Result<Self> {
        if machine.is_cpu_only()? {
            return Ok(Self::of(machine, Survey::default()));
        }
        let mut survey = cache::load(&machine);
        survey.probe(&machine, &Driver::ALL);
        let suspects: Vec<_> =
            survey.proofs.extract_if(.., |_, proof| proof.is_err()).map(|(id, _)| id).collect();
        if !suspects.is_empty() {
            let devices = assemble::devices(&machine, &survey);
            let routes = devices
                .iter()
                .filter(|device| device.status == Status::Ready)
                .flat_map(|device| &device.routes);
            let targets = routes
                .filter_map(|route| if let Way::Gpu(target) = &route.way { Some(target) } else { None });
            let targets: Vec<_> = targets.filter(|target| suspects.contains(&target.id)).collect();
            for (target, outcome) in
                targets.iter().zip(isolate::side_by_side(&targets, |it| open::prove(&machine, it)))
            {
                survey.note(&target.id, outcome.as_ref().err());
            }
        }
        cache::store(&machine, &survey);
        Ok(Self::of(machine, survey))
    }

    pub(crate) fn of(machine: Machine, survey: Survey) -> Self {
        let mut devices = assemble::devices(&machine, &survey);
        if machine.is_cpu_only() == Ok(true) {
            devices.retain(|device| device.id == "cpu");
        }
        Self(Arc::new(Snapshot { machine, survey, devices }))
    }

    pub(crate) fn machine(&self) -> &Machine {
        &self.0.machine
    }

    pub(crate) fn survey(&self) -> &Survey {
        &self.0.survey
    }

    /// A copy with fresh memory, load, temperature and power. Only the drivers that tell these are asked.
    #[must_use]
    pub fn remeasured(&self) -> Self {
        self.with_fresh(self.devices().iter().filter(|device| device.kind != Some(DeviceKind::Software)))
    }

    fn with_fresh<'a>(&self, devices: impl Iterator<Item = &'a DeviceInfo>) -> Self {
        let gauges: Vec<_> = devices.filter_map(|device| device.gauge).collect();
        let mut survey = self.survey().clone();
        survey.probe(
            self.machine(),
            &Driver::ALL.into_iter().filter(|it| gauges.contains(it)).collect::<Vec<_>>(),
        );
        Self::of(self.machine().clone(), survey)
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

    /// The device with this id, route, alias, UUID or PCI address, even if it is broken or hidden.
    ///
    /// Any other request, such as `gpu` or `cuda,cpu`, gives what [`choose`](Self::choose) does.
    pub fn get(&self, id: &str) -> Result<&DeviceInfo> {
        if let Some(device) = self.devices().iter().find(|device| device.id == id) {
            return Ok(device);
        }
        let request: Request = id.parse()?;
        if let [choice @ (Choice::Route(_, Some(_)) | Choice::Uuid(_) | Choice::Pci(_))] = request.choices()
            && let [device] =
                self.devices().iter().filter(|it| policy::covers(choice, it)).collect::<Vec<_>>()[..]
        {
            return Ok(device);
        }
        self.choose(id)
    }

    /// The device that a request such as `auto`, `gpu` or `cuda:1,cpu` would try first, or why there is
    /// none. Nothing is opened.
    pub fn choose(&self, request: &str) -> Result<&DeviceInfo> {
        self.route_for(&request.parse()?).map(|(device, _)| device)
    }

    pub(crate) fn route_for(&self, request: &Request) -> Result<(&DeviceInfo, String)> {
        policy::is_cpu_only(self.machine(), request)?;
        let mut refusal = None;
        for steps in policy::plan_all(self, request) {
            let step = steps.iter().find(|step| step.route.problem().is_none());
            if let Some((step, device)) =
                step.and_then(|step| Some((step, self.devices().iter().find(|it| it.id == step.device.id)?)))
            {
                return Ok((device, step.route.id.clone()));
            }
            refusal = steps
                .first()
                .and_then(|step| Some(crate::select::refusal(&step.route.id, step.route.problem()?)));
        }
        Err(refusal.unwrap_or_else(|| Error::internal("cannot choose a device", "the request is empty")))
    }

    /// Whether some ready GPU is reached through `api`, or named by it.
    pub fn is_available(&self, api: Api) -> bool {
        let mut ready = self.devices().iter().filter(|device| device.score() > 0);
        ready.any(|device| {
            device.open_routes().any(|route| route.api == api)
                || device.aliases().any(|alias| registry::names(api.name(), alias))
        })
    }

    /// The device that PyTorch should be given for a request such as `auto`, `gpu` or `cuda:1`.
    ///
    /// `auto` ends at the CPU, with a warning for each better device that PyTorch cannot use. Whether
    /// the installed PyTorch was built for the device is not known here.
    pub fn torch_device(&self, request: &str) -> Result<TorchDevice> {
        let request: Request = request.parse()?;
        policy::is_cpu_only(self.machine(), &request)?;
        let mut warnings = vec![];
        for choice in request.choices() {
            let devices = policy::ranked(self.devices(), choice);
            if devices.is_empty() {
                warnings.push(policy::missing(self, choice));
            }
            for device in devices {
                if let Some(name) = device.torch.clone() {
                    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                    return Ok(TorchDevice { name, device: device.clone(), warnings });
                }
                let what = format!("PyTorch cannot use {device}");
                warnings.push(match &device.problem {
                    Some(problem) => Problem::new(what, problem.why(), problem.fix()),
                    None if device.vendor() == Some("AMD") => Problem::new(
                        what,
                        "ROCm does not list the card",
                        "Install ROCm, if it supports this card.",
                    ),
                    None => Problem::new(
                        what,
                        "it is not reached by CUDA, ROCm or Apple Silicon's Metal",
                        "Run the model with Surefoot to use it.",
                    ),
                });
            }
        }
        let problem = warnings.into_iter().next().unwrap_or_else(|| policy::missing(self, &Choice::Gpu));
        Err(Error::from_problem(ErrorKind::Device, problem))
    }
}

impl fmt::Debug for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.devices()).finish()
    }
}

/// The answer of [`Inventory::torch_device`].
#[derive(Clone, Debug)]
pub struct TorchDevice {
    name: String,
    device: DeviceInfo,
    warnings: Vec<Problem>,
}

impl TorchDevice {
    /// What to give to `torch.device`: `cuda:1`, `mps` or `cpu`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that it stands for.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// Why each better device was not given. They have been logged too.
    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }
}

/// The route that this platform tries first, among those of this build: CUDA on Linux and Windows, Metal
/// on Apple Silicon, OpenCL on FreeBSD, and the CPU elsewhere. No driver is asked.
pub fn default_api() -> Api {
    Os::host().routes().iter().copied().find(|&api| Driver::of(api).is_some()).unwrap_or(Api::Cpu)
}
