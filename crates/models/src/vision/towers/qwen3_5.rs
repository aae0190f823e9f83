//! Qwen 3.5: an image keeps its size, its patches have rope, and its tokens have a position on each of three axes.

use serde_json::json;
use surefoot_core::Result;
use surefoot_images::Filter;

use super::{Kind, siglip_from_config, siglip_from_gguf};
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
const LEAST_PIXELS: usize = 1 << 16;
const MOST_PIXELS: usize = 1 << 24;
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
    let least = settings.size("min_pixels")?.or(size.size("shortest_edge")?).unwrap_or(LEAST_PIXELS);
    let most = settings.size("max_pixels")?.or(size.size("longest_edge")?).unwrap_or(MOST_PIXELS);
    let processor = folder.processor(Resizing::Area { least, most }, Filter::Bicubic)?;
    let spec = siglip_from_config(&folder.vision, processor, Projector::TwoLayers)?;
    let sections = folder.model.object("text_config")?.rope_parameters()?.sizes("mrope_section")?;
    let merge = folder.vision.size("spatial_merge_size")?;
    finish(spec, tensors, (merge, folder.rope_base()?), sections)
}

fn from_gguf(keys: &Keys, tensors: &Tensors) -> Result<VisionSpec> {
    let least = keys.size("image_min_pixels")?.unwrap_or(LEAST_PIXELS);
    let most = keys.size("image_max_pixels")?.unwrap_or(MOST_PIXELS);
    let spec =
        siglip_from_gguf(keys, (Resizing::Area { least, most }, Filter::Bicubic), 2, Projector::TwoLayers)?;
    finish(spec, tensors, (keys.size("spatial_merge_size")?, None), keys.of_model(ROPE_SECTIONS)?)
}

fn finish(
    spec: VisionSpec,
    tensors: &Tensors,
    (merge, base): (Option<usize>, Option<f32>),
    sections: Option<Vec<usize>>,
) -> Result<VisionSpec> {
    let sections = sections.and_then(|it| it.first_chunk().copied()).unwrap_or(SECTIONS);
    Ok(VisionSpec {
        merge: merge.unwrap_or(2),
        patch_order: PatchOrder::TwoFrames,
        positions: Positions::Stretched(tensors.side(POSITIONS, 0)?.isqrt()),
        rope: Some(AxialRope { base: base.unwrap_or(ROPE_BASE), has_separate_halves: false }),
        joining: Joining { rope_sections: Some(sections), ..Joining::default() },
        ..spec
    })
}
