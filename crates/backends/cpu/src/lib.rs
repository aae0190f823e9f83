//! The CPU back end. Internal to Surefoot: use the `surefoot` crate.
//!
//! `simd` hides the instruction sets, `kernels` does the arithmetic on one thread, `ops` cuts each op
//! into tasks for the `pool`, and `program` runs the ops of a plan in order. On one instruction set,
//! a token's results are the same bits whatever the thread count, and whatever else is in its step.

mod arrays;
mod kernels;
mod memory;
mod ops;
mod pool;
mod program;
mod simd;
#[cfg(not(target_family = "wasm"))]
mod training;
mod weight;

use std::sync::{Arc, Mutex};

use surefoot_core::{
    Backend, Bindings, Buffer, CacheInfo, DeviceInfo, DeviceKind, Error, ErrorKind, Footprint, Fusion, Graph,
    Plan, Program, Result, WeightInfo,
};

use kernels::Kernels;
use memory::Arena;
use ops::attention::Cache;
use pool::Pool;
use program::{Compiled, Workspace};
use weight::Weight;

/// The most threads that [`open`] starts.
const MOST_THREADS: usize = 1024;

/// Opens the processor with its fastest kernels, or those that `SUREFOOT_CPU_KERNELS` names. `threads`
/// counts the caller's, which works too.
pub fn open(threads: usize) -> Result<Arc<dyn Backend>> {
    match std::env::var_os("SUREFOOT_CPU_KERNELS").filter(|name| !name.is_empty()) {
        Some(name) => open_with(threads, &name.to_string_lossy()),
        None => open_with(threads, instruction_sets()[0]),
    }
}

/// The instruction sets that this processor has kernels for, fastest first. The last is `portable`.
pub fn instruction_sets() -> Vec<&'static str> {
    kernels::available().iter().map(|kernels| kernels.name()).collect()
}

/// Opens the processor with one of [`instruction_sets`].
pub fn open_with(threads: usize, instruction_set: &str) -> Result<Arc<dyn Backend>> {
    if !(1..=MOST_THREADS).contains(&threads) {
        let why = format!("the count must be from 1 to {MOST_THREADS}");
        let fix = "Give the number of physical cores, or leave the count out.";
        return Err(Error::new(ErrorKind::Usage, format!("cannot use {threads} threads"), why, fix));
    }
    let Some(kernels) = kernels::available().into_iter().find(|kernels| kernels.name() == instruction_set)
    else {
        return Err(Error::new(
            ErrorKind::Device,
            format!("cpu cannot run {instruction_set:?} kernels"),
            "this processor lacks their instructions, or there are none of that name",
            format!("Set SUREFOOT_CPU_KERNELS to one of {}, or unset it.", instruction_sets().join(", ")),
        ));
    };
    let processor = Arc::new(Processor { kernels, threads, pool: Mutex::new(Pool::new(threads)?) });
    Ok(Arc::new(Cpu { processor, arena: Arena::default() }))
}

/// What the programs of one back end share. Their steps take turns.
struct Processor {
    kernels: Box<dyn Kernels>,
    threads: usize,
    pool: Mutex<Pool>,
}

struct Cpu {
    processor: Arc<Processor>,
    arena: Arena,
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

impl Backend for Cpu {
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
        Some(Ok(Box::new(training::Training(Arc::clone(&self.processor)))))
    }

    fn fusions(&self) -> &[Fusion] {
        &[Fusion::Gated, Fusion::SharedInput, Fusion::Residual, Fusion::NormLinear, Fusion::HeadTransform]
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        graph.nodes().iter().try_for_each(program::check)
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let (graph, threads) = (plan.graph(), self.processor.threads);
        let workspace = Workspace::of(plan, threads);
        let caches = graph.caches().iter().map(|info| Cache::bytes(info, plan.limits().pages[info.table]));
        Footprint {
            weights: graph.weights().iter().map(weight::stored_bytes).fold(0, u64::saturating_add),
            cache: caches.fold(0, u64::saturating_add),
            scratch: plan.footprint().scratch + workspace.shared + threads as u64 * workspace.scratch,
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

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(Compiled::new(Arc::clone(&self.processor), plan, &bindings)?))
    }
}
