//! Which format each matrix of a quantized model gets.

use std::fmt;
use std::str::FromStr;

use surefoot_core::{Error, ErrorKind, Format};

/// A mix of formats, as in llama.cpp's files of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are the names that the field uses")]
pub enum Recipe {
    /// F32 throughout.
    F32,
    /// F16 throughout.
    F16,
    /// BF16 throughout.
    BF16,
    /// Q8_0 throughout.
    Q8_0,
    /// Q4_0, with a Q6_K output matrix.
    Q4_0,
    /// Q4_K, with Q6_K for the output matrix and half of the value and down projections.
    Q4_K_M,
    /// Q5_K, with Q6_K for the output matrix and half of the value and down projections.
    Q5_K_M,
    /// Q6_K throughout.
    Q6_K,
}

/// What a [`Recipe`] needs to know of the whole model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outline {
    /// How many layers it has.
    pub layers: usize,
    /// Whether the token embedding is also the output matrix.
    pub tied: bool,
    /// Whether it has fewer key heads than query heads.
    pub grouped: bool,
    /// How many experts a layer has, or 0.
    pub experts: usize,
}

/// The depth of the 70B models, whose value projections are so small that a fifth bit is nearly free.
const LAYERS_OF_70B: usize = 80;
/// Beside Mixtral's few large experts, attention is so small that more bits are nearly free there.
const EXPERTS_OF_MIXTRAL: usize = 8;
/// Small matrices that rounding would harm: the positions, the routers and the convolutions.
const ALWAYS_F32: [&str; 4] = ["position_embd", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d"];
/// Parts of the names of others, which llama-quantize does not round to blocks either.
const NEVER_BLOCKS: [&str; 3] = [".indexer.", "per_layer_model_proj", "_ctrl_"];

impl Recipe {
    /// Every recipe.
    pub const ALL: [Self; 8] =
        [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0, Self::Q4_K_M, Self::Q5_K_M, Self::Q6_K];

    /// Name, main format, GGUF's `general.file_type`.
    const fn facts(self) -> (&'static str, Format, u32) {
        match self {
            Self::F32 => ("f32", Format::F32, 0),
            Self::F16 => ("f16", Format::F16, 1),
            Self::BF16 => ("bf16", Format::BF16, 32),
            Self::Q8_0 => ("q8_0", Format::Q8_0, 7),
            Self::Q4_0 => ("q4_0", Format::Q4_0, 2),
            Self::Q4_K_M => ("q4_k_m", Format::Q4_K, 15),
            Self::Q5_K_M => ("q5_k_m", Format::Q5_K, 17),
            Self::Q6_K => ("q6_k", Format::Q6_K, 18),
        }
    }

    /// The name in lower case, such as `q4_k_m`.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The value of `general.file_type` in a GGUF file of this kind.
    #[doc(hidden)]
    pub const fn file_type(self) -> u32 {
        self.facts().2
    }

    /// The format of the matrix that GGUF calls `name` (such as `blk.3.attn_v.weight`), whose rows hold
    /// `cols` values. Rows that are not whole blocks get the next finer format that divides them.
    #[doc(hidden)]
    pub fn format(self, name: &str, cols: usize, model: Outline) -> Format {
        let wanted = self.wanted(name.strip_suffix(".weight").unwrap_or(name), model);
        let narrow = match wanted {
            Format::Q4_K => Format::Q5_0,
            Format::Q5_K => Format::Q5_1,
            Format::Q6_K => Format::Q8_0,
            other => other,
        };
        [wanted, narrow].into_iter().find(|f| cols.is_multiple_of(f.block_len())).unwrap_or(Format::F16)
    }

    fn wanted(self, name: &str, model: Outline) -> Format {
        let main = self.facts().1;
        if name.rsplit('.').next().is_some_and(|part| ALWAYS_F32.contains(&part)) {
            return Format::F32;
        }
        if main.block_len() > 1 && NEVER_BLOCKS.iter().any(|part| name.contains(part)) {
            return Format::BF16;
        }
        if matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::Q8_0) {
            return main;
        }
        if name == "output" || name == "token_embd" && model.tied {
            return Format::Q6_K;
        }
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let Some((Ok(layer), part)) = in_layer.map(|(layer, part)| (layer.parse(), part)) else {
            return main;
        };
        match (self, part) {
            (_, "attn_k" | "attn_v" | "attn_qkv") if model.experts == EXPERTS_OF_MIXTRAL => Format::Q8_0,
            (Self::Q4_K_M, "attn_output") if model.experts == EXPERTS_OF_MIXTRAL => Format::Q5_K,
            (
                Self::Q4_K_M | Self::Q5_K_M,
                "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps" | "ffn_down_shexp",
            ) if is_favoured(layer, model.layers) => Format::Q6_K,
            (Self::Q4_K_M, "attn_v") if model.layers == LAYERS_OF_70B && model.grouped => Format::Q5_K,
            _ => main,
        }
    }
}

