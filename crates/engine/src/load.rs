//! From a model's name to a model that is ready on a device.

use std::path::Path;
use std::sync::Arc;

use surefoot_core::{Bindings, Error, ErrorKind, Result, Spelling};
use surefoot_devices::Opened;
use surefoot_files::Location;
use surefoot_models::{Checkpoint, Task};

use crate::clock::Stopwatch;
use crate::engine::Engine;
use crate::language::Language;
use crate::load_options::LoadOptions;
use crate::model::Model;
use crate::placement::Placement;
use crate::placing::Placed;
use crate::profile;
use crate::tensor_program::TensorProgram;
use crate::upload::upload_seen;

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
        #[cfg(not(target_family = "wasm"))]
        let companions = options.companions(location, &checkpoint, options.need())?;
        #[cfg(not(target_family = "wasm"))]
        let mut placed = options.place_with(opened, &checkpoint, &companions)?;
        #[cfg(not(target_family = "wasm"))]
        let aide = companions.aide.zip(placed.aide.take());
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let sighted = placed.sighted.take().unwrap_or(Err(crate::vision::no_tower()));
        #[cfg(target_family = "wasm")]
        let placed = options.place(opened, &checkpoint)?;
        let (backend, Placed { opened, layout, shares, warnings, .. }) = (placed.backend(), placed);
        #[cfg(not(target_family = "wasm"))]
        options.confine_host_cache(&opened, &shares)?;
        profile::log_shares(&shares);
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        done("the model is sized");
        #[cfg(not(target_family = "wasm"))]
        let fingerprint = options.prompt_cache.fingerprint(&layout.graph);
        #[cfg(not(target_family = "wasm"))]
        let see = |index, first_row, bytes: &[u8]| fingerprint.add(index, first_row, bytes);
        #[cfg(target_family = "wasm")]
        let see = |_, _, _: &[u8]| ();
        let all = (&layout.graph, &Vec::from_iter(0..layout.graph.weights().len())[..]);
        let weights = upload_seen(&*backend, all, &layout.weights, options.upload_threads(), report, &see)?;
        done("the weights are on the device");
        let bindings = Bindings::for_plan(weights.clone(), &layout.plan, &*backend)?;
        let engine = Arc::new(Engine::bind(&*backend, layout.plan.clone(), bindings.clone())?);
        if !options.sizing.checkpoints {
            engine.lock().work.forgo_checkpoints();
        }
        #[cfg(not(target_family = "wasm"))]
        {
            let shared = |index: usize| {
                layout.split.as_ref().map_or(Ok(weights[index].clone()), |it| it.on_head(&weights[index]))
            };
            let lead = &**opened.backend();
            let drafter = aide.map(|(aide, own)| aide.load((lead, own), (&layout, &shared), options, report));
            options.start_speculation(&engine, lead, drafter.transpose()?);
        }
        #[cfg(all(feature = "images", not(target_family = "wasm")))]
        let sight = match sighted {
            Ok(sighted) => {
                let (lead, backend) = (Arc::clone(opened.backend()), Arc::clone(&backend));
                let (graph, limits) = (layout.graph.clone(), layout.plan.limits().clone());
                let shared = crate::vision::Shared { lead, backend, graph, limits, bindings };
                Ok(crate::vision::Vision::start(sighted, shared, options)?)
            }
            Err(lack) => Err(lack),
        };
        done("the program is compiled");
        #[cfg(not(target_family = "wasm"))]
        let writer = options.prompt_cache.attach(&engine, &backend.describe().id, &fingerprint)?;
        let warnings = checkpoint.warnings().iter().cloned().chain(warnings).collect();
        let placement = Placement::new(opened, &layout, shares, warnings);
        Ok(Model {
            #[cfg(not(target_family = "wasm"))]
            writer,
            engine,
            #[cfg(all(feature = "images", not(target_family = "wasm")))]
            sight,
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
