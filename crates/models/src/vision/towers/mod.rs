//! The kinds of vision tower. Each has one file here, with its settings, its tensors' names and its marks.

mod gemma3;
mod gemma4;
mod qwen3_5;
mod smolvlm;

use surefoot_core::{Activation, NormKind, Result};
use surefoot_images::Filter;

use super::graph::Tensors;
use super::settings::{Folder, Keys};
use super::spec::{Block, Joining, PatchOrder, Positions, Processor, Projector, VisionSpec};
use super::tiling::{Resizing, Tiling};
use crate::checks::activation;
use crate::config::Config;
use crate::spec::Norm;

pub(super) const KINDS: [&Kind; 4] = [&qwen3_5::KIND, &gemma3::KIND, &gemma4::KIND, &smolvlm::KIND];

#[derive(Debug)]
pub(super) struct Kind {
    /// The values of `model_type` in config.json that have it.
    pub model_types: &'static [&'static str],
    /// Its `clip.projector_type` in an `mmproj` file.
    pub projector_type: &'static str,
    /// The GGUF architectures of the models that it belongs to.
    pub architectures: &'static [&'static str],
    /// What the names of its tensors start with in safetensors, after any `model.`.
    pub prefixes: &'static [&'static str],
    /// Pieces of those names, in the order in which they are replaced to give the names in an `mmproj` file.
    pub renames: &'static [&'static [(&'static str, &'static str)]],
    pub from_folder: fn(&mut Folder, &Tensors) -> Result<VisionSpec>,
    pub from_gguf: fn(&Keys, &Tensors) -> Result<VisionSpec>,
    /// What its chat template writes for an image.
    pub mark: &'static str,
    /// The token that stands for each of an image's embeddings.
    pub token: &'static str,
    /// What takes the mark's place, given the tokens of one tile.
    pub expansion: fn(&str, &Tiling) -> String,
}

const SIGLIP_NAMES: &[(&str, &str)] = &[
    ("embeddings.patch_embedding.", "patch_embd."),
    ("embeddings.position_embedding.", "position_embd."),
    ("encoder.layers.", "blk."),
    ("layer_norm", "ln"),
    ("self_attn.", "attn_"),
    ("_proj.", "."),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("post_layernorm", "post_ln"),
];

/// A tower with biases, layer norms and a fixed table of positions, with the sizes in `vision`.
fn siglip_from_config(vision: &Config, processor: Processor, projector: Projector) -> Result<VisionSpec> {
    let size = |key| vision.required(key, Config::size);
    Ok(VisionSpec {
        processor,
        patch: size("patch_size")?,
        merge: 1,
        patch_order: PatchOrder::Planes,
        positions: Positions::Fixed,
        rope: None,
        layers: size("num_hidden_layers")?,
        heads: size("num_attention_heads")?,
        norm: vision.norm(NormKind::Layer, "layer_norm_eps")?,
        activation: activation(vision.file, "hidden_act", vision.required("hidden_act", Config::text)?)?,
        block: Block::Plain,
        projector,
        joining: Joining::default(),
    })
}

/// The same from an `mmproj` file, in which a token is `merge` patches long unless it says otherwise.
fn siglip_from_gguf(
    keys: &Keys,
    (resizing, filter): (Resizing, Filter),
    merge: usize,
    projector: Projector,
) -> Result<VisionSpec> {
    Ok(VisionSpec {
        processor: keys.processor(resizing, filter)?,
        patch: keys.required("patch_size")?,
        merge: keys.size("projector.scale_factor")?.unwrap_or(merge),
        patch_order: PatchOrder::Planes,
        positions: Positions::Fixed,
        rope: None,
        layers: keys.required("block_count")?,
        heads: keys.required("attention.head_count")?,
        norm: Norm::new(NormKind::Layer, keys.epsilon()?),
        activation: Activation::GeluTanh,
        block: Block::Plain,
        projector,
        joining: Joining::default(),
    })
}
