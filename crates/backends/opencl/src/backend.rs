//! The [`Backend`] trait.

use std::sync::LazyLock;

use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Format, Fusion, Graph, Memory,
    Plan, Program, Result, StateInfo, WeightInfo,
};

use crate::device::OpenClBackend;
use crate::lower::{self, Schedule};
use crate::memory::require_buffer;
use crate::program::OpenClProgram;
use crate::weights::{Cache, State, Weight};
use crate::{enumerate, layout};

static ABILITIES: LazyLock<Vec<Ability>> = LazyLock::new(|| {
    use Ability::*;
    let attention = [
        GatedAttention,
        QuantizedCache,
        Sinks,
        RelativeBias,
        Indexer,
        WideHeads,
        TwoWayAttention,
        ExtendedFullAttention,
    ];
    let experts = [Route, ExtendedRoute, Experts, ExtendedExperts];
    let others = [Map, ExtendedMap, DeltaNet, SigmoidDeltaGate, Convolution, Exchange, Rotate, RopeOffset];
    [Ability::BASIC, &attention, &experts, &others].concat()
});

impl Backend for OpenClBackend {
    fn describe(&self) -> DeviceInfo {
        self.0.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        let total = self.0.adapter.free.map(|_| self.0.adapter.total)?;
        Some(Memory { total, free: enumerate::free_bytes(self.0.context.device, total)? })
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.0.usage.peak())
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.0.usage.held())
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(self)
    }

    fn abilities(&self) -> &[Ability] {
        &ABILITIES
    }

    fn formats(&self) -> &[Format] {
        &layout::FORMATS
    }

    fn fusions(&self) -> &[Fusion] {
        use Fusion::*;
        &[Gated, SharedInput, FourProjections, Residual, NormLinear, HeadTransform]
    }

    fn step_tokens(&self) -> usize {
        self.0.target.step_tokens
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        lower::check(&self.0.info.id, graph)
    }

    fn check_limits(&self, plan: &Plan) -> Result<()> {
        let (device, graph, limits) = (&self.0, plan.graph(), plan.limits());
        for info in graph.weights() {
            let mut sizes = layout::weight_parts(info, device.target.buffer_bytes)?.sizes();
            sizes.try_for_each(|bytes| require_buffer(device, &info.name, bytes))?;
        }
        let mut sizes = graph.caches().iter().map(|info| layout::cache_bytes(info, limits.pages[info.table]));
        sizes.try_for_each(|bytes| require_buffer(device, "the KV cache", bytes))
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let target = &self.0.target;
        surefoot_gpu::footprint(
            plan,
            |info| Ok(layout::weight_parts(info, target.buffer_bytes)?.bytes()),
            |info, pages| Ok(layout::cache_bytes(info, pages).saturating_mul(2)),
            |info, slots| {
                let matrices = layout::state_parts(info, slots, target.buffer_bytes).bytes();
                Ok(matrices.saturating_add(layout::history_bytes(info, slots)))
            },
            Schedule::new(target, plan).map(|it| it.scratch.into_values().fold(0, u64::saturating_add)),
        )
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

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        State::new(&self.0, info, slots).map(Buffer::new)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        self.check(plan.graph())?;
        Ok(Box::new(OpenClProgram::new(&self.0, plan, &bindings)?))
    }
}
