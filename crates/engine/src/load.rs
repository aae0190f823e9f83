//! From a model's name to a model that is ready on a device.

use std::path::Path;
use std::sync::Arc;

use surefoot_core::{Bytes, Error, ErrorKind, Problem, Result, Spelling, setting};
use surefoot_devices::Opened;
use surefoot_files::Location;
use surefoot_models::{Checkpoint, Task};

use crate::clock::Stopwatch;
use crate::engine::Engine;
use crate::language::Language;
use crate::load_options::LoadOptions;
use crate::model::Model;
use crate::placement::Placement;
use crate::sizing::{Layout, Sizer, slot_bytes};
use crate::tensor_program::TensorProgram;
use crate::upload::upload_seen;

impl LoadOptions {
    /// Settles on the first device, from `opened` on, that takes the whole model. No weight moves.
    pub(crate) fn place(
        &self,
        opened: Opened,
        checkpoint: &Checkpoint,
    ) -> Result<(Opened, Layout, Option<Problem>)> {
        let (opened, (layout, warning)) = opened.settle(|opened| {
            let sizer = Sizer::new(checkpoint, &self.sizing, opened);
            let (layout, wanted) = (sizer.fit()?, self.sizing.wanted_context(checkpoint.spec())?);
            let context = layout.plan.limits().context;
            let warning = sizer.free.filter(|_| context < wanted).map(|free| {
                Problem::new(
                    format!("the context is {context} tokens, not {wanted}"),
                    format!("{} has only {} free", sizer.backend.describe().id, Bytes(free)),
                    format!("Free some memory or use {} for a longer one.", setting("quant")),
                )
            });
            Ok((layout, warning))
        })?;
        Ok((opened, layout, warning))
    }

    /// The warning for a recurrent model that has no room for a checkpoint.
    fn lack_of_slots(&self, opened: &Opened, layout: &Layout) -> Option<Problem> {
        (self.sizing.checkpoints && layout.plan.limits().state_slots == 1).then(|| {
            let (device, slot) = (opened.backend().describe().id, Bytes(slot_bytes(&layout.graph)));
            Problem::new(
                "replies will run one at a time, and each will compute its whole prompt",
                format!("{device} has room for only one recurrent state of {slot}"),
                format!("Free some memory, or use {} or a shorter {}.", setting("quant"), setting("context")),
            )
        })
    }
}

/// Opens the device, finds the model, checks that it fits, and only then downloads and moves its weights.
pub fn load(name: &str, options: &LoadOptions) -> Result<Arc<Model>> {
    let clock = Stopwatch::start();
    let opened = options.open_device()?;
    tracing::debug!("the device is open after {:.3} s", clock.elapsed().as_secs_f64());
    let (opened, location) =
        options.locate_placed(opened, name, options.need(), &LoadOptions::place_headers)?;
    load_onto(opened, &location, options)
}

/// As [`load`], with a device that is open and a model that has been found.
pub fn load_onto(opened: Opened, location: &Location, options: &LoadOptions) -> Result<Arc<Model>> {
    let (opened, resolved) =
        options.resolve_placed(opened, location, options.need(), &LoadOptions::place_headers)?;
    let (location, options) = &resolved;
    let clock = Stopwatch::start();
    let done =
        |stage: &str| tracing::debug!("{stage} after {:.3} s of loading", clock.elapsed().as_secs_f64());

    let read = || {
        let language = Language::load(location, options)?;
        #[cfg(all(feature = "templates", not(target_family = "wasm")))]
        language.iter().filter(|_| options.prompt_cache.folder.is_some()).for_each(warm_up);
        done("the text files are read");
        Ok(language)
    };
    let (language, mut model) = options.beside_tokenizer(read, |report| {
        let checkpoint = Checkpoint::open(location).map_err(|error| other_kind(location).unwrap_or(error))?;
        let checkpoint = options.lora.adapt(checkpoint)?;
        let (opened, layout, warning) = options.place(opened, &checkpoint)?;
        let warnings: Vec<_> = warning.into_iter().chain(options.lack_of_slots(&opened, &layout)).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        done("the model is sized");
        let backend = Arc::clone(opened.backend());
        #[cfg(not(target_family = "wasm"))]
        let fingerprint = options.prompt_cache.fingerprint(&layout.graph);
        #[cfg(not(target_family = "wasm"))]
        let see = |index, first_row, bytes: &[u8]| fingerprint.add(index, first_row, bytes);
        #[cfg(target_family = "wasm")]
        let see = |_, _, _: &[u8]| ();
        let all = (&layout.graph, &Vec::from_iter(0..layout.graph.weights().len())[..]);
        let weights = upload_seen(&*backend, all, &layout.weights, options.upload_threads(), report, &see)?;
        done("the weights are on the device");
        let engine = Arc::new(Engine::compile(&*backend, layout.plan.clone(), weights.clone())?);
        if !options.sizing.checkpoints {
            engine.lock().work.forgo_checkpoints();
        }
        done("the program is compiled");
        #[cfg(not(target_family = "wasm"))]
        let writer = options.prompt_cache.attach(&engine, &backend.describe().id, &fingerprint)?;
        let warnings = checkpoint.warnings().iter().cloned().chain(warnings).collect();
        let placement = Placement::new(opened, &layout, warnings);
        Ok(Model {
            #[cfg(not(target_family = "wasm"))]
            writer,
            engine,
            forward: TensorProgram::new(backend, layout.graph, weights),
            language: None,
            placement,
        })
    })?;
    model.placement.warnings.extend(language.as_ref().and_then(Language::warning));
    Ok(Arc::new(Model { language, ..model }))
}

/// Prepares a long prompt, and drops it. The first also probes the template and compiles a pattern, which would be
/// much of the wait when its prefix has been restored. A template that fails here fails again when it is used.
#[cfg(all(feature = "templates", not(target_family = "wasm")))]
fn warm_up(language: &Language) {
    const LINES: usize = 2000;
    let text = "Read the file, then run 12 tests: {\"it's\": [true]}.\n".repeat(LINES);
    let messages = vec![surefoot_text::chat::Message::new("user", text.as_str())];
    let _ = language.chat().and_then(|chat| chat.prompt(messages, &Default::default(), text.len()));
}

/// The error for a model that is not made to generate.
pub(crate) fn other_kind(location: &Location) -> Option<Error> {
    let task = Task::of(location).ok().filter(|&task| task != Task::Generate)?.name();
    let what = format!("cannot generate with {}", location.path().display());
    let fix = match Spelling::current() {
        Spelling::Flags => format!("Use `surefoot {task}`."),
        _ => format!("Load it as a model to {task} with."),
    };
    Some(Error::new(ErrorKind::Model, what, format!("it is made to {task}"), fix))
}

/// A model's name as text.
pub fn unicode(name: &Path) -> Result<&str> {
    name.to_str().ok_or_else(|| {
        let what = format!("cannot open {}", name.display());
        Error::new(ErrorKind::Model, what, "its name is not Unicode", "Rename it, or link to it.")
    })
}
