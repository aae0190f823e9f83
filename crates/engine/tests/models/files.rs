//! Model folders and files as they turn up: damaged, incomplete, in parts, or with strays.

use std::fs::{self, File};
use std::path::Path;

use serde_json::json;
use surefoot_core::{ErrorKind, Role};
use surefoot_files::Location;
use surefoot_files::gguf::Gguf;
use surefoot_files::safetensors::{INDEX_FILE, SINGLE_FILE};
use surefoot_models::Checkpoint;

use crate::editable::{GgufFile, SafetensorsFile};
use crate::fixture::{Fixture, assert_refused, open};
use crate::logits::{BLOCK_BOUND, Model, mean_kl};

/// Sharded, split and untied.
const LLAMA: Fixture = Fixture("llama");
const SHARD: &str = "model-00002-of-00003.safetensors";
const PART: &str = "model-00002-of-00003.gguf";
/// In one file of each kind, and tied.
const QWEN: Fixture = Fixture("qwen3");

fn cut(path: &Path, len: u64) {
    File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

fn assert_same_model(result: surefoot_core::Result<Checkpoint>, fixture: Fixture) {
    let checkpoint = result.unwrap();
    assert_eq!(checkpoint.warnings(), []);
    Model::of(&checkpoint).assert_gives(fixture.0, &fixture.expected("logits"));
}

#[test]
fn a_pointer_or_a_page_in_place_of_weights_is_named() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n";
    for (text, words) in
        [(pointer, ["Git LFS", "git lfs pull"]), ("\n<!DOCTYPE html><html>", ["HTML", "Download"])]
    {
        for (fixture, file, named) in [
            (QWEN, SINGLE_FILE, ""),
            (QWEN, "model.gguf", "model.gguf"),
            (QWEN, "config.json", ""),
            (LLAMA, SHARD, ""),
            (LLAMA, INDEX_FILE, ""),
            (LLAMA, PART, "model-00001-of-00003.gguf"),
        ] {
            let copy = fixture.copy();
            fs::write(copy.path().join(file), text).unwrap();
            assert_refused(open(&copy.path().join(named)), &[words[0], words[1], file]);
        }
    }
}

#[test]
fn a_file_cut_at_any_offset_gives_both_sizes() {
    let copy = QWEN.copy();
    let (folder, gguf) =
        (Location::Folder(copy.path().into()), Location::Gguf(copy.path().join("model.gguf")));
    for (file, location) in [(SINGLE_FILE, folder), ("model.gguf", gguf)] {
        let whole = QWEN.bytes(file).len() as u64;
        // Every offset of the header, and a spread of those in the data.
        for len in (0..whole).rev().filter(|&len| len < 3000 || len % 997 == 0 || len == whole - 1) {
            cut(&copy.path().join(file), len);
            let expected =
                if len >= 3000 { format!("{whole} bytes") } else { "bytes are expected".to_owned() };
            assert_refused(
                Checkpoint::open(&location),
                &["cut short", file, &expected, &format!("has {len}.")],
            );
        }
    }
}

#[test]
fn a_file_cut_after_it_was_opened_is_an_error() {
    let copy = QWEN.copy();
    let Model(_, weights) = Model::of(&open(copy.path()).unwrap());
    cut(&copy.path().join(SINGLE_FILE), 3000);
    assert_refused(weights.read(0, 0..67, &mut vec![]), &["cut short", "has 3000"]);
}

#[test]
fn headers_alone_size_a_model_and_cannot_run_it() {
    let (fixture, copy) = (Fixture("llama_3"), Fixture("llama_3").copy());
    let gguf = fixture.bytes("model.gguf");
    let header = (0..).find(|&len| Gguf::header_is_whole(&gguf[..len]).unwrap()).unwrap();
    assert_refused(Gguf::header_is_whole(b"GGUF\x09\0\0\0"), &["version 9"]);
    cut(&copy.path().join("model.gguf"), header as u64);
    cut(&copy.path().join(SINGLE_FILE), 3000);
    for location in [Location::Folder(copy.path().into()), Location::Gguf(copy.path().join("model.gguf"))] {
        let Model(graph, weights) = Model::of(&Checkpoint::open_headers(&location).unwrap());
        assert_eq!(graph.weights(), Model::of(&fixture.safetensors()).0.weights());
        assert_refused(weights.read(0, 0..67, &mut vec![]), &["cut short"]);
    }
}

