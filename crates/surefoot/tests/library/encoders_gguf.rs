//! Encoders as GGUF: the files of llama.cpp's converter and of Ollama, and those that `quantize` writes.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use surefoot::tools::{self, Recipe};
use surefoot::{Embedder, Reranker};
use surefoot_files::gguf::writer::{self, Entry};
use surefoot_files::gguf::{Gguf, Value};

use crate::embedding::{assert_near, cutting, distance, expected, path, texts};
use crate::embedding_files::{Files, adapted, folder};
use crate::encoders::{
    EMBEDDERS, RERANKERS, assert_embeds, assert_ranks, largest_error, ranks, wanted, wanted_ranks, whole,
};

fn converted(name: &str) -> PathBuf {
    path(&format!("../encoders/{name}.gguf"))
}

/// The file that `quantize` writes, and its warnings.
fn written(model: &Path, lora: Option<&Path>, recipe: Recipe) -> surefoot::Result<(Vec<u8>, String)> {
    let output = tempfile::tempdir().unwrap().path().join("model.gguf");
    let (quantization, mut bytes) = (tools::quantization(model, lora, recipe, &output, &|_| ())?, vec![]);
    quantization.write(NonZeroUsize::MIN, |piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    })?;
    Ok((bytes, quantization.warnings().iter().map(|warning| warning.why()).collect()))
}

/// The same for one of the newer fixtures, in a folder that has the name by which Qwen3-Reranker is known.
fn exact(name: &str) -> surefoot::Result<(Vec<u8>, String)> {
    const FOLDER: &str = "Qwen3-Reranker";
    let files = whole(name).into_iter().map(|(name, bytes)| (format!("{FOLDER}/{name}"), bytes));
    written(&folder(&files.collect()).path().join(FOLDER), None, Recipe::F32)
}

fn one(bytes: Vec<u8>) -> Files {
    [("model.gguf".to_owned(), bytes)].into()
}

fn embedder(bytes: Vec<u8>) -> Embedder {
    Embedder::from_files(one(bytes)).device("cpu").load().unwrap()
}

fn reranker(bytes: Vec<u8>) -> Reranker {
    Reranker::from_files(one(bytes)).device("cpu").load().unwrap()
}

/// A converted file with other names for its keys and its tensors, and without those that get an empty one.
fn renamed(name: &str, rename: impl Fn(&str) -> String, architecture: &str) -> Vec<u8> {
    let mut file = Gguf::open(&converted(name)).unwrap();
    file.metadata.insert("general.architecture", architecture);
    let keys = Vec::from_iter(file.metadata.iter().map(|(key, value)| (rename(key), value)));
    let keys =
        Vec::from_iter(keys.iter().filter(|(key, _)| !key.is_empty()).map(|(key, value)| (&**key, *value)));
    let (mut entries, mut data) = (vec![], vec![]);
    for tensor in file.tensors.iter().filter(|tensor| !rename(tensor.name()).is_empty()) {
        let entry = Entry {
            name: rename(tensor.name()),
            shape: tensor.shape().to_vec(),
            format: tensor.format().unwrap(),
        };
        let mut bytes = vec![0; (entry.bytes() + entry.padding()) as usize];
        tensor.read(0, &mut bytes[..entry.bytes() as usize]).unwrap();
        data.extend(bytes);
        entries.push(entry);
    }
    [writer::header(&keys, &entries), data].concat()
}

#[test]
fn the_converters_files_give_the_same_results() {
    let ollama = |name: &str| {
        let name = name.replace("gemma-embedding.attention.causal", "").replace("gemma-embedding", "gemma3");
        name.replace("dense_2.", "dense.0.").replace("dense_3.", "dense.1.")
    };
    let [nomic, gemma] = ["nomic_original", "gemma"].map(|name| fs::read(converted(name)).unwrap());
    for (name, file) in
        [("nomic_original", nomic), ("gemma", gemma), ("gemma", renamed("gemma", ollama, "gemma3"))]
    {
        let model = Embedder::from_files(one(file)).device("cpu").max_tokens(100).load().unwrap();
        let mut unit: Vec<Vec<f32>> = wanted(name, "vectors");
        for vector in &mut unit {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
            vector.iter_mut().for_each(|value| *value /= length);
        }
        assert_eq!(model.warnings(), &[]);
        assert_near(model.embed(&texts(), &cutting()).unwrap().iter(), &unit, name);
    }
    for name in ["distilbert_rerank", "modernbert_rerank"] {
        let [logits, _] = ranks(&reranker(fs::read(converted(name)).unwrap()), &texts(), &cutting());
        assert!(largest_error(&logits, &wanted_ranks(name, "logits")) < 5e-3, "{name}: {logits:?}");
    }
    let name = "qwen3_original_rerank";
    assert_ranks(&reranker(fs::read(converted(name)).unwrap()), name, name);
}

#[test]
fn embedding_gemma_without_its_dense_modules_has_a_warning() {
    let bare = |name: &str| if name.contains("dense_") { String::new() } else { name.to_owned() };
    assert!(
        embedder(renamed("gemma", bare, "gemma-embedding")).warnings()[0].why().contains("no Dense modules")
    );
}

