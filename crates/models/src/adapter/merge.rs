//! Writes a model with its adapter summed in, as a folder that transformers opens.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use surefoot_core::{Error, ErrorKind, Result, setting};
use surefoot_files::contents::settings;
use surefoot_files::draft::{Draft, FolderLock};
use surefoot_files::folder::{CONFIG, weights_file};
use surefoot_files::location::{file_name, files_in};
use surefoot_files::message::{quoted, shown, unsupported};
use surefoot_files::rewrite::{Change, rewrite};
use surefoot_files::safetensors::{SINGLE_FILE, is_index, read_index};
use surefoot_files::source::Source;
use surefoot_files::{ADAPTER_FILES, Location};
use surefoot_text::template_source;
use surefoot_text::tokenizer::names;

use super::config::MERGE_FIX;
use super::{Adapter, Module};
use crate::Checkpoint;
use crate::parameter::Part;
use crate::view::Factors;

/// The endings of the files that go with a model: its settings, its tokenizer and its templates.
const COMPANIONS: [&str; 4] = [".json", ".jinja", ".txt", ".model"];

/// The starts of the names of those that an adapter may bring in their place.
const ADAPTERS_OWN: [&str; 7] =
    ["tokenizer", "special_tokens", "added_tokens", "vocab", "merges", "chat_template", "generation_config"];

/// A merged model that is checked, and yet to be written.
pub struct Merge {
    /// By the name of a stored tensor: its update, and whether it is stored as `[inputs, outputs]`.
    updates: HashMap<String, (Factors, bool)>,
    /// Each file's name in the output, with where it comes from.
    weights: Vec<(String, PathBuf)>,
    companions: Vec<(String, PathBuf)>,
}

impl Merge {
    /// Checks that the adapter in `folder` fits the model at `base`.
    pub fn new(base: &Location, folder: &Path) -> Result<Self> {
        if let Location::Gguf(path) = base {
            let fix = "Name the model's safetensors, or merge into GGUF with `surefoot quantize --lora`.";
            return Err(unsupported(
                &shown(path),
                "it is GGUF, and the merged model keeps its base's tensors",
                fix,
            ));
        }
        let checkpoint = Checkpoint::open(base)?.stored();
        let adapter = Adapter::open(folder, &checkpoint)?;
        let refusal = |why: String| unsupported(&format!("the adapter {}", shown(folder)), why, MERGE_FIX);
        let unties = |module: &Module| module.place.part == Part::Output && checkpoint.spec().tied;
        if adapter.replaces_weights() || adapter.modules.iter().any(unties) {
            return Err(refusal(
                "it changes embeddings or whole tensors, and only updates of layers are merged".into(),
            ));
        }
        adapter.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
        let mut updates = HashMap::new();
        for Module { place, factors, .. } in adapter.modules {
            let view = checkpoint.view(place)?;
            if !view.format.is_float() || view.tensors.len() > 1 {
                return Err(refusal(format!(
                    "it updates {}, which is quantized or in parts",
                    quoted(view.name())
                )));
            }
            updates.insert(view.name().to_owned(), (factors, view.transposed));
        }
        let (path, mut companions) = (weights_file(base)?, companions(base.folder(), folder)?);
        let weights = if is_index(&file_name(&path)) {
            companions.push((surefoot_files::safetensors::INDEX_FILE.into(), path.clone()));
            read_index(&path)?.into_keys().map(|name| (name.clone(), base.folder().join(name))).collect()
        } else {
            vec![(SINGLE_FILE.to_owned(), path)]
        };
        Ok(Self { updates, weights, companions })
    }

    /// How many matrices the adapter changes.
    pub fn matrices(&self) -> usize {
        self.updates.len()
    }

