//! Transformers whose weights are given as tensors. They run through the same decoder as any other model.

mod config;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use surefoot_core::{Format, Graph, WeightInfo};
use surefoot_engine::TensorProgram;
use surefoot_files::Location;
use surefoot_models::{Checkpoint, Weights};

pub use self::config::{Form, TransformerConfig};
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};
use surefoot_tensor::{forward, serialize};

/// A decoder built from a [`TransformerConfig`] and tensors. Clones share it.
///
/// Its weights are repacked for its device through the host, which keeps a copy for [`weights`](Self::weights)
/// and for saving. Results are within the same bounds as those of a [`Model`](crate::Model).
#[derive(Clone)]
pub struct Transformer(Arc<Inner>);

struct Inner {
    config: TransformerConfig,
    device: Device,
    graph: Graph,
    stored: Weights,
    whole: TensorProgram,
    layers: Vec<TensorProgram>,
}

/// The contents of a transformers checkpoint's weights, and the type of its embedding.
fn checkpoint(config: &TransformerConfig, mut weights: BTreeMap<String, Tensor>) -> Result<(Vec<u8>, DType)> {
    let (needed, mut stored) = (config.form.family().needed(&config.spec()?)?, vec![]);
    let refuse = |kind, name: &str, expected: &str, actual: &str| {
        let fix = "TransformerConfig::weights lists the name and the shape of each.";
        Error::mismatch(kind, format!("cannot use the weight {name:?}"), expected, actual, fix)
    };
    for group in needed.chunk_by(|a, b| a.name.split('.').nth(1) == b.name.split('.').nth(1)) {
        let mut joined = BTreeMap::<&str, (bool, Vec<Tensor>)>::new();
        for weight in group {
            let (name, shape) = (&weight.name, format!("{:?}", weight.shape));
            let tensor =
                weights.remove(name).ok_or_else(|| refuse(ErrorKind::Model, name, &shape, "none"))?;
            if tensor.shape() != weight.shape {
                return Err(refuse(ErrorKind::Shape, name, &shape, &format!("{:?}", tensor.shape())));
            }
            if tensor.dtype() == DType::F64 {
                return Err(refuse(ErrorKind::DType, name, "f32, f16 or bf16", "f64"));
            }
            joined.entry(&weight.stored_as).or_insert((weight.transposed, vec![])).1.push(tensor);
        }
        for (name, (transposed, parts)) in joined {
            let whole = Tensor::concatenate(&Vec::from_iter(&parts), 0)?;
            stored.push((name, if transposed { whole.transpose(0, 1)? } else { whole }));
        }
    }
    if let Some((name, tensor)) = weights.pop_first() {
        return Err(refuse(ErrorKind::Model, &name, "no such weight", &format!("{:?}", tensor.shape())));
    }
    let embedding = stored.iter().find(|(name, _)| *name == needed[0].stored_as);
    Ok((
        serialize(stored.iter().map(|(name, tensor)| (name, tensor)))?,
        embedding.map_or(DType::F32, |it| it.1.dtype()),
    ))
}

impl Transformer {
    /// Builds one on `device` from exactly the weights that [`TransformerConfig::weights`] lists, which
    /// must be on that device.
    pub fn new(
        config: &TransformerConfig,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
        device: &Device,
    ) -> Result<Self> {
        let weights: BTreeMap<_, _> =
            weights.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
        weights
            .values()
            .try_for_each(|tensor| device.require_same(tensor.device(), "build a transformer"))?;
        let (bytes, _) = checkpoint(config, weights)?;
        Self::of(config.clone(), &Checkpoint::from_spec(config.form.family(), config.spec()?, bytes)?, device)
    }

    /// One with random F32 weights, of a size that keeps activations near 1.
    pub fn random(config: &TransformerConfig, seed: u64, device: &Device) -> Result<Self> {
        let draw = |(index, (name, shape)): (u64, (String, Vec<usize>))| {
            let noise = Tensor::random(&shape, seed.rotate_left(32) ^ index, DType::F32, device)?;
            let tensor = match shape[..] {
                [_, inputs] => noise.div((inputs as f64).sqrt())?,
                _ => noise.mul(0.1)?.add(if name.ends_with("bias") { 0.0 } else { 1.0 })?,
            };
            Ok((name, tensor))
        };
        Self::new(config, (0..).zip(config.weights()?).map(draw).collect::<Result<Vec<_>>>()?, device)
    }

