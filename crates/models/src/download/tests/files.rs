//! Which of a repository's files come.

use super::*;

const TOOL_USE: &str = "additional_chat_templates/tool_use.jinja";
const INDEX: &str = "model.safetensors.index.json";

fn fetched(user: &User, need: Need) -> Vec<String> {
    let location = user.fetch("", &Fetch::new(need)).unwrap();
    user.hub.requests();
    assert_eq!(user.fetch("", &Fetch::new(need)).unwrap(), location);
    assert!(user.hub.requests().is_empty());
    names_below(location.path())
}

fn gguf(name: &str) -> Vec<u8> {
    let mut padded = fixture(name, &[".gguf"]).remove("model.gguf").unwrap();
    padded.resize(1 << 20, 0);
    padded
}

#[test]
fn every_kind_of_tokenizer_comes_whole() {
    let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("../text/testdata/tokenizers");
    for line in fs::read_to_string(testdata.join("folders/expected.jsonl")).unwrap().lines() {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        let files = row["files"].as_object().unwrap().iter().map(|(name, contents)| {
            let copied = contents.as_str().map(|path| fs::read(testdata.join(path)).unwrap());
            (name.clone(), copied.unwrap_or_else(|| contents.to_string().into()))
        });
        let user = User::of(files.collect());
        let tokenizer = Tokenizer::load(&user.fetch("", &Fetch::new(Need::Text)).unwrap()).unwrap();
        for (text, ids) in row["ids"].as_object().unwrap() {
            let ours =
                tokenizer.encode_input(text, None, surefoot_text::EncodeOptions::default()).unwrap().ids;
            assert_eq!(&json!(ours), ids, "{}", row["name"]);
        }
        fetched(&user, Need::Text);
    }
}

#[test]
fn a_cache_that_knows_nothing_of_some_files_works_offline_and_is_completed_online() {
    let more = [(TOOL_USE, "{{ messages }}"), ("added_tokens.json", "{}"), ("vocab.json", "unwanted")];
    let mut user = User::of(with(with(model("llama"), &more), &ADAPTER_FILES.map(|name| (name, "{}"))));
    let whole = fetched(&user, Need::Everything);
    let further = [TOOL_USE, "added_tokens.json", ADAPTER_FILES[0], ADAPTER_FILES[1]];
    assert!(further.iter().all(|&name| whole.contains(&name.to_owned())) && whole.len() == 11, "{whole:?}");

    let folder = user.get("").unwrap().path().to_owned();
    further.iter().for_each(|name| fs::remove_file(folder.join(name)).unwrap());
    fs::remove_dir_all(user.folder().join(".no_exist")).unwrap();
    user.set("HF_HUB_OFFLINE", "1");
    assert_eq!(fetched(&user, Need::Everything).len(), whole.len() - further.len());

    // The model is not run without the adapter that has turned up.
    user.set("HF_HUB_OFFLINE", "0");
    user.hub.meddle(|request, answer| {
        if request.path.ends_with(ADAPTER_FILES[0]) {
            *answer = Answer::refusal(503, "");
        }
    });
    fails(user.get(""), ErrorKind::Io, &[ADAPTER_FILES[0]]);
    user.hub.meddle(|_, _| {});
    assert_eq!(fetched(&user, Need::Everything), whole);
}

#[test]
fn the_weights_are_those_that_transformers_would_load() {
    let both = with(model("llama"), &[(WEIGHTS, "newer"), ("other.safetensors", "named")]);
    assert_eq!(fetched(&User::of(both.clone()), Need::Weights), ["config.json", WEIGHTS]);

    let naming = |name: &str| {
        let mut config: serde_json::Value = serde_json::from_slice(&both["config.json"]).unwrap();
        config["transformers_weights"] = name.into();
        User::of(with(both.clone(), &[("config.json", &config.to_string())]))
    };
    assert_eq!(fetched(&naming("other.safetensors"), Need::Weights), ["config.json", "other.safetensors"]);
    for need in [Need::Weights, Need::Headers] {
        let names = fetched(&naming(INDEX), need);
        assert!(names.len() == 5 && !names.contains(&WEIGHTS.to_owned()), "{names:?}");
    }
    fails(naming("absent.safetensors").get(""), ErrorKind::Model, &["no absent.safetensors"]);
    fails(naming("../other.safetensors").get(""), ErrorKind::Model, &["model's folder"]);
}

