//! The [`Backend`] trait, for any of wgpu's APIs.

use std::sync::Arc;

use surefoot_core::{
    Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Fusion, Graph, Memory, Plan, Program,
    Result, WeightInfo,
};

use crate::gpu::Gpu;
use crate::memory::{Allocator, Cache, Weight};
use crate::pipelines::Pipelines;
use crate::placement::Parts;
use crate::program::{WgpuProgram, scratch_bytes};
use crate::schedule::{self, Schedule};
use crate::switches::Switches;
use crate::target::Target;

/// An open adapter.
#[derive(Debug)]
pub struct WgpuBackend {
    pub(crate) allocator: Arc<Allocator>,
    pub(crate) pipelines: Arc<Pipelines>,
    pub(crate) target: Target,
}

impl WgpuBackend {
    pub(crate) async fn open(adapter: wgpu::Adapter, id: &str, switches: &Switches) -> Result<Self> {
        let gpu = Gpu::open(adapter, id, switches).await?;
        let (pipelines, target) = (Arc::new(Pipelines::new(&gpu)), gpu.target.clone());
        Ok(Self { pipelines, target, allocator: Allocator::new(gpu) })
    }

    /// The same device, with its buffers and pipelines, under other tile sizes such as `splits=8`.
    pub fn retuned(&self, tuning: &str) -> Result<Self> {
        let target = self.target.clone().adjusted(&Switches::parse("all", tuning)?)?;
        Ok(Self { allocator: Arc::clone(&self.allocator), pipelines: Arc::clone(&self.pipelines), target })
    }

    /// Fails for a plan that has a buffer too large to bind.
    fn exact_footprint(&self, plan: &Plan) -> Result<Footprint> {
        let (target, graph) = (&self.target, plan.graph());
        let mut footprint = Footprint {
            scratch: scratch_bytes(plan, &Schedule::new(target, plan, &|_| true)?),
            ..Footprint::default()
        };
        for weight in graph.weights() {
            footprint.weights += Parts::of_weight(target, weight)?.bytes();
        }
        for cache in graph.caches() {
            footprint.cache += Parts::of_cache(target, cache, plan.limits().pages[cache.table])?.bytes();
        }
        Ok(footprint)
    }
}

/// For `tests/driver.rs`.
#[cfg(feature = "driver-tests")]
impl WgpuBackend {
    /// Makes calls to the device in the way that the back end makes its own.
    pub fn guarded(&self, calls: impl FnOnce(&wgpu::Device)) -> Result<()> {
        let gpu = &self.allocator.gpu;
        gpu.guard("take a test", || {
            calls(&gpu.device);
            Ok(())
        })
    }

    /// The kernel of each pipeline that has been compiled.
    pub fn compiled_kernels(&self) -> Vec<&'static str> {
        self.pipelines.compiled().keys().map(|shader| shader.kernel).collect()
    }
}

impl Backend for WgpuBackend {
    fn describe(&self) -> DeviceInfo {
        self.allocator.gpu.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        self.allocator.rest().ok()?;
        self.allocator.memory()
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.allocator.peak_bytes())
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.allocator.held_bytes())
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(self)
    }

    fn fusions(&self) -> &[Fusion] {
        &Fusion::ALL
    }

    fn step_tokens(&self) -> usize {
        self.target.tuning.step_tokens
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        schedule::check(&self.target, graph)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        // Whatever cannot be bound is refused, with its reason, when it is created or compiled.
        self.exact_footprint(plan).unwrap_or_else(|_| plan.footprint())
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Weight::new(&self.allocator, info).map(Buffer::new)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        weight.get::<Weight>()?.upload(first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Cache::new(&self.allocator, info, pages).map(Buffer::new)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(WgpuProgram::new(&self.allocator, &self.pipelines, &self.target, plan, &bindings)?))
    }
}
