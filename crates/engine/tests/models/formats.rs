//! Every storage format: its blocks against PyPI's `gguf`, and whole models made of it.

use std::collections::BTreeSet;

use surefoot_core::Format;
use surefoot_models::Recipe;

use crate::editable::{GgufFile, Tensor};
use crate::fixture::Fixture;
use crate::logits::{Model, assert_within};

fn block_formats() -> impl Iterator<Item = Format> {
    Format::ALL.into_iter().filter(|format| !format.is_float())
}

fn formats_of(model: &Model) -> BTreeSet<Format> {
    model.0.weights().iter().map(|weight| weight.format).collect()
}

fn dequantized(mut file: GgufFile) -> GgufFile {
    file.tensors.values_mut().for_each(|tensor| *tensor = Tensor::of(&tensor.shape, &tensor.values()));
    file
}

#[test]
fn random_blocks_decode_to_the_values_that_gguf_gives() {
    let tensors = GgufFile::read(&Fixture("").gguf_path()).tensors;
    for format in Format::ALL {
        let (blocks, expected) = (&tensors[format.name()], &tensors[&format!("{format}.values")]);
        assert_eq!(blocks.code, format.ggml_type());
        assert_eq!(blocks.values(), expected.values(), "{format}");
    }
}

#[test]
fn a_model_that_mixes_every_block_format() {
    let fixture = Fixture("blocks");
    let model = Model::of(&fixture.gguf());
    assert_eq!(formats_of(&model), block_formats().chain([Format::F32]).collect());
    model.assert_gives_everywhere("all block formats", &fixture.expected("logits"));
}

/// The mixed model has a matrix in each format. Here every matrix, the embedding too, is dealt from
/// the blocks of one of them, each in an order of its own.
#[test]
fn a_model_wholly_in_each_block_format() {
    let mixed = GgufFile::read(&Fixture("blocks").gguf_path());
    for format in block_formats() {
        let candidates = mixed.tensors.values().filter(|tensor| tensor.code == format.ggml_type());
        let source = candidates.max_by_key(|tensor| tensor.bytes.len()).unwrap();
        let blocks: Vec<_> = source.bytes.chunks(format.block_bytes()).collect();
        let mut file = mixed.clone();
        for (number, tensor) in file.tensors.values_mut().filter(|tensor| tensor.shape.len() == 2).enumerate()
        {
            let count = tensor.shape.iter().product::<usize>() / format.block_len();
            let dealt = (0..count).map(|i| blocks[(i * (2 * number + 1) + 17 * number) % blocks.len()]);
            (tensor.code, tensor.bytes) = (source.code, dealt.flatten().copied().collect());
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
