//! The tower's program and that of an image's steps, which are made when the first image comes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use surefoot_core::{
    Backend, Bindings, Buffer, Format, Graph, Limits, Plan, Result, Role, Sampling, Step, WeightInfo,
};
use surefoot_files::Images;
use surefoot_models::{Patches, Tiling, Tower, Weights};
use twox_hash::XxHash64;

use super::Sighted;
use super::given::Given;
use super::placing::{step_plan, tower_limits};
use super::recent::{Recent, TileName};
use crate::driver::{Driver, bad_output};
use crate::load_options::LoadOptions;
use crate::sizing::{Layout, is_host};
use crate::upload::{Report, upload_seen};

/// Memory is held in buffers of up to so many rows of so many F32 values, which every device allows.
const HELD_SHAPE: [usize; 2] = [1 << 8, 1 << 16];

/// What the model's own program was made from.
pub(crate) struct Shared {
    /// The device that has the tower.
    pub lead: Arc<dyn Backend>,
    /// That, or all that the model spans.
    pub backend: Arc<dyn Backend>,
    pub graph: Graph,
    pub limits: Limits,
    pub bindings: Bindings,
}

/// The tower on its device.
struct Loaded {
    weights: Vec<Buffer>,
    /// Of those.
    hash: u64,
    steps: Driver,
    /// With the patches that it takes. It is compiled again for a larger tile.
    encoder: Option<(usize, Driver)>,
}

pub struct Programs {
    shared: Shared,
    graph: Graph,
    weights: Weights,
    threads: usize,
    step_plan: Plan,
    pub given: Given,
    /// The patches of the largest tile that memory was set aside for.
    most_patches: usize,
    /// That memory, on the lead. What is not yet in use is `held`, so that no other model or program takes it.
    set_aside: u64,
    held: Vec<Buffer>,
    loaded: Option<Loaded>,
    /// Memory that each tile uses again: what the tower is given, and what it sends from its last layer.
    patches: Patches,
    last_rows: Vec<f32>,
    pub recent: Recent,
}

impl Programs {
    pub fn new(sighted: &Sighted, shared: Shared, options: &LoadOptions) -> Result<Self> {
        let (Sighted { tower, footprint, .. }, given) = (sighted, Given::new(&sighted.tower));
        let (graph, weights) = tower.build(options.sizing.quant)?;
        let mut programs = Self {
            step_plan: step_plan(tower, &given, (&shared.graph, &shared.limits), &*shared.backend)?,
            shared,
            graph,
            weights,
            threads: options.upload_threads(),
            given,
            most_patches: tower.tile_tokens() * tower.token_patches(),
            set_aside: footprint.total(),
            held: vec![],
            loaded: None,
            patches: Patches::default(),
            last_rows: vec![],
            recent: Recent::default(),
        };
        match options.images {
            Images::Required => drop(programs.load(&|done, total| options.report_upload(done, total))?),
            _ => programs.hold(programs.set_aside),
        }
        Ok(programs)
    }

    /// As far as the device gives them. The host commits memory only when it is used, so there is nothing to hold.
    fn hold(&mut self, bytes: u64) {
        let [most_rows, cols] = HELD_SHAPE;
        let rows = if is_host(&*self.shared.lead) { 0 } else { bytes as usize / (4 * cols) };
        let info = |first| {
            WeightInfo::new("room for images", Role::Table, Format::F32, [most_rows.min(rows - first), cols])
        };
        let buffers = (0..rows).step_by(most_rows).map(|first| self.shared.lead.create_weight(&info(first)));
        self.held = buffers.map_while(Result::ok).collect();
    }

    fn load(&mut self, report: Report<'_>) -> Result<&mut Loaded> {
        let loaded = match self.loaded.take() {
            Some(loaded) => loaded,
            None => {
                self.held.clear();
                let hash = AtomicU64::new(0);
                let see = |index: usize, first_row: usize, bytes: &[u8]| {
                    hash.fetch_add(
                        XxHash64::oneshot((index as u64) << 32 | first_row as u64, bytes),
                        Relaxed,
                    );
                };
                let Shared { lead, backend, bindings, .. } = &self.shared;
                let all = (&self.graph, &Vec::from_iter(0..self.graph.weights().len())[..]);
                let weights = upload_seen(&**lead, all, &self.weights, self.threads, report, &see)?;
                let steps = Driver::bind(&**backend, self.step_plan.clone(), bindings.clone())?;
                Loaded { weights, hash: hash.into_inner(), steps, encoder: None }
            }
        };
        Ok(self.loaded.insert(loaded))
    }

    /// Makes the programs for a tile of so many `tokens`, and gives the hash of the tower's weights.
    pub fn prepare(&mut self, tower: &Tower, tokens: usize) -> Result<u64> {
        let patches = tokens * tower.token_patches();
        let Loaded { weights, hash, encoder, .. } = self.load(&|_, _| Ok(()))?;
        encoder.take_if(|(most, _)| *most < patches);
        let hash = *hash;
        if encoder.is_some() {
            return Ok(hash);
        }
        let (weights, lead) = (weights.clone(), Arc::clone(&self.shared.lead));
        self.held.clear();
        let most = patches.next_power_of_two().min(self.most_patches).max(patches);
        let layout =
            Layout::new(self.graph.clone(), self.weights.clone(), &*lead, tower_limits(tower, most))?;
        lead.check_limits(&layout.plan)?;
        self.load(&|_, _| Ok(()))?.encoder = Some((most, Driver::compile(&*lead, layout.plan, weights)?));
        let in_use = layout.footprint.total() + lead.footprint(&self.step_plan).scratch;
        self.hold(self.set_aside.saturating_sub(in_use));
        Ok(hash)
    }

    /// Encodes a tile, which becomes the newest of the [recent](Self::recent) ones.
    pub fn encode(&mut self, tower: &Tower, (tile, tiling): (&[u8], &Tiling), name: TileName) -> Result<()> {
        self.prepare(tower, tiling.tile_tokens())?;
        let Some(Loaded { encoder: Some((_, driver)), .. }) = &mut self.loaded else {
            return Err(bad_output());
        };
        tower.patches(tile, tiling, &mut self.patches);
        driver.step.clear();
        driver.step.push_sequence::<[u32; 0]>(&self.patches.tokens, 0, &[], None);
        driver.step.set_segments(0, &self.patches.segments);
        (0..tiling.tile_tokens()).for_each(|row| _ = driver.step.want(row, Sampling::GREEDY, &[], &[]));
        driver.step.read_output();
        driver.start()?;
        let Driver { program, step, .. } = &mut *driver;
        program.resume(step, &Vec::from_iter(self.patches.values.iter().map(Vec::as_slice)))?;
        program.sent(step, std::slice::from_mut(&mut self.last_rows))?;
        program.resume(step, &[&self.last_rows])?;
        driver.wait()?;
        let is_whole = driver.output.values.len() == tiling.tile_tokens() * tower.width();
        is_whole.then(|| self.recent.keep(name, &mut driver.output.values)).ok_or_else(bad_output)
    }

    /// Runs a step whose rows have been [given](Self::given).
    pub fn run(&mut self, step: &Step) -> Result<()> {
        let driver = &mut self.load(&|_, _| Ok(()))?.steps;
        driver.step.clone_from(step);
        driver.start().and_then(|()| driver.wait())
    }

    /// The most rows in such a step.
    pub fn step_rows(&self) -> usize {
        self.step_plan.limits().tokens
    }
}
