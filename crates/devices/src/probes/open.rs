//! Opens a route's back end in this process, and tests it with a computation whose answer is known.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use surefoot_core::{Backend, Error, ErrorKind, Result, Spelling, conformance};

use super::driver::Driver;
use super::report::Failure;
use super::threads::with_timeout;

/// All that is needed to open a GPU's route.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Target {
    pub id: String,
    pub driver: Driver,
    pub index: usize,
    pub library: PathBuf,
    /// As this driver gave it.
    pub name: Option<String>,
    /// How long the driver may take to start.
    pub deadline: Duration,
    /// Whether the driver must compile all kernels when it first opens the device, which takes minutes.
    pub compiles_all: bool,
}

/// See [`Target::compiles_all`]. That holds for an NVIDIA card that is newer than all of our machine code.
#[allow(unused_variables, reason = "only CUDA's back end looks")]
pub(crate) fn compiles_all(driver: Driver, capability: Option<(u32, u32)>) -> bool {
    #[cfg(all(feature = "cuda", not(target_family = "wasm")))]
    if let (Driver::Cuda, Some((major, minor))) = (driver, capability) {
        return surefoot_cuda::images::must_compile([major as usize, minor as usize]);
    }
    false
}

impl Target {
    /// Opening a device may compile kernels, so it gets longer than listing one.
    pub fn opening_deadline(&self) -> Duration {
        self.deadline.saturating_mul(if self.compiles_all { 120 } else { 6 })
    }
}

pub(crate) type Opener = fn(&Target) -> Result<Arc<dyn Backend>>;

fn refusal(target: &Target, why: &str, fix: &str) -> Error {
    Error::new(ErrorKind::Device, format!("cannot open {}", target.id), why, fix)
}

/// Opens a route, or shares the back end that has it open, so that its models and tensors can meet.
pub(crate) fn native(target: &Target) -> Result<Arc<dyn Backend>> {
    static OPEN: Mutex<Vec<(Target, Weak<dyn Backend>)>> = Mutex::new(Vec::new());
    let open = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let is_same = |other: &Target| Target { deadline: target.deadline, ..other.clone() } == *target;
    let find = |list: &[(Target, Weak<dyn Backend>)]| list.iter().find(|it| is_same(&it.0))?.1.upgrade();
    let known = find(&open());
    if let Some(known) = known.as_ref().filter(|known| conformance::known_answer(known.as_ref()).is_ok()) {
        return Ok(Arc::clone(known));
    }
    // A driver may hang, so nothing is locked while it opens, and another thread may have been quicker.
    let (fresh, mut list) = (afresh(target)?, open());
    if let Some(quicker) = find(&list).filter(|it| known.is_none_or(|lost| !Arc::ptr_eq(it, &lost))) {
        return Ok(quicker);
    }
    list.retain(|(other, _)| !is_same(other));
    list.push((target.clone(), Arc::downgrade(&fresh)));
    Ok(fresh)
}

/// The back ends of this build.
#[allow(clippy::match_single_binding, reason = "the other arms come with features")]
fn afresh(target: &Target) -> Result<Arc<dyn Backend>> {
    #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
    let wgpu = |api| surefoot_wgpu::open(api, target.index, &target.id);
    match target.driver {
        #[cfg(all(feature = "cuda", not(target_family = "wasm")))]
        Driver::Cuda => {
            // A driver that has hung since it was listed is caught here, well before the deadline of opening.
            let library = target.library.clone();
            let start = move || super::drivers::list(Driver::Cuda, &library, "/".as_ref());
            with_timeout(target.deadline, start).map_err(|failure| failed(target, &failure))?;
            surefoot_cuda::open(target.library.as_os_str(), target.index, &target.id)
        }
        #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
        Driver::Vulkan => wgpu(surefoot_wgpu::Api::Vulkan),
        #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
        Driver::Metal => wgpu(surefoot_wgpu::Api::Metal),
        #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
        Driver::Dx12 => wgpu(surefoot_wgpu::Api::Dx12),
        #[cfg(all(feature = "opencl", not(target_family = "wasm")))]
        Driver::OpenCl => surefoot_opencl::open(target.index, &target.id),
        _ => Err(refusal(target, "this build has no such back end", "Use a build with its feature.")),
    }
}

pub(super) fn tested(opener: Opener, target: &Target) -> Result<Arc<dyn Backend>> {
    let backend = opener(target)?;
    let name = backend.describe().name;
    if let Some(listed) = target.name.as_ref().filter(|listed| listed.trim() != name.trim()) {
        let why = format!("it was listed as {listed} and has become {name}");
        let fix = match Spelling::current() {
            Spelling::Flags => "Run `surefoot devices` to see the routes as they are now.",
            _ => "List the devices again to see the routes as they are now.",
        };
        return Err(refusal(target, &why, fix));
    }
    conformance::known_answer(backend.as_ref()).map(|()| backend)
}

/// The error for a driver that crashed or hung while it opened `target`.
pub(super) fn failed(target: &Target, failure: &Failure) -> Error {
    let problem = failure.problem(target.driver, "opening it");
    refusal(target, problem.why(), problem.fix())
}

/// Opens and tests a route, within its deadline.
pub(crate) fn in_process(opener: Opener, target: &Target) -> Result<Arc<dyn Backend>> {
    let moved = target.clone();
    let opened = with_timeout(target.opening_deadline(), move || tested(opener, &moved));
    opened.map_err(|failure| failed(target, &failure))?.map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::Usage => error,
        _ => Error::from_problem(ErrorKind::Device, error.problem().clone()),
    })
}
