//! Finds what a request would try first, in Surefoot or in PyTorch, which has fewer routes. Nothing is opened.

use surefoot_core::{Error, ErrorKind, Problem, Result};

use super::policy;
use super::request::{Request, Selector};
use crate::inventory::{DeviceInfo, Inventory};

impl Inventory {
    /// The device with this id, route, alias, UUID or PCI address, even if it is broken or hidden.
    ///
    /// Any other request, such as `gpu` or `cuda,cpu`, gives what [`choose`](Self::choose) does.
    pub fn get(&self, id: &str) -> Result<&DeviceInfo> {
        if let Some(device) = self.devices().iter().find(|device| device.id == id) {
            return Ok(device);
        }
        let request: Request = id.parse()?;
        if let [selector @ (Selector::Route(_, Some(_)) | Selector::Uuid(_) | Selector::Pci(_))] =
            request.selectors()
            && let [device] =
                self.devices().iter().filter(|it| policy::covers(selector, it)).collect::<Vec<_>>()[..]
        {
            return Ok(device);
        }
        self.choose(id)
    }

    /// The device that a request such as `auto`, `gpu` or `cuda:1,cpu` would try first, or why there is
    /// none. Nothing is opened.
    pub fn choose(&self, request: &str) -> Result<&DeviceInfo> {
        route_for(self, &request.parse()?).map(|(device, _)| device)
    }

    /// The device that PyTorch should be given for a request such as `auto`, `gpu` or `cuda:1`.
    ///
    /// `auto` ends at the CPU, with a warning for each better device that PyTorch cannot use. Whether
    /// the installed PyTorch was built for the device is not known here.
    pub fn torch_device(&self, request: &str) -> Result<TorchDevice> {
        let request: Request = request.parse()?;
        policy::is_cpu_only(self.machine(), &request)?;
        let mut warnings = vec![];
        for selector in request.selectors() {
            if selector.parts().len() > 1 {
                let (what, why) = (format!("cannot give PyTorch {selector}"), "it takes one device");
                return Err(Error::new(ErrorKind::Usage, what, why, "Name one of them."));
            }
            let devices = policy::ranked(self.devices(), selector);
            if devices.is_empty() {
                warnings.push(policy::missing(self, selector));
            }
            for device in devices {
                if let Some(name) = device.torch.clone() {
                    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                    return Ok(TorchDevice { name, device: device.clone(), warnings });
                }
                let what = format!("PyTorch cannot use {device}");
                let (why, fix) = match &device.problem {
                    Some(problem) => (problem.why(), problem.fix()),
                    None if device.vendor() == Some("AMD") => {
                        ("ROCm does not list the card", "Install ROCm, if it supports this card.")
                    }
                    None => (
                        "it is not reached by CUDA, ROCm or Apple Silicon's Metal",
                        "Run the model with Surefoot to use it.",
                    ),
                };
                warnings.push(Problem::new(what, why, fix));
            }
        }
        let problem = warnings.into_iter().next().unwrap_or_else(|| policy::missing(self, &Selector::Gpu));
        Err(Error::from_problem(ErrorKind::Device, problem))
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

/// The route that `request` would try first, or the routes if it joins several, or why there is none.
pub fn selected(inventory: &Inventory, request: &Request) -> Result<String> {
    route_for(inventory, request).map(|(_, route)| route)
}

fn route_for<'a>(inventory: &'a Inventory, request: &Request) -> Result<(&'a DeviceInfo, String)> {
    policy::is_cpu_only(inventory.machine(), request)?;
    let mut refusal = None;
    let links = request.selectors().iter().enumerate().zip(policy::candidates_by_link(inventory, request));
    for ((at, link), candidates) in links {
        let is_open = |candidate: &policy::Candidate| candidate.route.problem().is_none();
        if let Some(open) = candidates.iter().find(|it| is_open(it))
            && let Some(device) = inventory.devices().iter().find(|it| it.id == open.device.id)
        {
            let is_last = at + 1 == request.selectors().len();
            let first = |part| policy::candidates(inventory, part, is_last).into_iter().find(is_open);
            return Ok((
                device,
                Vec::from_iter(link.parts().iter().filter_map(first).map(|it| it.route.id)).join("+"),
            ));
        }
        refusal = candidates.first().and_then(|it| Some(policy::refusal(&it.route.id, it.route.problem()?)));
    }
    Err(refusal.unwrap_or_else(|| Error::internal("cannot choose a device", "the request is empty")))
}