#[test]
fn a_written_file_has_the_converters_tensors_and_keys() {
    // Names and labels, two names for one thing, and limits that the converter makes up or leaves out.
    const OWN: [&str; 5] =
        ["general.", "tokenizer.ggml.pre", "layer_norm_rms", "output_labels", "nomic-bert.context"];
    for name in ["distilbert_rerank", "modernbert_rerank", "nomic_original", "gemma", "qwen3_original_rerank"]
    {
        let (ours, theirs) =
            (Gguf::from_bytes(name, exact(name).unwrap().0).unwrap(), Gguf::open(&converted(name)).unwrap());
        let tensors = |file: &Gguf| -> BTreeMap<_, _> {
            file.tensors.iter().map(|tensor| (tensor.name().to_owned(), tensor.values().unwrap())).collect()
        };
        let (own_tensors, their_tensors) = (tensors(&ours), tensors(&theirs));
        assert_eq!(Vec::from_iter(own_tensors.keys()), Vec::from_iter(their_tensors.keys()), "{name}");
        for (tensor, values) in &own_tensors {
            // The converter adds 1 to Gemma's gains in the source's F16.
            let bound = if name == "gemma" && tensor.ends_with("norm.weight") { 1e-3 } else { 0.0 };
            assert!(largest_error(values, &their_tensors[tensor]) <= bound, "{name}: {tensor}");
        }
        let is_same = |key: &str, value: &Value| ours.metadata.get(key) == Some(value);
        let differing =
            theirs.metadata.iter().filter(|(key, value)| !is_same(key, value)).map(|(key, _)| key);
        let differing = Vec::from_iter(differing.filter(|key| !OWN.iter().any(|own| key.contains(own))));
        // Gemma's scores are made again from its merges, in the same order.
        assert!(
            differing.iter().all(|key| name == "gemma" && key.ends_with("scores")),
            "{name}: {differing:?}"
        );
        assert!(is_same("general.architecture", theirs.metadata.get("general.architecture").unwrap()));
    }
}

#[test]
fn a_written_file_is_read_back_with_all_of_its_settings() {
    for name in EMBEDDERS.into_iter().chain(RERANKERS) {
        let beyond_llama_cpp = match name {
            "modernbert_biased_rerank" => {
                assert!(exact(name).unwrap_err().to_string().contains("ModernBERT with biases"));
                continue;
            }
            "mpnet" | "mpnet_rerank" => "no architecture for mpnet",
            "distilbert" | "modules_rerank" => "no place for the modules",
            "distilbert_rerank" => "takes tanh",
            "qwen3_chat" | "qwen3_rerank" => "template",
            _ => "",
        };
        let (bytes, warnings) = exact(name).unwrap();
        assert!(warnings.contains(beyond_llama_cpp), "{name}: {warnings}");
        assert_eq!(warnings.is_empty(), beyond_llama_cpp.is_empty(), "{name}: {warnings}");
        let again =
            written(&folder(&one(bytes.clone())).path().join("model.gguf"), None, Recipe::F32).unwrap().0;
        for bytes in [bytes, again] {
            match name.ends_with("rerank") {
                true => assert_ranks(&reranker(bytes), name, name),
                false => assert_embeds(&embedder(bytes), name, name),
            }
        }
    }
}

#[test]
fn the_older_families_are_written_too() {
    let write = |name| written(&path(name), None, Recipe::F32).unwrap().0;
    for name in ["bert_mean", "bert_dense", "roberta_max", "xlm_prompts", "qwen3_last"] {
        let vectors = embedder(write(name)).embed(&texts(), &cutting()).unwrap();
        assert_near(vectors.iter(), &expected::<Vec<_>>(name, "vectors"), name);
    }
    for name in ["bert_rerank", "xlm_rerank"] {
        let [_, scores] = ranks(&reranker(write(name)), &texts(), &cutting());
        assert!(largest_error(&scores, &expected::<Vec<_>>(name, "scores").concat()) < 5e-3, "{name}");
    }
}

#[test]
fn blocks_and_adapters_go_into_a_written_encoder() {
    let rounded = embedder(written(&path("bert_mean"), None, Recipe::Q8_0).unwrap().0);
    let exact: Vec<_> = expected("bert_mean", "vectors");
    for (got, wanted) in rounded.embed(&texts(), &cutting()).unwrap().iter().zip(&exact) {
        assert!((1e-4..0.04).contains(&distance(got, wanted)), "{}", distance(got, wanted));
    }
    let ([beside, alone], wanted) = adapted("bert", "/embedders/bert");
    let (beside, alone, adapter) = (folder(&beside), folder(&alone), path("../adapter_forms/bert"));
    for (model, lora) in [(beside.path(), None), (alone.path(), None), (&path("bert_mean"), Some(&*adapter))]
    {
        let merged = embedder(written(model, lora, Recipe::F32).unwrap().0);
        assert_near(merged.embed(&texts(), &cutting()).unwrap().iter(), &wanted, "merged");
    }
}
