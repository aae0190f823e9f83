use std::fs;
use std::path::Path;

use serde_json::{Map, json};
use tempfile::TempDir;

use crate::{Finish, surefoot, tiny};

const WIDTH: usize = 256;
/// More than the tokenizer has, and enough that the embedding is converted in several pieces.
const VOCABULARY: usize = 4200;

/// A random Llama of one layer whose rows are whole K blocks, with a tokenizer that GGUF can hold.
fn model() -> TempDir {
    let layer = |module: &str| format!("layers.0.{module}");
    let square = ["q", "k", "v", "o"].map(|part| layer(&format!("self_attn.{part}_proj")));
    let square =
        square.into_iter().chain(["gate", "up", "down"].map(|part| layer(&format!("mlp.{part}_proj"))));
    let norms = [layer("input_layernorm"), layer("post_attention_layernorm"), "norm".into()];
    let tensors = (square.map(|name| (name, vec![WIDTH, WIDTH])))
        .chain(norms.map(|name| (name, vec![WIDTH])))
        .chain([("embed_tokens".into(), vec![VOCABULARY, WIDTH])]);

    let (mut header, mut data, mut state) = (Map::new(), vec![], 1u32);
    for (name, shape) in tensors {
        let (start, spread) = (data.len(), if shape.len() == 1 { 2.0 } else { 0.11 });
        for _ in 0..shape.iter().product() {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            data.extend((spread * (state as f32 / 2f32.powi(31) - 1.0)).to_le_bytes());
        }
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("model.{name}.weight"), entry);
    }
    let header = serde_json::to_vec(&header).unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 4, "tie_word_embeddings": true,
    });
    let template =
        json!({"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"});
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in [
        ("model.safetensors", [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()),
        ("config.json", config.to_string().into()),
        ("tokenizer_config.json", template.to_string().into()),
        ("tokenizer.json", fs::read("../text/testdata/tokenizers/smollm/tokenizer.json").unwrap()),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

fn quantize(model: &Path, to: &str, output: &Path) -> std::process::Command {
    surefoot("quantize", model, &["--to", to, "--output", output.to_str().unwrap()])
}

fn logits(model: &Path, arguments: &[&str]) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("logits.npy");
    let tokens = ["--tokens", "3,60,17,9,41,8", "--output", file.to_str().unwrap()];
    surefoot("logits", model, &tokens).args(arguments).finish().succeeds();
    fs::read(file).unwrap()[128..].as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

#[test]
fn each_kind_holds_the_weights_that_quantizing_at_load_gives() {
    let model = model();
    let (file, original) = (model.path().join("out.gguf"), logits(model.path(), &[]));
    // Each with a few times the mean error that its rounding causes in logits with a spread of 1.2.
    for (to, formats, error) in [
        ("f16", &["f32", "f16"][..], 0.003),
        ("bf16", &["f32", "bf16"], 0.02),
        ("q8_0", &["f32", "q8_0"], 0.05),
        ("q6_k", &["f32", "q6_k"], 0.1),
        ("q5_k_m", &["f32", "q5_k", "q6_k"], 0.2),
        ("q4_k_m", &["f32", "q4_k", "q6_k"], 0.4),
        ("q4_0", &["f32", "q4_0", "q6_k"], 0.4),
    ] {
        let report = quantize(model.path(), to, &file).arg("--json").finish().json();
        let listed: Vec<_> = report["formats"].as_array().unwrap().iter().map(|it| &it["format"]).collect();
        assert_eq!(listed, formats);
        assert_eq!(
            (&report["bytes"], &report["warnings"]),
            (&json!(file.metadata().unwrap().len()), &json!([]))
        );
        let written = logits(&file, &[]);
        let [loss, gap] =
            [&original, &logits(model.path(), &["--quant", to])].map(|it| distance(&written, it));
        assert!(
            loss < error && gap < error / 10.0,
            "{to} is {loss} from the original and {gap} from --quant"
        );
    }
}

/// `--quant` leaves per-layer embeddings in their file, and `quantize` rounds them. These are ±127/1024, which Q8_0 keeps.
fn gemma4_with_a_round_table() -> TempDir {
    let (fixture, folder) = (tiny::fixture("gemma4"), tempfile::tempdir().unwrap());
    let mut file = fs::read(fixture.join("model.safetensors")).unwrap();
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    let (start, end) = header.info("model.embed_tokens_per_layer.weight").unwrap().data_offsets;
    for half in file[8 + header_bytes..][start..end].as_chunks_mut().0 {
        *half = (u16::from_le_bytes(*half) & 0x8000 | 0x2ff0).to_le_bytes();
    }
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::copy(fixture.join("config.json"), folder.path().join("config.json")).unwrap();
    folder
}

#[test]
fn so_do_the_files_of_hybrids_and_of_mixtures_from_either_kind_of_source() {
    let (folder, gemma4) = (tempfile::tempdir().unwrap(), gemma4_with_a_round_table());
    let file = folder.path().join("out.gguf");
    let from_gguf = ["qwen3_5", "qwen3_5_moe", "qwen4_moe", "gemma4_moe", "muse_glimmer"]
        .map(|name| (name, "model.gguf"));
    let from_folders = ["granitemoe", "gemma4", "gemma4_unified", "gpt_oss", "lfm2_moe", "inkling2_loop"]
        .map(|name| (name, ""));
    for (name, source) in from_gguf.into_iter().chain(from_folders) {
        let source =
            if name == "gemma4" { gemma4.path().to_owned() } else { tiny::fixture(name).join(source) };
        quantize(&source, "q8_0", &file).finish().succeeds();
        let written = logits(&file, &[]);
        let [loss, gap] =
            [&[][..], &["--quant", "q8_0"]].map(|flags| distance(&written, &logits(&source, flags)));
        assert!(gap < loss / 10.0, "{name} is {loss} from the original and {gap} from --quant");
    }
}

#[test]
fn the_file_is_the_same_on_any_threads_and_chats_as_the_original_does() {
    let model = model();
    let [one, three] = ["1", "3"].map(|threads| {
        let file = model.path().join(format!("{threads}.gguf"));
        quantize(model.path(), "q4_k_m", &file).args(["--threads", threads]).finish().succeeds();
        file
    });
    assert!(fs::read(&one).unwrap() == fs::read(three).unwrap());
    let [ours, theirs] = [&one, model.path()].map(|model| {
        surefoot("run", model, &["Héllo 123 🦀", "--max-tokens", "1", "--json"]).finish().json()
    });
    assert_eq!(ours["prompt_tokens"], theirs["prompt_tokens"]);
}

#[test]
fn a_vocabulary_under_any_name_that_loads_goes_into_the_file() {
    for (name, source, config) in [
        ("tiktoken.model", "folders/tiktoken.model", json!({})),
        (
            "tokenizer.4.0.0.json",
            "qwen2/tokenizer.json",
            json!({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}),
        ),
    ] {
        let model = model();
        let (folder, file) = (model.path(), model.path().join("out.gguf"));
        fs::remove_file(folder.join("tokenizer.json")).unwrap();
        fs::copy(Path::new("../text/testdata/tokenizers").join(source), folder.join(name)).unwrap();
        fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
        assert_eq!(
            quantize(folder, "f16", &file).arg("--json").finish().json()["warnings"],
            json!([]),
            "{name}"
        );
        // What transformers gives for both, as folders/expected.jsonl has it.
        let reply =
            surefoot("run", &file, &["Hello world", "--raw", "--max-tokens", "1", "--json"]).finish().json();
        assert_eq!(reply["prompt_tokens"], json!([295, 437]), "{name}");
    }
}

#[test]
fn whatever_makes_the_file_worse_than_its_name_is_told() {
    let folder = tempfile::tempdir().unwrap();
    for (model, words) in [
        ("blocks", "already quantized"),
        ("qwen3", "take more bits"),
        ("qwen3", "token ids but no text"),
        ("gemma3_multimodal", "llama.cpp will not compute this model exactly"),
    ] {
        let done =
            quantize(&tiny::fixture(model), "q4_k_m", &folder.path().join("out")).arg("--json").finish();
        assert!(done.err.contains(words), "{done:?}");
        assert!(done.json()["warnings"].to_string().contains(words));
    }
}

#[test]
fn a_refusal_leaves_the_model_and_the_old_output_as_they_were() {
    let (model, folder) = (model(), tempfile::tempdir().unwrap());
    let (weights, file) = (model.path().join("model.safetensors"), folder.path().join("out.gguf"));
    let mut bytes = fs::read(&weights).unwrap();
    quantize(model.path(), "q8_0", &weights).finish().fails(2, &["would replace"]);
    assert!(fs::read(&weights).unwrap() == bytes);

    quantize(model.path(), "f16", &file).finish().succeeds();
    let old = fs::read(&file).unwrap();
    quantize(&file, "q8_0", &file).finish().fails(2, &["would replace"]);
    quantize(model.path(), "q3_k_m", &file).finish().fails(2, &["q3_k_m", "q4_k_m"]);
    quantize(model.path(), "q8_0", &file).args(["--device", "cuda"]).finish().fails(3, &["only the CPU"]);
    quantize(tiny::model("qwen3").path(), "q8_0", &file).finish().fails(4, &["tokenizer", "--quant"]);
    for (value, words) in [(f32::NAN, "not finite"), (1e5, "bf16")] {
        *bytes.last_chunk_mut().unwrap() = value.to_le_bytes();
        fs::write(&weights, &bytes).unwrap();
        quantize(model.path(), "f16", &file).finish().fails(4, &["token_embd.weight", words]);
    }
    assert!(fs::read(&file).unwrap() == old);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
