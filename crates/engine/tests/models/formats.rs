//! Every storage format: its blocks against `gguf`, and whole models made of it.

use std::collections::BTreeSet;

use surefoot_core::Format;
use surefoot_files::gguf::Gguf;
use surefoot_models::Recipe;

use crate::editable::{GgufFile, Tensor};
use crate::fixture::Fixture;
use crate::logits::{Model, assert_within};

/// What `make_format_fixtures.py` wrote.
pub const FILES: Fixture = Fixture("../format_fixtures");

fn block_formats(formats: &[Format]) -> impl Iterator<Item = Format> {
    formats.iter().copied().filter(|format| format.is_in_gguf() && !format.is_float())
}

pub fn formats_of(model: &Model) -> BTreeSet<Format> {
    model.0.weights().iter().map(|weight| weight.format).collect()
}

/// Some blocks of a format, end to end.
pub struct Blocks(Format, Vec<u8>);

impl Blocks {
    /// A tensor of them, in an order that depends on its `number`.
    pub fn dealt(&self, shape: &[usize], number: usize) -> Tensor {
        let blocks: Vec<_> = self.1.chunks(self.0.block_bytes()).collect();
        let count = shape.iter().product::<usize>() / self.0.block_len();
        let dealt = (0..count).map(|i| blocks[(i * (2 * number + 1) + 17 * number) % blocks.len()]);
        Tensor { shape: shape.to_vec(), code: self.0.ggml_type(), bytes: dealt.flatten().copied().collect() }
    }
}

/// Blocks of random bytes, of those whose values happen to have about the spread of the fixtures' weights.
pub fn random_blocks(format: Format) -> Blocks {
    /// A prime, so that every order reaches them all.
    const COUNT: usize = 251;
    let (mut state, mut kept) = (0u64, vec![]);
    let (mut block, mut values) = (vec![0; format.block_bytes()], vec![0.0f32; format.block_len()]);
    while kept.len() < COUNT * block.len() {
        block.fill_with(|| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 56) as u8
        });
        // Its four scales would seldom all be small.
        if format == Format::NVFP4 {
            block[..4].iter_mut().for_each(|scale| *scale &= 0x1f);
        }
        format.decode(&block, &mut values).unwrap();
        let spread = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
        if (0.03..0.09).contains(&spread) {
            kept.extend(&block);
        }
    }
    Blocks(format, kept)
}

fn dequantized(mut file: GgufFile) -> GgufFile {
    file.tensors.values_mut().for_each(|tensor| *tensor = Tensor::of(&tensor.shape, &tensor.values()));
    file
}

#[test]
fn random_blocks_decode_to_the_values_that_gguf_gives() {
    let tensors = Gguf::open(&FILES.gguf_path()).unwrap().tensors;
    let named = |name: &str| tensors.iter().find(|tensor| tensor.name() == name).unwrap();
    for format in Format::ALL.into_iter().filter(|format| format.is_in_gguf()) {
        let (blocks, expected) = (named(format.name()), named(&format!("{format}.values")));
        assert_eq!(blocks.format(), Ok(format));
        assert_eq!(blocks.values().unwrap(), expected.values().unwrap(), "{format}");
    }
}

#[test]
fn a_model_that_mixes_every_basic_block_format() {
    let fixture = Fixture("blocks");
    let model = Model::of(&fixture.gguf());
    assert_eq!(formats_of(&model), block_formats(Format::BASIC).chain([Format::F32]).collect());
    model.assert_gives_everywhere("all block formats", &fixture.expected("logits"));
}

/// Every matrix, the embedding too, is dealt from blocks of one format, each in an order of its own.
#[test]
fn a_model_wholly_in_each_block_format() {
    let mixed = GgufFile::read(&Fixture("blocks").gguf_path());
    for format in block_formats(&Format::ALL) {
        let candidates = mixed.tensors.values().filter(|tensor| tensor.code == format.ggml_type());
        let blocks = match candidates.max_by_key(|tensor| tensor.bytes.len()) {
            Some(source) => Blocks(format, source.bytes.clone()),
            None => random_blocks(format),
        };
        let mut file = mixed.clone();
        for (number, tensor) in file.tensors.values_mut().filter(|tensor| tensor.shape.len() == 2).enumerate()
        {
            *tensor = blocks.dealt(&tensor.shape, number);
        }
        let model = Model::of(&file.open().unwrap());
        assert_eq!(formats_of(&model), [Format::F32, format].into());
        let expected = Model::of(&dequantized(file).open().unwrap()).reference();
        model.assert_gives_everywhere(format.name(), &expected);
    }
}

#[test]
fn every_recipe_applies_while_loading() {
    let fixture = Fixture("blocks");
    let checkpoint = dequantized(GgufFile::read(&fixture.gguf_path())).open().unwrap();
    // Beside each is a few times the divergence that its rounding causes in this model.
    for (recipe, format, loss) in [
        (Recipe::F16, Format::F16, 1e-5),
        (Recipe::BF16, Format::BF16, 1e-3),
        (Recipe::Q8_0, Format::Q8_0, 5e-3),
        (Recipe::Q6_K, Format::Q6_K, 0.05),
        (Recipe::Q5_K_M, Format::Q5_K, 0.15),
        (Recipe::Q4_K_M, Format::Q4_K, 0.5),
        (Recipe::Q4_0, Format::Q4_0, 0.5),
    ] {
        let model = Model::quantized(&checkpoint, Some(recipe));
        assert!(formats_of(&model).contains(&format), "{recipe}");
        let (label, rounded) = (format!("--quant {recipe}"), model.reference());
        assert_within(&format!("{label}, against the original"), &fixture.expected("logits"), &rounded, loss);
        model.assert_gives_everywhere(&label, &rounded);
    }
}

#[test]
fn fused_and_transposed_matrices_are_quantized_by_their_true_rows() {
    for fixture in ["gpt2", "phi3_longrope", "gemma3"].map(Fixture) {
        let [safetensors, gguf] =
            [fixture.safetensors(), fixture.gguf()].map(|model| Model::quantized(&model, Some(Recipe::Q8_0)));
        assert!(formats_of(&safetensors).contains(&Format::Q8_0));
        assert_eq!(safetensors.reference(), gguf.reference(), "{fixture:?}");
        assert_within(fixture.0, &fixture.expected("logits"), &safetensors.reference(), 0.01);
    }
}