#[test]
fn model_safetensors_goes_before_the_index_and_shards_of_another_save() {
    let copy = QWEN.copy();
    for index in [LLAMA.bytes(INDEX_FILE), b"{".into()] {
        fs::write(copy.path().join(INDEX_FILE), index).unwrap();
        for name in ["", SINGLE_FILE] {
            assert_same_model(open(&copy.path().join(name)), QWEN);
        }
    }
    let copy = LLAMA.copy();
    for file in ["config.json", SINGLE_FILE] {
        fs::write(copy.path().join(file), QWEN.bytes(file)).unwrap();
    }
    let checkpoint = open(copy.path()).unwrap();
    assert!(checkpoint.warnings()[0].what().contains("shards"));
    Model::of(&checkpoint).assert_gives("beside shards", &QWEN.expected("logits"));
    fs::write(copy.path().join("config.json"), LLAMA.bytes("config.json")).unwrap();
    assert_same_model(open(&copy.path().join(SHARD)), LLAMA);
}

#[test]
fn the_weights_that_the_configuration_names_go_before_all_others() {
    let copy = LLAMA.copy();
    let name = |fixture: Fixture, name: &str| {
        let mut config = fixture.json("config");
        config["transformers_weights"] = name.into();
        fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
        open(copy.path())
    };
    fs::write(copy.path().join(SINGLE_FILE), Fixture("mistral").bytes(SINGLE_FILE)).unwrap();
    fs::create_dir(copy.path().join("best")).unwrap();
    fs::write(copy.path().join("best/ema.safetensors"), QWEN.bytes(SINGLE_FILE)).unwrap();
    assert_same_model(name(QWEN, "best/ema.safetensors"), QWEN);
    assert_same_model(name(LLAMA, INDEX_FILE), LLAMA);
    assert_refused(name(QWEN, "gone.safetensors"), &["gone.safetensors"]);
    for wrong in ["../model.safetensors", "/model.safetensors", "weights.bin"] {
        assert_refused(name(QWEN, wrong), &["transformers_weights", wrong]);
    }
}

#[test]
fn shards_load_under_a_variants_index_and_under_one_that_is_out_of_date() {
    let (copy, mut index) = (LLAMA.copy(), LLAMA.json("model.safetensors.index"));
    let places = index["weight_map"].as_object_mut().unwrap();
    places.remove("model.norm.weight").unwrap();
    places.extend(["model.embed_tokens.weight", "gone.weight"].map(|name| (name.into(), SHARD.into())));
    fs::remove_file(copy.path().join(INDEX_FILE)).unwrap();
    fs::write(copy.path().join("model.safetensors.index.fp32.json"), index.to_string()).unwrap();
    for name in ["", SHARD] {
        assert_same_model(open(&copy.path().join(name)), LLAMA);
    }
}

#[test]
fn weights_that_transformers_would_load_first_are_not_passed_over() {
    let copy = QWEN.copy();
    fs::rename(copy.path().join(SINGLE_FILE), copy.path().join("other.safetensors")).unwrap();
    for file in ["pytorch_model.bin", "shard-00001-model-00001-of-00001.safetensors"] {
        fs::write(copy.path().join(file), "").unwrap();
        assert_refused(open(copy.path()), &[file, "save_pretrained"]);
    }
}

#[test]
fn code_that_a_folder_brings_is_said_not_to_run() {
    let (copy, mut config) = (QWEN.copy(), QWEN.json("config"));
    config["auto_map"] = json!({"AutoModelForCausalLM": "modeling_mine.Mine"});
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    assert!(open(copy.path()).unwrap().warnings()[0].why().contains("auto_map"));
}

#[test]
fn shards_load_as_the_index_says_whatever_lies_beside_them() {
    let copy = LLAMA.copy();
    fs::write(copy.path().join("consolidated.safetensors"), Fixture("mistral").bytes(SINGLE_FILE)).unwrap();
    // A shard also holds, under a name that the index gives to another shard, the wrong numbers.
    let (first, index) = ("model-00001-of-00003.safetensors", LLAMA.json("model.safetensors.index"));
    assert_ne!(index["weight_map"]["model.norm.weight"], first);
    let shard =
        SafetensorsFile::parse(&LLAMA.bytes(first)).copy("model.embed_tokens.weight", "model.norm.weight");
    fs::write(copy.path().join(first), shard.bytes()).unwrap();
    assert_same_model(open(copy.path()), LLAMA);
    assert_same_model(open(&copy.path().join(SHARD)), LLAMA);
}

