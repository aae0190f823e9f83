//! SmolVLM and Idefics3: SigLIP on square tiles, with a token's patches side by side.

use std::fmt::Write;

use serde_json::json;
use surefoot_core::Result;
use surefoot_images::Filter;

use super::{Kind, SIGLIP_NAMES, siglip_from_config, siglip_from_gguf};
use crate::config::Config;
use crate::vision::graph::Tensors;
use crate::vision::settings::{Folder, Keys};
use crate::vision::spec::{Projector, VisionSpec};
use crate::vision::tiling::{Resizing, Tiling};

pub const KIND: Kind = Kind {
    model_types: &["idefics3", "smolvlm"],
    projector_type: "idefics3",
    architectures: &["llama"],
    prefixes: &["vision_model.", "connector."],
    renames: &[
        &[("vision_model.", "v."), ("connector.modality_projection.proj", "mm.model.fc")],
        SIGLIP_NAMES,
    ],
    from_folder,
    from_gguf,
    mark: "<image>",
    token: "<image>",
    expansion,
};

/// The published models cut an image into up to so many tiles along a side.
const TILES_ACROSS: usize = 4;

fn from_folder(folder: &mut Folder, _: &Tensors) -> Result<VisionSpec> {
    folder.vision.assume(json!({
        "image_size": 224, "patch_size": 32, "num_hidden_layers": 12, "num_attention_heads": 16,
        "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
    }));
    let side = folder.vision.required("image_size", Config::size)?;
    let longest_of = |key| folder.processor.object(key)?.size("longest_edge");
    if longest_of("max_image_size")?.is_some_and(|tile| tile != side) {
        return Err(folder.processor.refuse("max_image_size"));
    }
    let longest = longest_of("size")?.unwrap_or(side.saturating_mul(TILES_ACROSS));
    let splits = folder.processor.flag("do_image_splitting")? != Some(false);
    let processor = folder.processor(Resizing::Tiles { side, longest, splits }, Filter::Lanczos)?;
    let spec = siglip_from_config(&folder.vision, processor, Projector::Linear)?;
    Ok(VisionSpec { merge: folder.model.size("scale_factor")?.unwrap_or(2), ..spec })
}

fn from_gguf(keys: &Keys, _: &Tensors) -> Result<VisionSpec> {
    let side = keys.required("image_size")?;
    let longest = keys.size("preproc_image_size")?.unwrap_or(side.saturating_mul(TILES_ACROSS));
    siglip_from_gguf(
        keys,
        (Resizing::Tiles { side, longest, splits: true }, Filter::Lanczos),
        2,
        Projector::Linear,
    )
}

fn expansion(tokens: &str, tiling: &Tiling) -> String {
    const AROUND: &str = "<fake_token_around_image>";
    let (mut text, [columns, rows]) = (String::new(), tiling.grid().unwrap_or_default());
    for row in 1..=rows {
        (1..=columns).for_each(|column| _ = write!(text, "{AROUND}<row_{row}_col_{column}>{tokens}"));
        text += if row == rows { "\n\n" } else { "\n" };
    }
    format!("{text}{AROUND}<global-img>{tokens}{AROUND}")
}