    /// Opens a folder with config.json and safetensors, of a model that a [`TransformerConfig`] can describe.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let checkpoint = Checkpoint::open(&Location::Folder(folder.as_ref().to_owned()))?;
        let config = TransformerConfig::of(checkpoint.family(), checkpoint.spec()).ok_or_else(|| {
            let what = format!("cannot load {} as a Transformer", folder.as_ref().display());
            let family = checkpoint.family().name;
            let why = format!("this {family} model has settings beyond the Llama form and the classic one");
            Error::new(ErrorKind::Model, what, why, "Load it as a Model, whose forward gives logits too.")
        })?;
        Self::of(config, &checkpoint, device)
    }

    fn of(config: TransformerConfig, checkpoint: &Checkpoint, device: &Device) -> Result<Self> {
        let (backend, (graph, stored)) = (device.backend(), checkpoint.build(config.context, None)?);
        graph.check_on(backend.as_ref())?;
        let threads = surefoot_devices::default_threads();
        let buffers = surefoot_engine::upload(backend.as_ref(), &graph, &stored, threads, &|_, _| Ok(()))?;
        let by_name: BTreeMap<_, _> = graph.weights().iter().map(|info| &info.name).zip(&buffers).collect();
        let layer = |layer| {
            let graph = checkpoint.build_layer(config.context, layer)?;
            let weights = graph.weights().iter().map(|info| by_name[&info.name].clone()).collect();
            Ok(TensorProgram::new(Arc::clone(backend), graph, weights))
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let whole = TensorProgram::new(Arc::clone(backend), graph.clone(), buffers);
        Ok(Self(Arc::new(Inner { config, device: device.clone(), graph, stored, whole, layers })))
    }

    /// Its sizes.
    pub fn config(&self) -> &TransformerConfig {
        &self.0.config
    }

    /// The device that computes all of it.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Copies of its weights on its device, by name. Gains and biases are F32.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        let learnt = self.0.graph.weights().iter().enumerate().filter(|(_, info)| info.name != "rope");
        let read = |((name, shape), (index, info)): ((String, Vec<usize>), (usize, &WeightInfo))| {
            let mut bytes = vec![];
            self.0.stored.read(index, 0..info.rows, &mut bytes)?;
            let dtype = match info.format {
                Format::F16 => DType::F16,
                Format::BF16 => DType::BF16,
                _ => DType::F32,
            };
            Ok((name, Tensor::from_bytes(&bytes, &shape, dtype, self.device())?))
        };
        self.config().weights()?.into_iter().zip(learnt).map(read).collect()
    }

    /// Logits, as [`Model::forward`](crate::Model::forward) gives them.
    pub fn forward(&self, sequences: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        forward(&self.0.whole, self.device(), sequences)
    }

    /// One layer alone: attention and the feed-forward block, each with its norm and its residual.
    ///
    /// `input` is `[positions, hidden]` or a batch of those, and its positions count from 0.
    pub fn forward_layer(&self, layer: usize, input: &Tensor) -> Result<Tensor> {
        let (what, TransformerConfig { hidden, layers, .. }) = ("cannot run a layer", self.config());
        let program = self.0.layers.get(layer).ok_or_else(|| {
            let expected = format!("a layer below {layers}");
            Error::mismatch(ErrorKind::Model, what, expected, layer, "Layers count from 0.")
        })?;
        self.device().require_same(input.device(), "run a layer")?;
        let [positions, width] = input.last_sides("run a layer")?;
        if width != *hidden {
            let fix = "Give rows of the residual stream.";
            return Err(Error::mismatch(ErrorKind::Shape, what, format!("rows of {hidden}"), width, fix));
        }
        input.through(program, input.len() / width / positions.max(1), width)
    }

    /// Writes config.json and model.safetensors, which transformers and every Surefoot command open.
    ///
    /// The folder is made if need be. Weights that are there already are replaced, whole, only if their
    /// config.json is the very same. Any other model is left alone, with an error.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        use surefoot_files::safetensors::{INDEX_FILE, SINGLE_FILE};

        use surefoot_tensor::{io_error, replace_file};
        let (folder, (bytes, dtype)) = (folder.as_ref(), checkpoint(self.config(), self.weights()?)?);
        let (config, json) = (folder.join("config.json"), self.config().json(dtype));
        let index = folder.join(INDEX_FILE);
        let is_ours = std::fs::read(&config).is_ok_and(|old| old == json.as_bytes()) && !index.exists();
        if let Some(other) =
            [&config, &folder.join(SINGLE_FILE), &index].into_iter().find(|it| !is_ours && it.exists())
        {
            let what = format!("cannot save to {}", folder.display());
            let why = format!("{} is another model's", other.display());
            return Err(Error::new(ErrorKind::Io, what, why, "Choose another folder, or remove that model."));
        }
        std::fs::create_dir_all(folder).map_err(|error| io_error("make", folder, &error))?;
        // In this order, a save that was cut short can be repeated.
        replace_file(&config, json.as_bytes())?;
        replace_file(&folder.join(SINGLE_FILE), &bytes)
    }
}

impl fmt::Debug for Transformer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transformer").field("config", self.config()).field("device", self.device()).finish()
    }
}