/// As Qwen 3.5's repositories are: the text model within one for images, in shards with names of their own.
#[test]
fn a_wrapped_model_comes_with_its_template_and_without_its_processors() {
    const SHARD: &str = "model.safetensors-00001-of-00001.safetensors";
    let mut files = model("qwen3_5_moe");
    let weights = files.remove(WEIGHTS).unwrap();
    let length = u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<_, _> = serde_json::from_slice(&weights[8..][..length]).unwrap();
    let tensors = header.keys().filter(|name| *name != "__metadata__").map(|name| (name, SHARD));
    let index = json!({ "weight_map": tensors.collect::<HashMap<_, _>>() }).to_string();
    files.insert(SHARD.into(), weights);
    let more =
        [(INDEX, &*index), ("chat_template.jinja", "{{ messages }}"), ("preprocessor_config.json", "{}")];
    let user = User::of(with(files, &more));
    Checkpoint::open_headers(&user.fetch("", &Fetch::new(Need::Headers)).unwrap()).unwrap();
    let mut names = fetched(&user, Need::Everything);
    names.sort();
    let expected = ["chat_template.jinja", CONFIG, SHARD, INDEX, "tokenizer.json", "tokenizer_config.json"];
    assert_eq!(names, expected);
    Checkpoint::open(&user.get("").unwrap()).unwrap();
}

#[test]
fn an_adapter_comes_beside_headers_and_alone() {
    let adapter = ADAPTER_FILES.map(|name| (name, "{}"));
    let names = fetched(&User::of(with(model("qwen3"), &adapter)), Need::Headers);
    assert_eq!(names, [ADAPTER_FILES[1], ADAPTER_FILES[0], "config.json", WEIGHTS]);
    let alone = User::of(with(with(Files::new(), &adapter), &[("chat_template.jinja", "{{ messages }}")]));
    assert_eq!(
        fetched(&alone, Need::Everything),
        [ADAPTER_FILES[1], ADAPTER_FILES[0], "chat_template.jinja"]
    );
}

#[test]
fn no_tag_means_q4_k_m_whatever_else_is_cached() {
    let names = [("m-Q8_0.gguf", "qwen2"), ("m-Q4_K_M.gguf", "qwen3"), ("mtp-m-Q4_K_M.gguf", "qwen2")];
    let user = User::of(names.map(|(name, model)| (name.to_owned(), gguf(model))).into());
    assert_eq!(warnings(|| drop(user.get(":Q8_0").unwrap())), "");
    for round in 0..2 {
        user.hub.requests();
        let said = warnings(|| assert!(user.get("").unwrap().path().ends_with("m-Q4_K_M.gguf")));
        assert!(said.lines().count() == 1 && said.contains("m-Q4_K_M.gguf is taken"), "{said}");
        assert_eq!(user.hub.requests().is_empty(), round == 1);
    }
}

#[cfg(feature = "images")]
#[test]
fn an_mmproj_file_comes_with_its_model_and_later_only_if_it_is_required() {
    use surefoot_files::Images;
    let fixtures =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../surefoot/tests/library/fixtures/vision/gemma3/gguf");
    let [model, tower] = ["model.gguf", "mmproj-F16.gguf"].map(|name| fs::read(fixtures.join(name)).unwrap());
    let names = [("Q8_0/m-Q8_0.gguf", model), ("mmproj-BF16.gguf", vec![0]), ("mmproj-F16.gguf", tower)];
    let user = || User::of(names.clone().map(|(name, bytes)| (name.to_owned(), bytes)).into());
    let sees = |user: &User, need, images| {
        let location = user.fetch(":Q8_0", &Fetch { images, ..Fetch::new(need) }).unwrap();
        Checkpoint::open_headers(&location).unwrap().tower(&location).unwrap().is_some()
    };
    let first = user();
    assert!(
        sees(&first, Need::Headers, Images::IfPossible) && sees(&first, Need::Everything, Images::IfPossible)
    );
    assert_eq!(names_below(&first.folder().join("snapshots")).len(), 2);

    let later = user();
    assert!(!sees(&later, Need::Everything, Images::Off));
    later.hub.requests();
    assert!(!sees(&later, Need::Everything, Images::IfPossible) && later.hub.requests().is_empty());
    assert!(sees(&later, Need::Everything, Images::Required) && !later.hub.requests().is_empty());
    assert!(sees(&later, Need::Everything, Images::Required) && later.hub.requests().is_empty());
}
