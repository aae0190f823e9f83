//! Finds a model's tower, and room for it on the device that has the model's head.

use surefoot_core::{
    Ability, Backend, Error, ErrorKind, Footprint, Graph, Limits, Plan, Problem, Result, setting,
};
use surefoot_devices::{Opened, Room};
use surefoot_files::{Images, Location};
use surefoot_models::{Checkpoint, Tower};

use super::given::Given;
use super::no_tower;
use crate::companions::Companion;
use crate::load_options::{LoadOptions, Text};
use crate::placing::Sharing;
use crate::sizing::{Layout, Sizing};

/// The most rows in a step of an image that can be cut: those of a megapixel for Qwen, with some text. Its program has
/// activations of its own.
const STEP_ROWS: usize = 1280;

/// Where an image's tokens follow its size, their limit is halved until the tower's activations take at most one part in so
/// many of what the model's weights leave, or it has come down to this.
const SCRATCH_SHARE: u64 = 8;
const FEWEST_TOKENS: usize = 1024;

/// A tower for which there is room.
pub(crate) struct Sighted {
    pub tower: Tower,
    /// The same as it was wanted, if that is another.
    pub wanted: Option<Tower>,
    /// What it and the steps of images take on its device.
    pub footprint: Footprint,
}

pub(super) fn tower_limits(tower: &Tower, patches: usize) -> Limits {
    Limits::new(patches, 1, patches / tower.token_patches(), patches, vec![])
}

/// The rows that one step must be able to have.
fn span(tower: &Tower) -> usize {
    if tower.is_whole() { tower.tile_tokens() } else { 0 }
}

/// That of an image's steps, beside the model's own `graph` and `limits`.
pub(super) fn step_plan(
    tower: &Tower,
    given: &Given,
    (graph, limits): (&Graph, &Limits),
    backend: &dyn Backend,
) -> Result<Plan> {
    let mut limits = limits.clone();
    let usual = limits.tokens.min(STEP_ROWS);
    (limits.tokens, limits.sequences, limits.outputs) =
        (if tower.is_whole() { span(tower) } else { usual }, 1, 1);
    let plan = Plan::for_backend(&given.join(graph, tower), backend, limits)?;
    backend.check(plan.graph()).and_then(|()| backend.check_limits(&plan)).and(Ok(plan))
}

/// As the reason why an image is refused.
fn unseen(cause: &Problem) -> Problem {
    Problem::new(no_tower().what(), format!("{}: {}", cause.what(), cause.why()), cause.fix())
}

impl LoadOptions {
    /// The tower that the model at `location` is to have, or why it will see no images.
    pub(crate) fn tower(&self, location: &Location, model: &Checkpoint) -> Result<Result<Tower, Problem>> {
        if self.images == Images::Off || self.text == Text::None {
            let fix = "Leave the image out, or load the model again with images and its tokenizer.";
            return Ok(Err(Problem::new(no_tower().what(), "the model was loaded for text alone", fix)));
        }
        let found = match &self.mmproj {
            Some(path) => model.tower_in(path).map(Some),
            None => model.tower(location),
        };
        let lack = match found {
            Ok(Some(tower)) => {
                return self.image_tokens.map_or(Ok(tower.clone()), |it| tower.with_most_tokens(it)).map(Ok);
            }
            Err(error) if self.images == Images::Required => return Err(error),
            Err(error) => unseen(error.problem()),
            Ok(None) if matches!(location, Location::Gguf(_)) && model.takes_mmproj() => {
                let why = format!("{}, as no mmproj file for it lies beside it", no_tower().why());
                Problem::new(
                    no_tower().what(),
                    why,
                    format!("If it has one, name that with {}.", setting("mmproj")),
                )
            }
            Ok(None) => no_tower(),
        };
        match self.images {
            Images::Required => Err(Error::new(ErrorKind::Model, lack.what(), lack.why(), lack.fix())),
            _ => Ok(Err(lack)),
        }
    }

