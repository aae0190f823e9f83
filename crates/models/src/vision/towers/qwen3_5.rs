//! Qwen 3.5: an image keeps its size, its patches have rope, and its tokens have a position on each of three axes.

use serde_json::json;
use surefoot_core::Result;
use surefoot_images::Filter;

use super::{Kind, siglip_from_config, siglip_from_gguf};
use crate::config::Config;
use crate::gguf_keys::ROPE_SECTIONS;
use crate::vision::graph::{POSITIONS, Tensors};
use crate::vision::settings::{Folder, Keys};
use crate::vision::spec::{AxialRope, Joining, PatchOrder, Positions, Projector, VisionSpec};
use crate::vision::tiling::Resizing;

pub const KIND: Kind = Kind {
    model_types: &["qwen3_5", "qwen3_5_moe"],
    projector_type: "qwen3vl_merger",
    architectures: &["qwen35", "qwen35moe"],
    prefixes: &["visual."],
    renames: &[&[
        ("visual.merger.norm", "v.post_ln"),
        ("visual.merger.linear_fc1", "mm.0"),
        ("visual.merger.linear_fc2", "mm.2"),
        ("visual.patch_embed.proj", "v.patch_embd"),
        ("visual.pos_embed", "v.position_embd"),
        ("visual.blocks", "v.blk"),
        (".norm", ".ln"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("mlp.linear_fc1", "ffn_up"),
        ("mlp.linear_fc2", "ffn_down"),
    ]],
    from_folder,
    from_gguf,
    mark: "<|image_pad|>",
    token: "<|image_pad|>",
    expansion: |tokens, _| tokens.to_owned(),
};

/// Those of the published models.
const LEAST_TOKENS: usize = 64;
const MOST_TOKENS: usize = 16_384;
const MERGE: usize = 2;
const SECTIONS: [usize; 3] = [11, 11, 10];
const ROPE_BASE: f32 = 1e4;

fn from_folder(folder: &mut Folder, tensors: &Tensors) -> Result<VisionSpec> {
    let vision = &mut folder.vision;
    let (layers, heads) = (vision.size("depth")?.unwrap_or(27), vision.size("num_heads")?.unwrap_or(16));
    vision.assume(json!({
        "patch_size": 16, "num_hidden_layers": layers, "num_attention_heads": heads, "layer_norm_eps": 1e-6,
        "hidden_act": "gelu_pytorch_tanh",
    }));
    let (settings, size) = (&folder.processor, folder.processor.object("size")?);
    let least = settings.size("min_pixels")?.or(size.size("shortest_edge")?);
    let most = settings.size("max_pixels")?.or(size.size("longest_edge")?);
    let merge = folder.vision.size("spatial_merge_size")?.unwrap_or(MERGE);
    let resizing = area([least, most], [folder.vision.required("patch_size", Config::size)?, merge]);
    let spec = siglip_from_config(
        &folder.vision,
        folder.processor(resizing, Filter::Bicubic)?,
        Projector::TwoLayers,
    )?;
    let sections = folder.model.object("text_config")?.rope_parameters()?.sizes("mrope_section")?;
    finish(VisionSpec { merge, ..spec }, tensors, folder.rope_base()?, sections)
}

fn from_gguf(keys: &Keys, tensors: &Tensors) -> Result<VisionSpec> {
    let merge = keys.size("spatial_merge_size")?.unwrap_or(MERGE);
    let pixels = [keys.size("image_min_pixels")?, keys.size("image_max_pixels")?];
    let resizing = area(pixels, [keys.required("patch_size")?, merge]);
    let spec = siglip_from_gguf(keys, (resizing, Filter::Bicubic), merge, Projector::TwoLayers)?;
    finish(spec, tensors, None, keys.of_model(ROPE_SECTIONS)?)
}

/// From the least and the most pixels, where those are given.
fn area([least, most]: [Option<usize>; 2], [patch, merge]: [usize; 2]) -> Resizing {
    let pixels = |tokens: usize| patch.saturating_mul(merge).saturating_pow(2).saturating_mul(tokens);
    Resizing::Area { least: least.unwrap_or(pixels(LEAST_TOKENS)), most: most.unwrap_or(pixels(MOST_TOKENS)) }
}

fn finish(
    spec: VisionSpec,
    tensors: &Tensors,
    base: Option<f32>,
    sections: Option<Vec<usize>>,
) -> Result<VisionSpec> {
    let sections = sections.and_then(|it| it.first_chunk().copied()).unwrap_or(SECTIONS);
    Ok(VisionSpec {
        patch_order: PatchOrder::TwoFrames,
        positions: Positions::Stretched(tensors.side(POSITIONS, 0)?.isqrt()),
        rope: Some(AxialRope { base: base.unwrap_or(ROPE_BASE), has_separate_halves: false }),
        joining: Joining { rope_sections: Some(sections), ..Joining::default() },
        ..spec
    })
}
