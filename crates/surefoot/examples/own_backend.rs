//! A back end of one's own. This one hands its work to the reference; yours would drive a device.

use std::sync::Arc;

use surefoot::backend::array::Arrays;
use surefoot::backend::{
    self, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Graph, Plan, Program, Reference, WeightInfo,
};
use surefoot::{DType, Device, DeviceKind, Result, Tensor};

/// A device that is called `plain:0`.
pub struct Plain;

impl Backend for Plain {
    fn describe(&self) -> DeviceInfo {
        let (id, name, kernels) = ("plain:0".into(), "Plain loops".into(), "scalar".into());
        DeviceInfo { id, name, kind: DeviceKind::Software, kernels }
    }

    fn arrays(&self) -> Option<&dyn Arrays> {
        Some(&Reference)
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        Reference.check(graph)
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Reference.create_weight(info)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        Backend::upload(&Reference, weight, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Reference.create_cache(info, pages)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Reference.compile(plan, bindings)
    }
}

/// Checks it, registers it, and computes on it.
pub fn main() -> Result<()> {
    // `conformance::run` has every case.
    println!("{}", backend::conformance::run_matching(&Plain, "norm "));
    backend::register(Arc::new(Plain))?;
    println!("The inventory has {}", surefoot::devices::Inventory::shared()?.get("plain:0")?);
    println!("{:?}", Tensor::ones(&[2, 3], DType::F32, &Device::open("plain:0")?)?.sum(1)?);
    Ok(())
}
