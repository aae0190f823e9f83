//! From the probes' results to devices, each with its routes, its status and its problem.

use surefoot_core::{Memory, Problem};
use surefoot_gpu::lacks_tensor_cores;

use super::card::{self, Card, Entry};
use super::device::{Access, DeviceInfo, Route, Status};
use super::masks::{self, Masked};
use super::remedy::{self, nvidia};
use super::unprobed;
use crate::probes::ids::{NVIDIA, vendor_name};
use crate::probes::report::{Kind, Pool};
use crate::probes::{Api, Driver, Machine, Os, ProbeResults, Report, Target};

const OLDEST_MACOS: u32 = 12;

/// Every device, best first.
pub(crate) fn devices(machine: &Machine, results: &ProbeResults) -> Vec<DeviceInfo> {
    let (cards, host) = (card::merge(results), (machine.memory)());
    let context = Context { machine, results, cards: &cards, host };
    let masked = masks::apply(machine, &cards);
    let mut devices: Vec<_> =
        cards.iter().zip(masked).map(|(card, masked)| context.device(card, masked)).collect();
    devices.push(unprobed::processor(host));
    devices.extend(machine.registered.iter().map(unprobed::registered));
    let failing = Driver::ALL.into_iter().filter_map(|driver| context.failing_driver(driver, &devices));
    devices.extend(failing.collect::<Vec<_>>());
    devices.sort_by_key(|device| {
        (std::cmp::Reverse(device.score()), device.status == Status::Ready && device.score() == 0)
    });
    devices
}

struct Context<'a> {
    machine: &'a Machine,
    results: &'a ProbeResults,
    cards: &'a [Card],
    host: Option<Memory>,
}

