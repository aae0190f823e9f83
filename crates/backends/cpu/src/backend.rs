//! The `Backend` trait for the processor.

use std::sync::{Arc, LazyLock};

use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, DeviceKind, Footprint, Format, Fusion, Graph,
    Plan, Program, Result, StateInfo, WeightInfo,
};

use crate::kernels::{EXTENDED, KernelFormat};
use crate::memory::{self, Arena};
use crate::ops::attention::Cache;
use crate::ops::recurrent::State;
use crate::processor::Processor;
use crate::program::{CpuProgram, Workspace};
use crate::weights::{self, Weight};

pub struct CpuBackend {
    pub processor: Arc<Processor>,
    pub arena: Arena,
}

/// The maker's name for the processor where an instruction tells it, or else its architecture.
fn processor_name() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        let leaves =
            (0x8000_0002..=0x8000_0004).filter(|&leaf| leaf <= __cpuid(0x8000_0000).eax).map(__cpuid);
        let bytes: Vec<u8> =
            leaves.flat_map(|r| [r.eax, r.ebx, r.ecx, r.edx]).flat_map(u32::to_le_bytes).collect();
        let name = String::from_utf8_lossy(&bytes);
        let name = name.trim_matches(['\0', ' ']);
        if !name.is_empty() {
            return name.to_owned();
        }
    }
    format!("{} processor", std::env::consts::ARCH)
}

impl Backend for CpuBackend {
    fn describe(&self) -> DeviceInfo {
        let kernels = self.processor.kernels.name().to_owned();
        DeviceInfo { id: "cpu".to_owned(), name: processor_name(), kind: DeviceKind::Cpu, kernels }
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(memory::Held::now_and_peak()[1])
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(memory::Held::now_and_peak()[0])
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(&*self.processor)
    }

    #[cfg(not(target_family = "wasm"))]
    fn training(&self, _: &Graph) -> Option<surefoot_core::training::Offer> {
        Some(Ok(Box::new(crate::training::Training(Arc::clone(&self.processor)))))
    }

    #[cfg(not(target_family = "wasm"))]
    fn panels(&self, weight: &Buffer) -> Option<Arc<dyn surefoot_core::panels::Panels>> {
        let weight = weight.get::<Weight>().ok()?;
        Some(Arc::new(weights::Filled::new(Arc::clone(&weight), weight.info()).ok()?))
    }

    fn abilities(&self) -> &[Ability] {
        use Ability::*;
        const EVERYWHERE: &[Ability] = &[
            GatedAttention,
            Route,
            Experts,
            DeltaNet,
            SigmoidDeltaGate,
            Exchange,
            WideHeads,
            ExtendedFullAttention,
        ];
        const OUTSIDE_BROWSERS: &[Ability] = &[
            QuantizedCache,
            Map,
            ExtendedMap,
            Sinks,
            RelativeBias,
            Indexer,
            Convolution,
            ExtendedRoute,
            ExtendedExperts,
            Rotate,
            RopeOffset,
            TwoWayAttention,
        ];
        static ALL: LazyLock<Vec<Ability>> = LazyLock::new(|| {
            [Ability::BASIC, EVERYWHERE, if EXTENDED { OUTSIDE_BROWSERS } else { &[] }].concat()
        });
        &ALL
    }

    fn fusions(&self) -> &[Fusion] {
        use Fusion::{FourProjections, Gated, HeadTransform, NormLinear, Residual, SharedInput};
        &[Gated, SharedInput, FourProjections, Residual, NormLinear, HeadTransform]
    }

    fn formats(&self) -> &[Format] {
        KernelFormat::DECLARED
    }

    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let (graph, threads) = (plan.graph(), self.processor.threads);
        let workspace = Workspace::of(plan, threads);
        let caches = graph.caches().iter().map(|info| Cache::bytes(info, plan.limits().pages[info.table]));
        let states = graph.states().iter().map(|info| State::bytes(info, plan.limits().state_slots));
        Footprint {
            weights: graph.weights().iter().map(weights::stored_bytes).fold(0, u64::saturating_add),
            cache: caches.chain(states).fold(0, u64::saturating_add),
            scratch: plan.footprint().scratch
                + workspace.tables
                + workspace.shared
                + threads as u64 * workspace.scratch,
        }
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Weight::new(&self.arena, info).map(Buffer::new)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        weight.get::<Weight>()?.upload(first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Cache::new(info, pages).map(Buffer::new)
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        State::new(info, slots).map(Buffer::new)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::new(Arc::clone(&self.processor), plan, &bindings)?))
    }
}
