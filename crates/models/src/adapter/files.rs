//! A new adapter, and the files that hold one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;
use surefoot_core::{Error, Format, Result};

use super::{Adapter, Module, WRAPPER, module_name};
use crate::order::row_order;
use crate::parameter::Parameter;
use crate::view::Factors;
use crate::{Checkpoint, Spec};

impl Adapter {
    /// An adapter of every linear module in the layers of `base`, which changes nothing yet. It starts as
    /// PEFT's do, given `uniform` numbers between -1 and 1.
    pub fn new(
        checkpoint: &Checkpoint,
        base: &str,
        (rank, alpha): (usize, f64),
        mut uniform: impl FnMut() -> f32,
    ) -> Result<Self> {
        let (layout, spec) = (&checkpoint.family().layout, checkpoint.spec());
        let module = |place: Parameter| {
            let (outputs, inputs) = place.sides(spec);
            let inputs = inputs.unwrap_or(0);
            let a = (0..rank * inputs).map(|_| uniform() / (inputs as f32).sqrt()).collect();
            let name = module_name(place, layout, checkpoint.module_prefixes());
            let b = Arc::from(vec![0.0; outputs * rank]);
            Module { name, place, factors: Factors { rank, scale: (alpha / rank as f64) as f32, a, b } }
        };
        let modules: Vec<_> = layout.linear_modules(spec)?.into_iter().map(module).collect();
        let targets: BTreeSet<_> =
            modules.iter().filter_map(|module| module.name.rsplit('.').next()).collect();
        let config = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("base_model_name_or_path", json!(base)),
            ("r", json!(rank)),
            ("lora_alpha", if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) }),
            ("target_modules", json!(targets)),
            ("fan_in_fan_out", json!(layout.transposed)),
        ];
        Ok(Self {
            config: config.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            modules,
            replaced: HashMap::new(),
            vocabulary: spec.vocabulary,
            tied: spec.tied,
            frozen: Arc::default(),
            warning: None,
        })
    }

    /// The contents of [`ADAPTER_FILES`](surefoot_files::ADAPTER_FILES). `spec` is the one that it fits.
    pub fn files(&self, spec: &Spec) -> Result<[Vec<u8>; 2]> {
        let mut matrices = vec![];
        for Module { name, place, factors: Factors { rank, a, b, .. } } in &self.modules {
            let mut ordered = vec![0.0; b.len()];
            for (values, row) in b.chunks(*rank).zip(row_order(*place, spec)) {
                ordered[row * rank..][..*rank].copy_from_slice(values);
            }
            for (factor, shape, values) in
                [('A', [*rank, a.len() / rank], &a[..]), ('B', [b.len() / rank, *rank], &ordered)]
            {
                let bytes = bytemuck::cast_slice::<_, u8>(values).to_vec();
                let name = format!("{WRAPPER}{name}.lora_{factor}.weight");
                matrices.push((name, Dtype::F32, shape.to_vec(), bytes));
            }
        }
        for tensor in &*self.frozen {
            let dtype = match tensor.format()? {
                Format::F16 => Dtype::F16,
                Format::BF16 => Dtype::BF16,
                _ => Dtype::F32,
            };
            let mut bytes = vec![0; tensor.bytes() as usize];
            tensor.read(0, &mut bytes)?;
            matrices.push((tensor.name().to_owned(), dtype, tensor.shape().to_vec(), bytes));
        }
        let views = matrices
            .iter()
            .map(|(name, dtype, shape, bytes)| Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?)));
        let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let weights =
            views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(notes)));
        let weights =
            weights.map_err(|error| Error::internal("cannot save the adapter", error.to_string()))?;
        Ok([weights, format!("{:#}\n", json!(self.config)).into()])
    }
}