impl Context<'_> {
    fn device(&self, card: &Card, masked: Masked) -> DeviceInfo {
        let Self { machine, results, .. } = *self;
        let mut device = self.properties(card);
        device.routes = self.routes(card);
        let hidden = remedy::of_withheld(machine, results, card, self.cards).or(masked.hidden);
        let (first, best) = (device.routes.first(), device.open_routes().next());
        let of_route = first.and_then(Route::problem).cloned();
        let has_rocm = results.report(Driver::Hip).is_installed;
        let of_kfd = remedy::of_kfd(machine, card);

        let numbered = device.routes.iter().find(|route| route.id.contains(':'));
        let ids = [best.or(numbered).map(|route| route.id.clone()), device.pci.clone(), device.uuid.clone()];
        // A MIG instance's address is its card's, and so not its own.
        let id =
            ids.into_iter().flatten().find(|id| !card.is_mig_instance() || Some(id) != device.pci.as_ref());
        let id = id.unwrap_or_else(|| format!("{}-{}", card.0[0].driver.id(), card.0[0].index));
        let torch = match card.by(Driver::Cuda) {
            Some(entry) if entry.record.failure.is_some() => None,
            Some(entry) => Some(format!("cuda:{}", entry.index)),
            None if matches!(machine.os, Os::Mac { intel: false, .. }) => {
                best.filter(|route| route.api == Api::Metal).map(|_| "mps".to_owned())
            }
            None => masked.rocm.filter(|_| of_kfd.is_none()).map(|index| format!("cuda:{index}")),
        };
        let has_failed_test =
            torch.as_ref().and_then(|id| results.self_tests.get(id)).is_some_and(Result::is_err);
        let (status, problem) = match (hidden, best) {
            (Some(problem), _) => (Status::Hidden, Some(problem)),
            (None, Some(_)) => (Status::Ready, of_route.or(of_kfd.filter(|_| has_rocm))),
            (None, None) => {
                let known = remedy::of_kernel(machine, card).or(of_route).or(of_kfd);
                (Status::Broken, Some(known.unwrap_or_else(|| remedy::of_unrouted(machine, card))))
            }
        };
        let has_dxcore = !results.report(Driver::DirectMl).records.is_empty();
        let directml = card.by(if has_dxcore { Driver::DirectMl } else { Driver::Dx12 });
        let aliases = [(Api::Rocm, masked.rocm), (Api::DirectMl, directml.map(|entry| entry.index))];
        DeviceInfo {
            id,
            torch: torch
                .filter(|_| status != Status::Hidden && !(has_failed_test && card.vendor() == Some(NVIDIA))),
            aliases: aliases
                .into_iter()
                .filter_map(|(api, index)| Some(format!("{api}:{}", index?)))
                .collect(),
            status,
            problem,
            ..device
        }
    }

    fn properties(&self, card: &Card) -> DeviceInfo {
        let (vendor, memory) = (card.vendor().and_then(vendor_name), card.memory());
        let (own, shared) = memory.map_or((None, None), |(own, shared, _)| (own, shared));
        // Shared memory is the host's, and no more of it can be had than the host has.
        let shared = shared.map(|pool| match self.host {
            Some(host) => {
                let total = pool.total.min(host.total);
                let most = if self.machine.os.shares_only_free_memory() { host.free } else { total };
                Pool { total, free: Some(pool.free.unwrap_or(total).min(most).min(total)) }
            }
            None => pool,
        });
        let pools = || own.iter().chain(&shared);
        let unnamed = || {
            let ids = card.vendor().zip(card.first_of(|it| it.product));
            let ids = ids.map(|(maker, product)| format!(" {maker:04x}:{product:04x}"));
            format!("{} GPU{}", vendor.unwrap_or("unknown"), ids.unwrap_or_default())
        };
        let mut formats: Vec<String> = vec![];
        for format in card.0.iter().flat_map(|entry| &entry.record.formats) {
            formats.extend((!formats.contains(format)).then(|| format.clone()));
        }
        let of_library =
            || card.by(Driver::Cuda).and_then(|_| nvidia::library_version(self.results.report(Driver::Cuda)));
        let of_module = || nvidia::module_version(self.machine).filter(|_| card.vendor() == Some(NVIDIA));
        DeviceInfo {
            name: card.first_of(|it| it.name.clone()).unwrap_or_else(unnamed),
            kind: card.first_of(|it| it.kind).or(card.vendor().map(|_| card.kind())).map(Into::into),
            vendor: vendor.map(str::to_owned),
            driver_version: card
                .first_of(|it| it.driver_version.clone())
                .or_else(of_module)
                .or_else(of_library),
            pci: card.pci(),
            uuid: card.uuid().filter(|_| card.kind() != Kind::Software),
            total: pools().map(|pool| pool.total).reduce(u64::saturating_add),
            free: memory
                .and_then(|_| pools().try_fold(0_u64, |sum, pool| Some(sum.saturating_add(pool.free?)))),
            dedicated: own.map_or(0, |pool| pool.total),
            memory_source: memory
                .map(|(.., driver)| driver)
                .filter(|driver| !matches!(driver, Driver::Cuda | Driver::Hip)),
            utilization: card
                .own()
                .find_map(|entry| entry.record.utilization)
                .filter(|busy| (0.0..=1.0).contains(busy)),
            celsius: card.first_of(|it| it.celsius),
            watts: card.first_of(|it| it.watts),
            capability: card.first_of(|it| it.capability),
            architecture: card.first_of(|it| it.architecture.clone()),
            // HIP counts pairs of compute units on recent cards.
            cores: card
                .by(Driver::Sysfs)
                .and_then(|entry| entry.record.cores)
                .or(card.first_of(|it| it.cores)),
            formats,
            ..DeviceInfo::default()
        }
    }

    /// The routes that the card has, and those that it would have if their drivers worked, best first.
    fn routes(&self, card: &Card) -> Vec<Route> {
        let Self { machine, results, .. } = *self;
        let usual = machine.os.routes();
        let mut routes = vec![];
        for (&driver, report) in &results.reports {
            let Some(api) = driver.route() else { continue };
            let route = |id, access| Route { api, id, access, only_if_named: !usual.contains(&api) };
            for entry in card.0.iter().filter(|entry| entry.driver == driver) {
                let id = format!("{api}:{}", entry.index);
                routes.push(route(id.clone(), self.access(id, report, entry)));
            }
            let missing = match driver {
                _ if card.by(driver).is_some() || card.kind() == Kind::Software => None,
                Driver::Cuda => (card.vendor() == Some(NVIDIA))
                    .then(|| nvidia::explain(machine, results, driver, Some(card))),
                _ => remedy::of_report(machine, results, driver),
            };
            routes.extend(missing.map(|problem| route(api.name().to_owned(), Access::Closed(problem))));
        }
        // CUDA's kernels do all their products on tensor cores.
        let is_slow = card.first_of(|it| it.name.clone()).is_some_and(|name| lacks_tensor_cores(&name));
        let place = |api| usual.iter().position(|&it| it == api).unwrap_or(usual.len());
        routes
            .sort_by_key(|route| (route.only_if_named, is_slow && route.api == Api::Cuda, place(route.api)));
        routes
    }

    fn access(&self, id: String, report: &Report, entry: &Entry) -> Access {
        let Entry { driver, index, record } = entry;
        let refusal = match (driver, self.machine.os) {
            (Driver::Cuda, _) => nvidia::too_old(report, entry),
            (Driver::Metal, Os::Mac { version: Some(version @ ..OLDEST_MACOS), .. }) => {
                Some(remedy::of_old_macos(version))
            }
            _ => None,
        };
        let failure = record.failure.as_ref().map(|failure| failure.problem(*driver, "describing it"));
        let failed_test =
            self.results.self_tests.get(&id).and_then(|test| test.as_ref().err()).map(Problem::from);
        let (library, name) = (report.library.clone(), record.name.clone());
        let compiles_all = crate::probes::open::compiles_all(*driver, record.capability);
        let target = Target {
            id,
            driver: *driver,
            index: *index,
            library,
            name,
            deadline: self.machine.deadline,
            compiles_all,
        };
        failure.or(refusal).or(failed_test).map_or(Access::Gpu(target), Access::Closed)
    }

    /// An entry for a driver that fails, unless a broken card already tells of it.
    fn failing_driver(&self, driver: Driver, devices: &[DeviceInfo]) -> Option<DeviceInfo> {
        let report = self.results.reports.get(&driver).filter(|report| !remedy::is_idle(driver, report))?;
        let problem = remedy::of_report(self.machine, self.results, driver)?;
        let mut broken = devices.iter().filter(|device| device.status == Status::Broken);
        let is_told = match driver {
            Driver::Cuda | Driver::Nvml if report.code().is_some() => {
                let cuda = self.results.report(Driver::Cuda);
                let cuda_fails = cuda.code().is_some() && !remedy::is_idle(Driver::Cuda, cuda);
                broken.any(|device| device.vendor() == Some("NVIDIA"))
                    || (driver == Driver::Nvml && cuda_fails)
            }
            _ => broken.any(|device| device.problem.as_ref() == Some(&problem)),
        };
        let (id, name) = (driver.id(), driver.name());
        let is_kernel = matches!(driver, Driver::Sysfs | Driver::Pci);
        let route = |api| Route { api, ..Route::closed(id, problem.clone()) };
        (!is_told).then(|| DeviceInfo {
            id: id.to_owned(),
            name: if is_kernel { name.to_owned() } else { format!("{name} driver") },
            status: Status::Broken,
            routes: Vec::from_iter(driver.route().map(route)),
            problem: Some(problem.clone()),
            ..DeviceInfo::default()
        })
    }
}