    /// Writes it to `output`, which must be new or empty, and gives the bytes of its weights. Each tensor keeps its type
    /// unless it `widens` them to F32. `report` is told how many bytes are written, of about how many.
    pub fn write(&self, output: &Path, widens: bool, report: impl Fn(u64, u64)) -> Result<u64> {
        let failure =
            |kind, why: String, fix| Error::new(kind, format!("cannot write {}", shown(output)), why, fix);
        let failed = |error: std::io::Error| {
            failure(ErrorKind::Io, error.to_string(), "Check the path, its permissions and its disk.")
        };
        let lock = FolderLock::take(output).map_err(failed)?;
        if lock.is_none() || !files_in(output).map_err(failed)?.is_empty() {
            let fix = format!("Give {} a new folder.", setting("output"));
            return Err(failure(
                ErrorKind::Usage,
                "it has files already, or another run is writing them".into(),
                &fix,
            ));
        }
        let sizes = self.weights.iter().filter_map(|(_, path)| Some(path.metadata().ok()?.len()));
        let (total, mut done, mut tensors) = (sizes.sum::<u64>() << u8::from(widens), 0, 0);
        let mut drafts = vec![];
        for (name, path) in &self.weights {
            let mut draft = Draft::create(&output.join(name)).map_err(failed)?;
            tensors += rewrite(
                (&Source::open(path)?, widens),
                |name| self.change(name),
                |bytes| {
                    done += bytes.len() as u64;
                    report(done, total.max(done));
                    draft.write_all(bytes).map_err(failed)
                },
            )?;
            drafts.push(draft);
        }
        for (name, path) in &self.companions {
            let bytes = match &**name {
                CONFIG => edited(path, |config| retype(config, widens))?,
                _ if is_index(name) => edited(path, |index| {
                    index.insert("metadata".into(), serde_json::json!({ "total_size": tensors }));
                })?,
                _ => std::fs::read(path).map_err(failed)?,
            };
            let target = output.join(name);
            let draft =
                target.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| Draft::create(&target));
            drafts.push(draft.and_then(|mut it| it.write_all(&bytes).map(|()| it)).map_err(failed)?);
        }
        drafts.into_iter().try_for_each(Draft::commit).map_err(failed)?;
        Ok(done)
    }

    /// As PEFT does, it makes the whole update in F32 and then adds it.
    fn change(&self, tensor: &str) -> Option<Change<'_>> {
        let &(Factors { rank, scale, ref a, ref b }, is_transposed) = self.updates.get(tensor)?;
        let transposed = |matrix: &[f32], cols: usize| -> Vec<f32> {
            (0..cols).flat_map(|col| matrix.iter().skip(col).step_by(cols)).copied().collect()
        };
        let (left, right) = if is_transposed {
            (transposed(a, a.len() / rank), transposed(b, rank))
        } else {
            (b.to_vec(), a.to_vec())
        };
        let cols = right.len() / rank;
        Some(Box::new(move |first, values| {
            let mut update = vec![0.0; cols];
            for (row, factors) in values.chunks_mut(cols).zip(left.chunks(rank).skip(first)) {
                update.fill(0.0);
                for (factor, line) in factors.iter().zip(right.chunks(cols)) {
                    update.iter_mut().zip(line).for_each(|(sum, value)| *sum += factor * value);
                }
                row.iter_mut().zip(&update).for_each(|(value, update)| *value += scale * update);
            }
        }))
    }
}

/// The base model's, but for those that the adapter has too.
fn companions(base: &Path, adapter: &Path) -> Result<Vec<(String, PathBuf)>> {
    let within = |folder: &Path| {
        let files = files_in(folder)
            .unwrap_or_default()
            .into_iter()
            .map(|path| (file_name(&path).into_owned(), path));
        let templates = template_source::FILES.iter().map(|(_, name)| (name.to_string(), folder.join(name)));
        files.chain(templates.filter(|(name, path)| name.contains('/') && path.exists())).collect::<Vec<_>>()
    };
    let mut files = std::collections::BTreeMap::from_iter(within(base));
    if settings(&adapter.join(names::CONFIG))?.contains_key("chat_template") {
        // transformers would prefer the base's files to that.
        files.retain(|name, _| !name.contains("chat_template"));
    }
    let is_own = |name: &str| name.contains('/') || ADAPTERS_OWN.iter().any(|start| name.starts_with(start));
    files.extend(within(adapter).into_iter().filter(|(name, _)| is_own(name)));
    files.retain(|name, _| {
        COMPANIONS.iter().any(|end| name.ends_with(end))
            && !name.contains(".index.")
            && name != ADAPTER_FILES[1]
    });
    Ok(files.into_iter().collect())
}

fn edited(path: &Path, edit: impl FnOnce(&mut Map<String, Value>)) -> Result<Vec<u8>> {
    let mut keys = settings(path)?;
    edit(&mut keys);
    Ok(format!("{:#}\n", Value::from(keys)).into())
}

/// The weights have transformers' usual names now, and it loads them in the type that the config names.
fn retype(config: &mut Map<String, Value>, widens: bool) {
    config.shift_remove(surefoot_files::folder::WEIGHTS_KEY);
    for (key, value) in config {
        match value {
            Value::Object(inner) if key.ends_with("_config") => retype(inner, widens),
            _ if widens && matches!(&**key, "dtype" | "torch_dtype") => *value = "float32".into(),
            _ => {}
        }
    }
}
