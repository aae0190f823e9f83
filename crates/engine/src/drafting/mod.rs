//! What drafts come from besides a sequence's own text: the model's prediction head, or a small model.
//!
//! Either lies on the device that has the model's output matrix, and its memory is set aside before the model is sized.

mod head;
mod placing;
pub(crate) mod small_model;
#[cfg(test)]
mod tests;

use std::path::Path;

use surefoot_core::{Backend, Buffer, Error, ErrorKind, Limits, Problem, Result, setting};
use surefoot_files::{Location, Need};
use surefoot_models::{Checkpoint, PredictionHead};
use surefoot_text::Tokenizer;

use self::head::HeadDrafter;
use self::small_model::SmallModel;
use crate::engine::Engine;
use crate::load::unicode;
use crate::load_options::{LoadOptions, Speculate, Text};
use crate::scheduler::{Drafter, MOST_JOBS, Speculation};
use crate::sizing::{CacheSize, Layout, Sizer, Sizing, is_host};
use crate::upload::{Report, upload, upload_some};

/// What a further row of a step is taken to cost until that has been measured, as a share of a plain step.
const ROW_ON_HOST: f32 = 0.3;
const ROW_ON_CARD: f32 = 0.08;

/// A drafter whose headers have been read.
pub(crate) enum Aide {
    /// Unless it `is_required`, the model goes without it where it does not fit.
    Head {
        head: PredictionHead,
        is_required: bool,
    },
    Model(Checkpoint),
}

/// The warning that a model goes without its head, because of `cause`.
pub(crate) fn without_head(cause: &Problem) -> Problem {
    let fix = format!("Use {} to go without this warning.", setting("speculate").to("lookup"));
    Problem::new("the model's prediction head is not used", format!("{}: {}", cause.what(), cause.why()), fix)
}

impl LoadOptions {
    /// The drafter that the model at `location` is to have, or the warning that it cannot have its head.
    pub(crate) fn aide(
        &self,
        location: &Location,
        model: &Checkpoint,
        need: Need,
    ) -> Result<(Option<Aide>, Option<Problem>)> {
        let is_required = self.sizing.speculate == Speculate::Mtp;
        if let Some(name) = &self.draft {
            return Ok((Some(self.small_model(name, (location, model), need)?), None));
        }
        if !is_required && self.sizing.speculate != Speculate::Auto {
            return Ok((None, None));
        }
        match model.prediction_head(location) {
            Ok(None) if is_required => Err(Error::new(
                ErrorKind::Model,
                format!("cannot use {}", setting("speculate").to("mtp")),
                "the model has no prediction head, in its own file or in an mtp-*.gguf beside it",
                "Leave the setting out, or use a model of Qwen 3.5 or Qwen4 that has its head.",
            )),
            Err(error) if !is_required => Ok((None, Some(without_head(error.problem())))),
            head => Ok((head?.map(|head| Aide::Head { head, is_required }), None)),
        }
    }

    fn small_model(
        &self,
        name: &Path,
        (models_place, model): (&Location, &Checkpoint),
        need: Need,
    ) -> Result<Aide> {
        let location = self.locate(unicode(name)?, need)?;
        let open = if need == Need::Headers { Checkpoint::open_headers } else { Checkpoint::open };
        let checkpoint = open(&location)?;
        let sizes = [&checkpoint, model].map(|it| it.spec().vocabulary);
        if self.text == Text::None && sizes[0] != sizes[1] {
            return Err(other_vocabulary(format!(
                "it has {} tokens, and the model has {}",
                sizes[0], sizes[1]
            )));
        }
        if need == Need::Everything {
            check_vocabulary(&Tokenizer::load(&location)?, &Tokenizer::load(models_place)?)?;
        }
        Ok(Aide::Model(checkpoint))
    }

    /// Refuses settings of speculation that contradict each other.
    pub fn check_speculation(&self) -> Result<()> {
        if self.draft.is_some() && self.sizing.speculate != Speculate::Auto {
            let what = format!("cannot use {}", setting("draft"));
            let why = format!("it has no effect unless {} is auto", setting("speculate"));
            return Err(Error::new(ErrorKind::Usage, what, why, "Leave one of the two out."));
        }
        Ok(())
    }

