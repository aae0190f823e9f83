//! Chooses a device for PyTorch, which has fewer routes.

use surefoot_core::{Error, ErrorKind, Problem, Result};

use super::policy;
use super::request::{Request, Selector};
use crate::inventory::{DeviceInfo, Inventory};

impl Inventory {
    /// The device that PyTorch should be given for a request such as `auto`, `gpu` or `cuda:1`.
    ///
    /// `auto` ends at the CPU, with a warning for each better device that PyTorch cannot use. Whether
    /// the installed PyTorch was built for the device is not known here.
    pub fn torch_device(&self, request: &str) -> Result<TorchDevice> {
        let request: Request = request.parse()?;
        policy::is_cpu_only(self.machine(), &request)?;
        let mut warnings = vec![];
        for selector in request.selectors() {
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
