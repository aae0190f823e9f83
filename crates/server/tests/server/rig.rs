//! A device that is slow, holds one model at a time, and fails when it is told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use surefoot::backend::{
    self, Backend, Bindings, Buffer, CacheInfo, DeviceInfo, Footprint, Graph, Memory, Output, Plan, Program,
    Reference, Step, WeightInfo,
};
use surefoot::{DeviceKind, Error, ErrorKind, Result};

const MODEL_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct Rig {
    pub is_lost: AtomicBool,
    pub programs: AtomicU64,
    pub steps: AtomicU64,
}

/// Adds a device by the name `id`.
pub fn register(id: &'static str) -> Arc<Rig> {
    let rig = Arc::<Rig>::default();
    backend::register(Arc::new(Rigged(id, Arc::clone(&rig)))).unwrap();
    rig
}

struct Rigged(&'static str, Arc<Rig>);

impl Backend for Rigged {
    fn describe(&self) -> DeviceInfo {
        DeviceInfo { id: self.0.into(), kind: DeviceKind::Discrete, ..Reference.describe() }
    }

    fn memory(&self) -> Option<Memory> {
        let total = MODEL_BYTES * 3 / 2;
        Some(Memory { total, free: total.saturating_sub(MODEL_BYTES * self.1.programs.load(SeqCst)) })
    }

    fn footprint(&self, _: &Plan) -> Footprint {
        Footprint { weights: MODEL_BYTES, ..Footprint::default() }
    }

    fn step_tokens(&self) -> usize {
        4
    }

    fn check(&self, graph: &Graph) -> Result<()> {
        Reference.check(graph)
    }

    fn create_weight(&self, info: &WeightInfo) -> Result<Buffer> {
        Reference.create_weight(info)
    }

    fn upload(&self, weight: &Buffer, first_row: usize, bytes: &[u8]) -> Result<()> {
        Reference.upload(weight, first_row, bytes)
    }

    fn create_cache(&self, info: &CacheInfo, pages: usize) -> Result<Buffer> {
        Reference.create_cache(info, pages)
    }

    fn compile(&self, plan: Plan, bindings: Bindings) -> Result<Box<dyn Program>> {
        let program = Reference.compile(plan, bindings)?;
        self.1.programs.fetch_add(1, SeqCst);
        Ok(Box::new(Slow(program, Arc::clone(&self.1))))
    }
}

struct Slow(Box<dyn Program>, Arc<Rig>);

impl Program for Slow {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.1.steps.fetch_add(1, SeqCst);
        self.0.run(step)
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        std::thread::sleep(Duration::from_millis(10));
        if self.1.is_lost.load(SeqCst) {
            return Err(Error::new(
                ErrorKind::Device,
                "the rig is lost",
                "it was told to be",
                "Start again.",
            ));
        }
        self.0.wait(output)
    }
}

impl Drop for Slow {
    fn drop(&mut self) {
        self.1.programs.fetch_sub(1, SeqCst);
    }
}