/// The first and last eighths of the layers, and every third one between them.
fn is_favoured(layer: usize, layers: usize) -> bool {
    let middle = layers / 8..layers - layers.div_ceil(8);
    !middle.contains(&layer) || (layer - middle.start) % 3 == 2
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Recipe {
    type Err = Error;

    /// Takes a name in either case.
    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|recipe| recipe.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::new(
                ErrorKind::Usage,
                format!("cannot quantize to {name:?}"),
                "Surefoot does not write that format",
                format!("Use one of {}.", Self::ALL.map(Self::name).join(", ")),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMOL: Outline = Outline { layers: 30, tied: true, grouped: true, experts: 0 };

    #[test]
    fn names_parse_in_either_case_and_others_are_refused() {
        for recipe in Recipe::ALL {
            assert_eq!(recipe.to_string().to_uppercase().parse(), Ok(recipe));
        }
        let error = "q3_k_m".parse::<Recipe>().unwrap_err().to_string();
        assert!(error.contains("q3_k_m") && error.contains("q4_k_m"), "{error}");
    }

    #[test]
    fn the_favoured_layers_are_those_of_llama_quantize() {
        let format = |layer| Recipe::Q4_K_M.format(&format!("blk.{layer}.ffn_down.weight"), 1536, SMOL);
        let favoured: Vec<_> = (0..30).filter(|&layer| format(layer) == Format::Q6_K).collect();
        assert_eq!(favoured, [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29]);
    }

    #[test]
    fn formats_follow_the_role_and_the_row_length() {
        let large = Outline { layers: 80, tied: false, grouped: true, experts: 0 };
        let [mixtral, qwen] = [8, 256].map(|experts| Outline { layers: 32, experts, ..large });
        for (recipe, name, cols, model, format) in [
            (Recipe::Q4_K_M, "blk.0.ffn_down_exps.weight", 512, qwen, Format::Q6_K),
            (Recipe::Q4_K_M, "blk.4.ffn_down_shexp.weight", 512, qwen, Format::Q4_K),
            (Recipe::Q4_K_M, "blk.0.attn_k.weight", 2048, qwen, Format::Q4_K),
            (Recipe::Q4_K_M, "blk.0.ffn_gate_inp.weight", 2048, qwen, Format::F32),
            (Recipe::Q8_0, "blk.3.indexer.k_proj.weight", 2048, qwen, Format::BF16),
            (Recipe::F16, "blk.6.loop_q_ctrl_down.weight", 4608, qwen, Format::F16),
            (Recipe::F16, "blk.0.ssm_conv1d.weight", 4, qwen, Format::F32),
            (Recipe::Q4_0, "blk.4.attn_k.weight", 4096, mixtral, Format::Q8_0),
            (Recipe::Q4_K_M, "blk.4.attn_output.weight", 4096, mixtral, Format::Q5_K),
            (Recipe::Q4_K_M, "token_embd.weight", 576, SMOL, Format::Q8_0),
            (Recipe::Q4_K_M, "blk.0.attn_q.weight", 576, SMOL, Format::Q5_0),
            (Recipe::Q5_K_M, "blk.3.attn_v.weight", 576, SMOL, Format::Q5_1),
            (Recipe::Q5_K_M, "blk.2.attn_qkv.weight", 768, SMOL, Format::Q6_K),
            (Recipe::Q4_0, "token_embd.weight", 768, SMOL, Format::Q6_K),
            (Recipe::Q4_0, "blk.0.ffn_down.weight", 48, SMOL, Format::F16),
            (Recipe::Q8_0, "position_embd.weight", 768, SMOL, Format::F32),
            (Recipe::BF16, "output.weight", 8192, large, Format::BF16),
            (Recipe::Q4_K_M, "token_embd.weight", 8192, large, Format::Q4_K),
            (Recipe::Q4_K_M, "output.weight", 8192, large, Format::Q6_K),
            (Recipe::Q4_K_M, "blk.10.attn_v.weight", 8192, large, Format::Q5_K),
        ] {
            assert_eq!(recipe.format(name, cols, model), format, "{recipe} {name}");
        }
    }
}
