//! The [`Backend`] trait.

use std::sync::Arc;

use surefoot_core::streaming::Streaming;
use surefoot_core::training::Offer;
use surefoot_core::{
    Ability, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Format, Fusion, Graph, Memory,
    Plan, Program, Result, StateInfo, WeightInfo,
};

use crate::arrays::CudaArrays;
use crate::device::Device;
use crate::grids;
use crate::layout::{FORMATS, cache_bytes, state_bytes, stored_bytes};
use crate::lower::{self, Workspace};
use crate::memory::{Allocation, taken_by};
use crate::program::CudaProgram;
use crate::streaming::CudaStreaming;
use crate::training::Training;
use crate::weights::{Uploader, Weight};

/// Long enough for every product of a 1B model to fill a large card.
const STEP_TOKENS: usize = 2048;

pub struct CudaBackend {
    abilities: Vec<Ability>,
    formats: [Format; FORMATS.len()],
    uploader: Uploader,
    arrays: CudaArrays,
    streaming: CudaStreaming,
    device: Arc<Device>,
}

impl CudaBackend {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let formats = FORMATS.map(|row| row.0);
        let abilities = Ability::basic_and(&[
            Ability::GatedAttention,
            Ability::DeltaNet,
            Ability::Route,
            Ability::Experts,
            Ability::QuantizedCache,
            Ability::Exchange,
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
        ]);
        Ok(Self {
            abilities,
            formats,
            uploader: Uploader::default(),
            arrays: CudaArrays::new(&device)?,
            streaming: CudaStreaming(Arc::clone(&device)),
            device,
        })
    }
}

impl Backend for CudaBackend {
    fn describe(&self) -> DeviceInfo {
        self.device.info.clone()
    }

    fn memory(&self) -> Option<Memory> {
        self.arrays.rest();
        self.device.memory().ok()
    }

    fn peak_bytes(&self) -> Option<u64> {
        Some(self.device.usage.peak())
    }

    fn held_bytes(&self) -> Option<u64> {
        Some(self.device.usage.held())
    }

    fn arrays(&self) -> Option<&dyn surefoot_core::array::Arrays> {
        Some(&self.arrays)
    }

    fn training(&self, graph: &Graph) -> Option<Offer> {
        Some(Training::new(&self.device, &self.arrays, graph).map(|training| Box::new(training) as _))
    }

    fn streaming(&self) -> Option<&dyn Streaming> {
        Some(&self.streaming)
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
            Fusion::ValueNorm,
        ]
    }

    fn step_tokens(&self) -> usize {
        STEP_TOKENS
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        lower::check(&self.device.info.id, graph)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        surefoot_gpu::footprint(
            plan,
            |info| stored_bytes(info).map(taken_by),
            |info, pages| Ok(taken_by(cache_bytes(info, pages))),
            |info, slots| Ok(taken_by(state_bytes(info, slots))),
            Ok(taken_by(Workspace::new(plan, self.device.target, 0).end) + taken_by(plan.staging())),
        )
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        grids::provide(&self.device, info)?;
        let memory = Arc::new(Allocation::new(&self.device, stored_bytes(info)?)?);
        Ok(Buffer::new(Weight { info: info.clone(), memory, source: None }))
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        self.uploader.upload(&self.device, &*weight.get()?, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        self.uploader.rest();
        Ok(Buffer::new(Allocation::new(&self.device, cache_bytes(info, pages))?))
    }

    fn create_state(&self, info: &StateInfo, slots: usize) -> Result<Buffer> {
        self.uploader.rest();
        Ok(Buffer::new(Allocation::new(&self.device, state_bytes(info, slots))?))
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        self.check(plan.graph())?;
        self.uploader.rest();
        Ok(Box::new(CudaProgram::new(&self.device, &self.arrays, plan, &bindings)?))
    }
}
