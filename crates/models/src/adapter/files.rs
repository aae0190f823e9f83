//! An adapter's folder: reading it for a model, and what a new one holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;
use surefoot_core::{Error, Result};

use super::config::{Config, MERGE_FIX};
use super::{Adapter, MOST_RANK, Module, layer_places, row_order};
use crate::parameter::{Parameter, Part, Prefixes, is_spare};
use crate::source::{Source, damaged, quoted};
use crate::spec::unsupported;
use crate::tensor::Extent;
use crate::text_file::{present, printable};
use crate::{Checkpoint, Family, Spec, StoredTensor};

/// The weights, and the configuration.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_config.json"];

/// What PEFT puts before a module's name.
const WRAPPER: &str = "base_model.model.";

const OTHER_MODEL_FIX: &str = "Use it with the model that it was trained on.";

fn module_name(place: Parameter, spec: &Spec, prefixes: Prefixes) -> String {
    place.transformers_name(spec.family, prefixes).trim_end_matches(".weight").to_owned()
}

fn matrix(tensor: &StoredTensor, shape: [usize; 2], misfit: &dyn Fn(String) -> Error) -> Result<Vec<f32>> {
    let (name, format) = (quoted(tensor.name()), tensor.format()?);
    if tensor.shape() != shape {
        return Err(misfit(format!("{name} is {:?}, where {shape:?} is expected", tensor.shape())));
    }
    let (mut bytes, mut values) = (vec![0; tensor.bytes() as usize], vec![0.0; shape[0] * shape[1]]);
    tensor.read(0, &mut bytes)?;
    format.decode(&bytes, &mut values)?;
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => Err(damaged(tensor.file(), format!("{name} holds {value}"))),
        None => Ok(values),
    }
}

impl Adapter {
    /// Reads the adapter in `folder`, and refuses one that does not fit `spec`.
    pub fn open(folder: &Path, spec: &Spec) -> Result<Self> {
        let (shown, [weights, config]) =
            (printable(&folder.to_string_lossy()), ADAPTER_FILES.map(|it| folder.join(it)));
        let what = format!("the adapter {shown}");
        if let Some(missing) = ADAPTER_FILES.iter().rev().find(|name| !present(&folder.join(name))) {
            let fix = match present(&folder.join("adapter_model.bin")) {
                true => "Surefoot unpickles nothing: load it with PEFT and call save_pretrained.",
                false => "Name the folder that PEFT's save_pretrained or `surefoot finetune` wrote.",
            };
            return Err(unsupported(&what, format!("there is no {missing} there"), fix));
        }
        let config = Config::read(&config)?;
        let base = config
            .keys
            .get("base_model_name_or_path")
            .and_then(|name| name.as_str())
            .filter(|it| !it.is_empty());
        let fix = base.map_or(OTHER_MODEL_FIX.to_owned(), |base| {
            format!("{OTHER_MODEL_FIX} It names {}.", quoted(base))
        });
        let misfit = |why: String| unsupported(&what, why, &fix);
        let tensors = crate::safetensors::parse(&Source::open(&weights)?, Extent::Whole)?;
        let mut tensors: BTreeMap<_, _> =
            tensors.iter().map(|it| (it.name().trim_start_matches(WRAPPER), it)).collect();

        let mut modules = vec![];
        for place in layer_places(spec).chain([Parameter::of(Part::Output)]) {
            let key = |name: &str, factor: char| format!("{name}.lora_{factor}.weight");
            let mut names = Prefixes::ALL.into_iter().map(|prefixes| module_name(place, spec, prefixes));
            let Some(name) = names.find(|name| tensors.contains_key(&*key(name, 'A'))) else {
                let name = module_name(place, spec, Prefixes::ALL[0]);
                if place.layer.is_some() && config.adapts(&name) {
                    return Err(misfit(format!("it has nothing for this model's {name}")));
                }
                continue;
            };
            let (rank, scale) = config.rank_and_scale(&name).ok_or_else(|| {
                damaged(&shown, format!("{name} must have a rank of 1 to {MOST_RANK} and a finite alpha"))
            })?;
            let mut read = |factor, shape| {
                let key = key(&name, factor);
                matrix(
                    tensors.remove(&*key).ok_or_else(|| damaged(&shown, format!("it lacks {key}")))?,
                    shape,
                    &misfit,
                )
            };
            let (outputs, inputs) = place.part.sides(spec);
            let (a, b) = (read('A', [rank, inputs.unwrap_or(0)])?, read('B', [outputs, rank])?);
            let b = row_order(place, spec).flat_map(|row| &b[row * rank..][..rank]).copied().collect();
            modules.push(Module { name, place, rank, scale, a: a.into(), b });
        }
        // PEFT saves the frozen embedding and output matrix beside an adapter of either.
        let is_frozen = |name: &str, tensor: &StoredTensor| {
            name.ends_with(".base_layer.weight") && tensor.shape() == [spec.vocabulary, spec.hidden]
        };
        match tensors.into_iter().find(|(name, tensor)| !is_spare(name) && !is_frozen(name, tensor)) {
            Some((name, _)) if name.ends_with("lora_A.weight") || name.ends_with("base_layer.weight") => {
                Err(misfit(format!("this {} model has no place for its {}", spec.family, quoted(name))))
            }
            Some((name, _)) => {
                let why = format!("it has {}, and only updates of linear layers are supported", quoted(name));
                Err(unsupported(&what, why, MERGE_FIX))
            }
            None if modules.is_empty() => Err(misfit("it changes nothing in this model".into())),
            None => Ok(Self { config: config.keys, modules }),
        }
    }