    /// Makes `engine`, which runs on `backend`, speculate as these options say.
    pub(crate) fn start_speculation(
        &self,
        engine: &Engine,
        backend: &dyn Backend,
        drafter: Option<Box<dyn Drafter>>,
    ) {
        if self.sizing.speculate != Speculate::Off {
            let guessed_row = if is_host(backend) { ROW_ON_HOST } else { ROW_ON_CARD };
            engine.lock().work.speculate(Speculation::new(
                self.sizing.speculate != Speculate::Mtp,
                drafter,
                guessed_row,
            ));
        }
    }
}

fn other_vocabulary(why: String) -> Error {
    let what = format!("cannot draft with the model of {}", setting("draft"));
    Error::new(ErrorKind::Model, what, why, "Use a small model of the same family.")
}

/// Refuses a small model whose tokens are not those of the large one. Either may have more at the end.
fn check_vocabulary(small: &Tokenizer, large: &Tokenizer) -> Result<()> {
    let mut tokens = 0..small.vocabulary_size().min(large.vocabulary_size()) as u32;
    // A family's models may give different names to the special tokens that only some of them use.
    let is_text = |token| !small.is_control(token) && !large.is_control(token);
    match tokens.find(|&token| is_text(token) && small.bytes(token) != large.bytes(token)) {
        Some(token) => Err(other_vocabulary(format!("its token {token} is not the model's"))),
        None => Ok(()),
    }
}

impl Aide {
    pub fn is_required(&self) -> bool {
        !matches!(self, Self::Head { is_required: false, .. })
    }

    /// As a placement names it.
    pub fn name(&self) -> &'static str {
        if matches!(self, Self::Head { .. }) { "the prediction head" } else { "the draft model" }
    }

    /// `model`, as this needs it.
    pub fn prepare(&self, model: &Checkpoint) -> Checkpoint {
        if matches!(self, Self::Head { .. }) { model.clone().keeping_hidden() } else { model.clone() }
    }

    /// Its layout beside `model`. The footprint leaves out what the two share.
    pub fn lay_out(&self, backend: &dyn Backend, sizing: &Sizing, model: &Layout) -> Result<Layout> {
        let Limits { sequences, context, .. } = *model.plan.limits();
        let sequences = sequences.min(MOST_JOBS);
        let layout = match self {
            Self::Head { head, .. } => head::lay_out(head, backend, sizing, sequences, model)?,
            Self::Model(checkpoint) => {
                let context = sizing.context.unwrap_or(context.min(sizing.longest_context));
                let context = Some(context.min(checkpoint.spec().default_context()));
                let (cache, speculate) = (CacheSize::Tokens(0), Speculate::Off);
                let sizing = Sizing {
                    context,
                    sequences,
                    cache,
                    speculate,
                    reserve: 0,
                    scored_rows: 0,
                    ..sizing.clone()
                };
                Sizer::on(checkpoint, &sizing, backend, None).for_drafting()?
            }
        };
        backend.check(layout.plan.graph())?;
        backend.check_limits(&layout.plan).and(Ok(layout))
    }

    /// Moves its weights to `backend`, and compiles it. `shared` gives the model's weight of some index on that device.
    pub fn load(
        &self,
        (backend, layout): (&dyn Backend, Layout),
        (model, shared): (&Layout, &dyn Fn(usize) -> Result<Buffer>),
        options: &LoadOptions,
        report: Report<'_>,
    ) -> Result<Box<dyn Drafter>> {
        let (graph, threads) = (&layout.graph, options.upload_threads());
        let Self::Head { head, .. } = self else {
            let weights = upload(backend, graph, &layout.weights, threads, report)?;
            return Ok(Box::new(SmallModel::new(backend, layout.plan, weights)?));
        };
        let output = head::shared_output(graph, &model.graph);
        let own =
            Vec::from_iter((0..graph.weights().len()).filter(|&at| output.is_none_or(|it| it[0] != at)));
        let mut weights = upload_some(backend, (graph, &own), &layout.weights, threads, report)?;
        if let Some([own, models]) = output {
            weights.insert(own, shared(models)?);
        }
        Ok(Box::new(HeadDrafter::new(backend, layout.plan, weights, head.build(None)?.2)?))
    }
}