    /// The shares of `rooms` once `wanted` has its memory, which they then lack, and the options that gave those. A tower
    /// that nobody asked for is left out where it would move the model or shorten its context.
    pub(crate) fn share_with_tower(
        &self,
        (opened, rooms): (&Opened, &mut [Room]),
        model: &Checkpoint,
        wanted: &Tower,
        mut alone: Sharing,
    ) -> Result<(Sharing, Self)> {
        let options =
            Self { sizing: Sizing { image_rows: span(wanted), ..self.sizing.clone() }, ..self.clone() };
        let lead = alone.lead(rooms);
        let mut with = |is_least: bool| {
            let (tower, own) = self.affordable(wanted, (&rooms[lead], &alone), is_least)?;
            let is_required = self.images == Images::Required;
            let name = format!("the vision tower (up to {} tokens an image)", tower.most_tokens());
            let mut takes = step_scratch(&tower, rooms, &alone)?;
            takes[lead] = Footprint { scratch: own.scratch + takes[lead].scratch, ..own };
            let footprint = takes[lead];
            let mut sharing = options.share_beside(
                (opened, rooms),
                model,
                Companion { name, is_required, takes },
                &alone,
            )?;
            let wanted = (tower.most_tokens() < wanted.most_tokens()).then(|| wanted.clone());
            sharing.sighted = Some(Ok(Sighted { tower, wanted, footprint }));
            Ok::<_, Error>(sharing)
        };
        match with(false).or_else(|error| if wanted.follows_area() { with(true) } else { Err(error) }) {
            Ok(sharing) => Ok((sharing, options)),
            Err(error) if self.images == Images::Required => Err(error),
            Err(error) => {
                let cause = unseen(error.problem());
                alone.warnings.push(Problem::new("the model will not see images", cause.why(), cause.fix()));
                alone.sighted = Some(Err(cause));
                Ok((alone, self.clone()))
            }
        }
    }

    /// `wanted` with the largest images that suit the room, or the least, and what it then takes.
    fn affordable(
        &self,
        wanted: &Tower,
        (room, alone): (&Room, &Sharing),
        is_least: bool,
    ) -> Result<(Tower, Footprint)> {
        let (backend, (graph, weights)) = (&*room.backend, wanted.build(self.sizing.quant)?);
        let left = room.free.map_or(0, |free| free.saturating_sub(alone.shares[0].weights));
        let is_free = wanted.follows_area() && self.image_tokens.is_none();
        let mut tokens = wanted.most_tokens().min(alone.layout.plan.limits().context.div_ceil(2));
        loop {
            let tower = if is_free { wanted.with_most_tokens(tokens)? } else { wanted.clone() };
            let tower = if tower.most_tokens() < wanted.most_tokens() { tower } else { wanted.clone() };
            let limits = tower_limits(&tower, tower.tile_tokens() * tower.token_patches());
            let layout = Layout::new(graph.clone(), weights.clone(), backend, limits)?;
            backend.check(layout.plan.graph())?;
            let fits = backend.check_limits(&layout.plan);
            let suits = !is_least && fits.is_ok() && layout.footprint.scratch <= left / SCRATCH_SHARE;
            if suits || !is_free || tokens <= FEWEST_TOKENS {
                return fits.and(Ok((tower, layout.footprint)));
            }
            tokens = (tokens / 2).max(FEWEST_TOKENS);
        }
    }
}

/// What an image's steps take in each of the `rooms`.
fn step_scratch(tower: &Tower, rooms: &[Room], alone: &Sharing) -> Result<Vec<Footprint>> {
    let lacks_offsets = |room: &&Room| !room.backend.abilities().contains(&Ability::RopeOffset);
    if let Some(room) = rooms.iter().find(lacks_offsets).filter(|_| tower.rotary_dim().is_some()) {
        let what = format!("{} cannot run the text after an image", room.backend.describe().id);
        let fix = format!("Choose another device with {}.", setting("device"));
        return Err(Error::new(ErrorKind::Device, what, "it takes no rope offset", fix));
    }
    let Layout { graph, plan, split, .. } = &alone.layout;
    let backend = split.as_deref().map_or(&*rooms[0].backend, |split| split as &dyn Backend);
    let plan = step_plan(tower, &Given::new(tower), (graph, plan.limits()), backend)?;
    let each =
        split.as_ref().map_or_else(|| Ok(vec![backend.footprint(&plan).scratch]), |it| it.scratch(&plan))?;
    Ok(each.into_iter().map(|scratch| Footprint { scratch, ..Footprint::default() }).collect())
}
