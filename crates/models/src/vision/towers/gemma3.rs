//! Gemma 3: SigLIP on one square, whose patches are averaged into tokens that all see each other.

use serde_json::json;
use surefoot_core::Result;
use surefoot_images::Filter;

use super::{Kind, SIGLIP_NAMES, siglip_from_config, siglip_from_gguf};
use crate::config::Config;
use crate::vision::graph::Tensors;
use crate::vision::settings::{Folder, Keys};
use crate::vision::spec::{Ahead, Joining, Projector, VisionSpec};
use crate::vision::tiling::Resizing;

pub const KIND: Kind = Kind {
    model_types: &["gemma3"],
    projector_type: "gemma3",
    architectures: &["gemma3"],
    prefixes: &["vision_tower.", "multi_modal_projector."],
    renames: &[
        &[
            ("vision_model.", ""),
            ("vision_tower.", "v."),
            ("multi_modal_projector.mm_", "mm."),
            ("projection_weight", "projection.weight"),
        ],
        SIGLIP_NAMES,
    ],
    from_folder,
    from_gguf,
    mark: "<start_of_image>",
    token: "<image_soft_token>",
    expansion: |tokens, _| format!("\n\n<start_of_image>{tokens}<end_of_image>\n\n"),
};

const JOINING: Joining = Joining { ahead: Ahead::Always, rope_sections: None, stand_in: 0 };

fn from_folder(folder: &mut Folder, _: &Tensors) -> Result<VisionSpec> {
    folder.vision.assume(json!({
        "image_size": 224, "patch_size": 16, "num_hidden_layers": 12, "num_attention_heads": 12,
        "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
    }));
    folder.processor.refuse_flags(&["do_pan_and_scan"])?;
    let side = folder.vision.required("image_size", Config::size)?;
    let processor = folder.processor(Resizing::Square(side), Filter::Bilinear)?;
    let spec = siglip_from_config(&folder.vision, processor, Projector::NormedMean { gains_less_one: true })?;
    let across = folder.model.size("mm_tokens_per_image")?.unwrap_or(256).isqrt();
    Ok(VisionSpec { merge: side / spec.patch.max(1) / across.max(1), joining: JOINING, ..spec })
}

fn from_gguf(keys: &Keys, _: &Tensors) -> Result<VisionSpec> {
    let resizing = (Resizing::Square(keys.required("image_size")?), Filter::Bilinear);
    let spec = siglip_from_gguf(keys, resizing, 4, Projector::NormedMean { gains_less_one: false })?;
    Ok(VisionSpec { joining: JOINING, ..spec })
}