#[test]
fn a_missing_shard_tensor_or_index_is_named() {
    let copy = LLAMA.copy();
    let shard = SafetensorsFile::parse(&LLAMA.bytes(SHARD));
    let tensor = shard.header.keys().nth(2).unwrap().clone();
    fs::write(copy.path().join(SHARD), shard.without(&tensor).bytes()).unwrap();
    assert_refused(open(copy.path()), &[&tensor]);
    fs::remove_file(copy.path().join(SHARD)).unwrap();
    assert_refused(open(copy.path()), &[SHARD, "missing"]);
    fs::remove_file(copy.path().join(INDEX_FILE)).unwrap();
    assert_refused(open(copy.path()), &[INDEX_FILE]);
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let outer = QWEN.copy();
    let (folder, outside) = (outer.path().join("inner"), outer.path().join(SINGLE_FILE));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), QWEN.bytes("config.json")).unwrap();
    let names =
        ["../model.safetensors", "..\\model.safetensors", "C:model.safetensors", "..", ". ", "", "a\0"];
    for name in names.into_iter().chain(outside.to_str()) {
        fs::write(folder.join(INDEX_FILE), json!({"weight_map": {"model.norm.weight": name}}).to_string())
            .unwrap();
        assert_refused(open(&folder), &["not a file in the model's folder"]);
    }
}

#[test]
fn a_split_gguf_gives_the_logits_of_the_merged_file_from_any_part() {
    // llama-gguf-split leaves these keys in a file that it has merged.
    let merged = GgufFile::read(&LLAMA.gguf_path()).set("split.count", 0u16).set("split.no", 0u16);
    let expected = Model::of(&merged.open().unwrap()).reference();
    let parts = Gguf::open(&LLAMA.gguf_path()).unwrap().parts;
    assert_eq!(parts.len(), 3);
    for part in parts {
        assert_eq!(Model::of(&open(&part).unwrap()).reference(), expected);
        assert_eq!(Gguf::read_metadata(&part).unwrap().string("general.architecture"), Ok(Some("llama")));
    }
}

#[test]
fn a_missing_misplaced_or_renamed_part_is_named() {
    let copy = LLAMA.copy();
    let [first, second] = ["model-00001-of-00003.gguf", PART].map(|name| copy.path().join(name));
    fs::copy(&first, &second).unwrap();
    assert_refused(open(&first), &[PART, "different part numbers"]);
    fs::rename(&second, copy.path().join("renamed")).unwrap();
    assert_refused(open(&first), &[PART, "missing"]);
    assert_refused(open(&copy.path().join("renamed")), &["part 1 of 3", "NAME-00001-of-00003.gguf"]);
}

#[test]
fn a_file_is_read_whatever_it_is_called() {
    let copy = QWEN.copy();
    fs::rename(copy.path().join("model.gguf"), copy.path().join("sha256-0f")).unwrap();
    fs::rename(copy.path().join(SINGLE_FILE), copy.path().join("tuned.safetensors")).unwrap();
    for name in ["sha256-0f", "tuned.safetensors", ""] {
        assert_same_model(open(&copy.path().join(name)), QWEN);
    }
    fs::write(copy.path().join("base.safetensors"), QWEN.bytes(SINGLE_FILE)).unwrap();
    assert_refused(open(copy.path()), &["base.safetensors, tuned.safetensors"]);
}

#[test]
fn a_tied_embedding_is_one_weight_under_either_name_or_both() {
    let (embedding, output) = ("model.embed_tokens.weight", "lm_head.weight");
    let file = || SafetensorsFile::parse(&QWEN.bytes(SINGLE_FILE));
    for file in [file(), file().copy(embedding, output), file().copy(embedding, output).without(embedding)] {
        let checkpoint = Checkpoint::from_bytes(&QWEN.bytes("config.json"), file.bytes());
        let Model(graph, _) = Model::of(checkpoint.as_ref().unwrap());
        assert_eq!(graph.weights().iter().filter(|it| it.role == Role::Matrix && it.rows == 67).count(), 1);
        assert_same_model(checkpoint, QWEN);
    }
}