    /// An adapter of every linear module in the layers of `base`, which changes nothing yet. It starts as
    /// PEFT's do, given `uniform` numbers between -1 and 1.
    pub fn new(
        checkpoint: &Checkpoint,
        base: &str,
        (rank, alpha): (usize, f64),
        mut uniform: impl FnMut() -> f32,
    ) -> Self {
        let spec = checkpoint.spec();
        let module = |place: Parameter| {
            let (outputs, inputs) = place.part.sides(spec);
            let inputs = inputs.unwrap_or(0);
            let a = (0..rank * inputs).map(|_| uniform() / (inputs as f32).sqrt()).collect();
            let (name, b) = (
                module_name(place, spec, checkpoint.module_prefixes()),
                Arc::from(vec![0.0; outputs * rank]),
            );
            Module { name, place, rank, scale: (alpha / rank as f64) as f32, a, b }
        };
        let modules: Vec<_> = layer_places(spec).map(module).collect();
        let targets: BTreeSet<_> =
            modules.iter().filter_map(|module| module.name.rsplit('.').next()).collect();
        let config = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("base_model_name_or_path", json!(base)),
            ("r", json!(rank)),
            ("lora_alpha", if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }),
            ("target_modules", json!(targets)),
            ("fan_in_fan_out", json!(spec.family == Family::Gpt2)),
        ];
        Self { config: config.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(), modules }
    }

    /// The contents of [`ADAPTER_FILES`]. `spec` is the one that it fits.
    pub fn files(&self, spec: &Spec) -> Result<[Vec<u8>; 2]> {
        let mut matrices = vec![];
        for Module { name, place, rank, a, b, .. } in &self.modules {
            let mut ordered = vec![0.0; b.len()];
            for (values, row) in b.chunks(*rank).zip(row_order(*place, spec)) {
                ordered[row * rank..][..*rank].copy_from_slice(values);
            }
            matrices.push((format!("{WRAPPER}{name}.lora_A.weight"), [*rank, a.len() / rank], a.to_vec()));
            matrices.push((format!("{WRAPPER}{name}.lora_B.weight"), [b.len() / rank, *rank], ordered));
        }
        let views = matrices.iter().map(|(name, shape, values)| {
            Ok((name, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values))?))
        });
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let weights =
            views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(notes)));
        let weights =
            weights.map_err(|error| Error::internal("cannot save the adapter", error.to_string()))?;
        Ok([weights, format!("{:#}\n", json!(self.config)).into()])
    }
}
