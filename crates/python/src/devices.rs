//! The inventory, and open devices.

use std::ffi::OsString;

use pyo3::prelude::*;
use surefoot::devices::{self, Inventory, Request};

use crate::calls::{Parts, call, parts};

/// In a probe's process this does the probe's work, and never returns.
#[pyfunction]
pub fn serve_probes() {
    surefoot::isolate_probes();
}

#[pyfunction]
pub fn set_probe_command(program: OsString, arguments: Vec<OsString>) {
    devices::set_probe_command(program, arguments);
}

/// The document of `surefoot devices --json`, and the best device's id.
#[pyfunction]
pub fn inventory(py: Python<'_>, refresh: bool) -> PyResult<(String, String)> {
    call(py, || {
        let inventory = if refresh { Inventory::refresh() } else { Inventory::shared() }?;
        Ok((devices::json::inventory(&inventory, &"auto".parse()?).to_string(), inventory.best().id().into()))
    })
}

/// The id of the device that a name or a request stands for.
#[pyfunction]
pub fn find_device(py: Python<'_>, name: &str) -> PyResult<String> {
    call(py, || Ok(Inventory::shared()?.get(name)?.id().to_owned()))
}

#[pyfunction]
pub fn memory_now(py: Python<'_>, name: &str) -> PyResult<Option<(u64, u64)>> {
    call(py, || Inventory::shared().and_then(|inventory| Ok(inventory.memory_now(inventory.get(name)?))))
}

#[pyfunction]
pub fn current_request(py: Python<'_>) -> PyResult<String> {
    call(py, || Ok(Request::current()?.to_string()))
}

#[pyfunction]
pub fn select(py: Python<'_>, request: &str) -> PyResult<String> {
    call(py, || Ok(devices::set_current(request)?.id().to_owned()))
}

/// PyTorch's name for the device, and its id.
#[pyfunction]
pub fn torch_device(py: Python<'_>, request: &str) -> PyResult<(String, String)> {
    call(py, || {
        let torch = Inventory::shared()?.torch_device(request)?;
        Ok((torch.name().to_owned(), torch.device().id().to_owned()))
    })
}

/// The id, the weights, the memory and what it holds.
pub type Share<'a> = (&'a str, u64, u64, &'a str);

pub fn shares(shares: &[surefoot::Share]) -> Vec<Share<'_>> {
    shares.iter().map(|it| (it.id.as_str(), it.weights, it.memory, it.holds.as_str())).collect()
}

#[pyclass(frozen, eq, module = "surefoot._native")]
#[derive(PartialEq)]
pub struct Device(pub surefoot::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, request: &str) -> PyResult<Self> {
        call(py, || surefoot::Device::open(request).map(Self))
    }

    /// Its id, name, kind and kernels.
    fn describe(&self) -> (&str, &str, &str, &str) {
        (self.0.id(), self.0.name(), self.0.kind().name(), self.0.kernels())
    }

    fn passed_over(&self) -> Vec<(&str, Parts)> {
        self.0.passed_over().iter().map(|it| (it.id(), parts(it.problem()))).collect()
    }

    fn held_and_peak(&self) -> (u64, u64) {
        (self.0.held_bytes().unwrap_or(0), self.0.peak_bytes().unwrap_or(0))
    }
}
