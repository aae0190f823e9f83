//! Gemma 4: an image keeps its shape within a budget of tokens, and the tower's layers are like the language model's.

use serde_json::json;
use surefoot_core::{NormKind, Result};
use surefoot_images::Filter;

use super::{Kind, siglip_from_config, siglip_from_gguf};
use crate::config::Config;
use crate::spec::Norm;
use crate::vision::graph::{POSITIONS, Tensors};
use crate::vision::settings::{Folder, Keys};
use crate::vision::spec::{
    Ahead, AxialRope, Block, Joining, PatchOrder, Positions, Processor, Projector, VisionSpec,
};
use crate::vision::tiling::Resizing;

pub const KIND: Kind = Kind {
    model_types: &["gemma4"],
    projector_type: "gemma4v",
    architectures: &["gemma4"],
    prefixes: &["vision_tower.", "embed_vision."],
    renames: &[&[
        ("embed_vision.embedding_projection", "mm.input_projection"),
        ("vision_tower.", "v."),
        ("patch_embedder.input_proj", "patch_embd"),
        ("patch_embedder.position_embedding_table", "position_embd.weight"),
        ("encoder.layers.", "blk."),
        ("input_layernorm", "ln1"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.", "."),
        (".linear.", "."),
    ]],
    from_folder,
    from_gguf,
    mark: "<|image|>",
    token: "<|image|>",
    expansion: |tokens, _| format!("<|image>{tokens}<image|>"),
};

const TOKENS: usize = 280;
const MERGE: usize = 3;
const ROPE_BASE: f32 = 100.0;

fn from_folder(folder: &mut Folder, tensors: &Tensors) -> Result<VisionSpec> {
    let vision = &mut folder.vision;
    vision.assume(json!({"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}));
    vision.assume(json!({
        "patch_size": 16, "num_hidden_layers": 16, "num_attention_heads": 12,
        "hidden_act": vision.get("hidden_activation"), "layer_norm_eps": vision.get("rms_norm_eps"),
    }));
    folder.processor.assume(json!({"do_normalize": false}));
    let tokens = folder.processor.size("max_soft_tokens")?.unwrap_or(TOKENS);
    let processor = folder.processor(Resizing::Budget(tokens), Filter::Bicubic)?;
    let text: Config = folder.model.object("text_config")?;
    let spec = VisionSpec {
        merge: folder.vision.size("pooling_kernel_size")?.unwrap_or(MERGE),
        patch_order: PatchOrder::Pixels,
        ..siglip_from_config(&folder.vision, processor, Projector::Linear)?
    };
    let sees_ahead = text.text("use_bidirectional_attention")? == Some("vision");
    let padding = text.size("pad_token_id")?.unwrap_or(0);
    finish(spec, tensors, folder.rope_base()?, (sees_ahead, padding as u32))
}

fn from_gguf(keys: &Keys, tensors: &Tensors) -> Result<VisionSpec> {
    let spec = siglip_from_gguf(keys, (Resizing::Budget(TOKENS), Filter::Bicubic), MERGE, Projector::Linear)?;
    // No key says so, but it holds for every published model.
    let sees_ahead = keys.model.spec().layer_embeddings.is_none();
    finish(spec, tensors, None, (sees_ahead, 0))
}

fn finish(
    spec: VisionSpec,
    tensors: &Tensors,
    base: Option<f32>,
    (sees_ahead, stand_in): (bool, u32),
) -> Result<VisionSpec> {
    // The model itself takes what the processor gives from between 0 and 1 to between -1 and 1.
    let Processor { mean, deviation, .. } = spec.processor;
    let mean = std::array::from_fn(|channel| mean[channel] + deviation[channel] / 2.0);
    let ahead = if sees_ahead { Ahead::WithWindow } else { Ahead::Never };
    Ok(VisionSpec {
        processor: Processor { mean, deviation: deviation.map(|it| it / 2.0), ..spec.processor },
        positions: Positions::Axes(tensors.side(POSITIONS, 1)?),
        rope: Some(AxialRope { base: base.unwrap_or(ROPE_BASE), has_separate_halves: true }),
        norm: Norm::new(NormKind::Rms, spec.norm.epsilon),
        block: Block::Gemma { is_clipped: tensors.has("v.blk.0.attn_q.input_min") },
        projector: Projector::ScaledMean { is_standardized: tensors.has("v.std_scale") },
        joining: Joining { ahead, rope_sections: None, stand_in },
        ..spec
    })
}
