//! The [`Backend`] trait, for any of wgpu's APIs.

use std::sync::Arc;

use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Format, Fusion, Graph, Memory,
    Plan, Program, Result, StateInfo, WeightInfo,
};
use surefoot_gpu::Parts;

use crate::context::Context;
use crate::device::Device;
use crate::layout::{FORMATS, cache_parts, state_parts, weight_parts};
use crate::lower::{self, Schedule};
use crate::memory::Allocator;
use crate::pipelines::Pipelines;
use crate::program::{WgpuProgram, scratch_bytes};
use crate::switches::Switches;
use crate::weights::Weight;

/// Those for whose kernels a browser's module has no room.
const NATIVE_ABILITIES: [Ability; 16] = [
    Ability::Exchange,
    Ability::QuantizedCache,
    Ability::Map,
    Ability::ExtendedMap,
    Ability::Sinks,
    Ability::RelativeBias,
    Ability::Indexer,
    Ability::Convolution,
    Ability::SigmoidDeltaGate,
    Ability::ExtendedRoute,
    Ability::ExtendedExperts,
    Ability::WideHeads,
    Ability::Rotate,
    Ability::RopeOffset,
    Ability::TwoWayAttention,
    Ability::ExtendedFullAttention,
];

/// An open adapter.
#[derive(Debug)]
pub struct WgpuBackend {
    abilities: Vec<Ability>,
    formats: [Format; FORMATS.len()],
    context: Context,
}

impl WgpuBackend {
    pub(crate) async fn open(adapter: wgpu::Adapter, id: &str, switches: &Switches) -> Result<Self> {
        let device = Device::open(adapter, id, switches).await?;
        let (pipelines, target) = (Arc::new(Pipelines::new(&device)), device.target.clone());
        let context =
            Context { allocator: Allocator::new(device), pipelines, serial: Arc::default(), target };
        let mut abilities = Ability::basic_and(&[
            Ability::GatedAttention,
            Ability::Route,
            Ability::Experts,
            Ability::DeltaNet,
        ]);
        if lower::IS_NATIVE {
            abilities.extend(NATIVE_ABILITIES);
        }
        Ok(Self { abilities, formats: FORMATS.map(|row| row.0), context })
    }

    /// The same device, with its buffers and pipelines, under other tile sizes such as `splits=8`.
    pub fn retuned(&self, tuning: &str) -> Result<Self> {
        let target = self.context.target.clone().adjusted(&Switches::parse("all", tuning)?)?;
        let context = Context { target, ..self.context.clone() };
        Ok(Self { abilities: self.abilities.clone(), context, ..*self })
    }
}

/// For `tests/driver.rs`.
#[cfg(feature = "driver-tests")]
impl WgpuBackend {
    /// Makes calls to the device in the way that the back end makes its own.
    pub fn guarded(&self, calls: impl FnOnce(&wgpu::Device)) -> Result<()> {
        let device = &self.context.allocator.device;
        device.guard("take a test", || {
            calls(&device.raw);
            Ok(())
        })
    }

    /// A number that every submission raises, as does asking for it or mapping a buffer.
    pub fn submission(&self) -> Result<u64> {
        let device = &self.context.allocator.device;
        device.submit(device.encoder())
    }

    /// Drops one submission without a word, as wgpu does a Metal command buffer that fails. The next one is 1.
    pub fn lose_submission(&self, number: usize) {
        *surefoot_gpu::lock(&self.context.allocator.device.until_loss) = number;
    }

    /// The most flops that a submission may have now.
    pub fn budget(&self) -> u64 {
        self.context.allocator.device.pace.budget(&self.context.target.tuning)
    }

    /// The kernel of each pipeline that has been compiled.
    pub fn compiled_kernels(&self) -> Vec<&'static str> {
        self.context.pipelines.compiled().keys().map(|kernel| kernel.name).collect()
    }
}

impl Backend for WgpuBackend {
    fn describe(&self) -> DeviceInfo {
        self.context.allocator.device.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        self.context.allocator.rest().ok()?;
        self.context.allocator.memory()
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.context.allocator.usage.peak())
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.context.allocator.usage.held())
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(&self.context)
    }

    #[cfg(not(target_family = "wasm"))]
    fn streaming(&self) -> Option<&dyn surefoot_core::streaming::Streaming> {
        Some(&self.context)
    }

    fn abilities(&self) -> &[Ability] {
        &self.abilities
    }

    fn formats(&self) -> &[Format] {
        &self.formats
    }

    fn fusions(&self) -> &[Fusion] {
        &[
            Fusion::Gated,
            Fusion::SharedInput,
            Fusion::Residual,
            Fusion::NormLinear,
            Fusion::HeadTransform,
            Fusion::FourProjections,
            Fusion::Mixture,
        ]
    }

    fn step_tokens(&self) -> usize {
        self.context.target.tuning.step_tokens
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        lower::check(&self.context.target, graph)
    }

    fn check_limits(&self, plan: &Plan) -> Result<()> {
        // Lowering cuts every weight, cache and state into parts, and sizes every activation.
        Schedule::new(&self.context.target, plan, &|_| true).map(drop)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let target = &self.context.target;
        let taken = |parts: Parts| target.blocks.total(parts.sizes());
        surefoot_gpu::footprint(
            plan,
            |info| weight_parts(target, info).map(taken),
            |info, pages| cache_parts(target, info, pages).map(taken),
            |info, slots| state_parts(target, info, slots).map(taken),
            Schedule::new(target, plan, &|_| true).map(|schedule| scratch_bytes(target, plan, &schedule)),
        )
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Weight::new(&self.context.allocator, info).map(Buffer::new)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        weight.get::<Weight>()?.upload(first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        let allocator = &self.context.allocator;
        allocator
            .split("hold the KV cache", cache_parts(&allocator.device.target, info, pages)?)
            .map(Buffer::new)
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        let allocator = &self.context.allocator;
        let parts = state_parts(&allocator.device.target, info, slots)?;
        allocator.split("hold the recurrent state", parts).map(Buffer::new)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(WgpuProgram::new(&self.context, plan, &bindings)?))
    }
}