#[test]
fn two_matrices_that_differ_are_both_used_as_in_transformers_5() {
    let fixture = Fixture("mistral");
    let checkpoint = fixture.with_settings(json!({"tie_word_embeddings": true})).unwrap();
    assert!(checkpoint.warnings()[0].why().contains("they differ"));
    Model::of(&checkpoint).assert_gives("said to be tied", &fixture.expected("logits"));

    let tied = GgufFile::read(&fixture.gguf_path()).without("output.weight").open().unwrap();
    assert!(mean_kl(&fixture.expected("logits"), &Model::of(&tied).reference()) > BLOCK_BOUND);
}

#[test]
fn an_untied_model_needs_its_output_matrix() {
    assert_refused(QWEN.with_settings(json!({"tie_word_embeddings": false})), &["lm_head.weight"]);
}

#[test]
fn tensors_are_found_under_each_prefix_and_saved_constants_are_passed_over() {
    let rename = |fixture: Fixture, from: &str, to: &str| {
        SafetensorsFile::parse(&fixture.bytes(SINGLE_FILE)).renamed(|name| name.replace(from, to))
    };
    let (gpt2, gemma) = (Fixture("gpt2"), Fixture("gemma3_multimodal"));
    for (fixture, file) in [
        (gpt2, rename(gpt2, "transformer.", "").copy("ln_f.bias", "h.0.attn.bias")),
        (QWEN, rename(QWEN, "model.", "").copy("norm.weight", "layers.0.self_attn.rotary_emb.inv_freq")),
        (gemma, rename(gemma, "language_model.model.", "model.language_model.")),
    ] {
        assert_same_model(Checkpoint::from_bytes(&fixture.bytes("config.json"), file.bytes()), fixture);
    }
}

#[test]
fn weights_that_do_not_suit_the_configuration_are_named() {
    let with = |settings| QWEN.with_settings(settings);
    assert_refused(with(json!({"intermediate_size": 65})), &["gate_proj", "[64, 32]", "[65, 32]"]);
    assert_refused(with(json!({"num_hidden_layers": 3})), &["model.layers.2.input_layernorm.weight"]);
    assert!(with(json!({"num_hidden_layers": 1})).unwrap().warnings()[0].why().contains("model.layers.1."));

    let mut file = SafetensorsFile::parse(&QWEN.bytes(SINGLE_FILE));
    file.header["model.norm.weight"]["dtype"] = "I16".into();
    assert_refused(Checkpoint::from_bytes(&QWEN.bytes("config.json"), file.bytes()), &["I16", "bf16"]);
}

#[test]
fn pickles_and_adapters_are_refused_with_the_way_out() {
    let copy = QWEN.copy();
    fs::remove_file(copy.path().join("model.gguf")).unwrap();
    fs::write(copy.path().join(SINGLE_FILE), b"PK\x03\x04 a renamed pickle").unwrap();
    assert_refused(open(copy.path()), &["pickle", "save_pretrained"]);
    fs::rename(copy.path().join(SINGLE_FILE), copy.path().join("pytorch_model.bin")).unwrap();
    assert_refused(open(copy.path()), &["pytorch_model.bin", "pickle", "save_pretrained"]);

    fs::rename(copy.path().join("config.json"), copy.path().join("adapter_config.json")).unwrap();
    fs::write(copy.path().join("adapter_model.safetensors"), QWEN.bytes(SINGLE_FILE)).unwrap();
    assert_refused(open(copy.path()), &["an adapter"]);
}

#[test]
fn a_weight_reads_the_same_in_any_pieces() {
    for fixture in ["gpt2", "phi3_longrope"].map(Fixture) {
        let Model(graph, weights) = Model::of(&fixture.safetensors());
        let (mut whole, mut piece) = (vec![], vec![]);
        for (index, info) in graph.weights().iter().enumerate() {
            weights.read(index, 0..info.rows, &mut whole).unwrap();
            assert_eq!(whole.len() as u64, info.bytes());
            for (number, expected) in whole.chunks(7 * info.row_bytes()).enumerate() {
                weights.read(index, 7 * number..info.rows.min(7 * number + 7), &mut piece).unwrap();
                assert_eq!(piece, expected, "{}", info.name);
            }
            assert_eq!(
                weights.read(index, 0..info.rows + 1, &mut piece).unwrap_err().kind(),
                ErrorKind::Internal
            );
        }
    }
}
