//! The [`Backend`] trait.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use surefoot_core::{
    Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Fusion, Graph, Memory, Plan, Program,
    Result, WeightInfo,
};

use crate::gpu::Gpu;
use crate::memory::{Cache, Weight};
use crate::program::OpenClProgram;
use crate::schedule::{self, Schedule};
use crate::{devices, layout};

/// An open device.
pub(crate) struct OpenCl(pub Arc<Gpu>);

impl Backend for OpenCl {
    fn describe(&self) -> DeviceInfo {
        self.0.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        let total = self.0.device.free.map(|_| self.0.device.total)?;
        Some(Memory { total, free: devices::free_bytes(self.0.context.device(), total)? })
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.0.peak.load(Relaxed))
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.0.held.load(Relaxed))
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(self)
    }

    fn fusions(&self) -> &[Fusion] {
        &Fusion::ALL
    }

    fn step_tokens(&self) -> usize {
        self.0.tuning.step_tokens
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        schedule::check(&self.0.info.id, graph)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let graph = plan.graph();
        let weights = graph.weights().iter().map(|info| layout::stored_bytes(info, info.rows));
        let caches =
            graph.caches().iter().map(|info| layout::cache_bytes(info, plan.limits().pages[info.table]));
        let scratch = Schedule::new(&self.0.tuning, plan).scratch;
        Footprint {
            weights: weights.fold(0, u64::saturating_add),
            cache: caches.fold(0, u64::saturating_add).saturating_mul(2),
            scratch: scratch.into_values().fold(0, u64::saturating_add),
        }
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Weight::new(&self.0, info).map(Buffer::new)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        weight.get::<Weight>()?.upload(first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Cache::new(&self.0, info, pages).map(Buffer::new)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        self.check(plan.graph())?;
        Ok(Box::new(OpenClProgram::new(&self.0, plan, &bindings)?))
    }
}
