//! The back end as the engine sees it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use surefoot_core::training::Offer;
use surefoot_core::{
    Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Error, ErrorKind, Footprint, Fusion, Graph, Memory,
    Plan, Program, Result, WeightInfo,
};

use crate::arrays::CudaArrays;
use crate::device::Device;
use crate::lower::{self, Workspace, cache_bytes};
use crate::matrix::{Weight, stored_bytes};
use crate::memory::{Allocation, taken_by};
use crate::program::Runner;
use crate::training::Training;
use crate::upload::Uploader;

/// Long enough for every product of a 1B model to fill a large card.
const STEP_TOKENS: usize = 2048;

const FUSIONS: [Fusion; 5] =
    [Fusion::Gated, Fusion::SharedInput, Fusion::Residual, Fusion::NormLinear, Fusion::HeadTransform];

pub struct Cuda {
    uploader: Uploader,
    arrays: CudaArrays,
    device: Arc<Device>,
}

impl Cuda {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        Ok(Self { uploader: Uploader::default(), arrays: CudaArrays::new(&device)?, device })
    }
}

impl Backend for Cuda {
    fn describe(&self) -> DeviceInfo {
        self.device.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        self.arrays.rest();
        self.device.memory().ok()
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.device.peak_bytes.load(Relaxed))
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.device.held_bytes.load(Relaxed))
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(&self.arrays)
    }

    fn training(&self, graph: &Graph) -> Option<Offer> {
        Some(Training::new(&self.device, &self.arrays, graph).map(|training| Box::new(training) as _))
    }

    fn fusions(&self) -> &[Fusion] {
        &FUSIONS
    }

    fn step_tokens(&self) -> usize {
        STEP_TOKENS
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        graph.nodes().iter().try_for_each(|node| match lower::objection(graph, &node.op) {
            None => Ok(()),
            Some(why) => {
                let what = format!("{} cannot run {}", self.device.info.id, graph.describe(node));
                Err(Error::new(ErrorKind::Device, what, why, "Use --device cpu."))
            }
        })
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let (graph, pages) = (plan.graph(), &plan.limits().pages);
        let caches = graph.caches().iter().map(|cache| cache_bytes(cache, pages[cache.table]));
        Footprint {
            weights: graph.weights().iter().map(stored_bytes).map(taken_by).fold(0, u64::saturating_add),
            cache: caches.map(taken_by).fold(0, u64::saturating_add),
            scratch: taken_by(Workspace::new(plan, self.device.hardware, 0).end),
        }
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Ok(Buffer::new(Weight {
            info: info.clone(),
            memory: Allocation::new(&self.device, stored_bytes(info))?,
        }))
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.uploader.upload(&self.device, &*weight.get()?, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        self.uploader.rest();
        Ok(Buffer::new(Allocation::new(&self.device, cache_bytes(info, pages))?))
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        self.check(plan.graph())?;
        self.uploader.rest();
        Ok(Box::new(Runner::new(&self.device, &self.arrays, plan, &bindings)?))
    }
}
