mod files;
mod refusals;
mod unsupported;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::json;
use surefoot_files::hub::cache::{self, names_below};
use surefoot_files::locate::HubName;
use surefoot_files::{Download, Fetch};
use tempfile::TempDir;

use super::mock::{Answer, Files, Mock, REPOSITORY, Request, etag};
use super::*;

const WEIGHTS: &str = "model.safetensors";

/// The files of one of the engine's tiny models whose names end in one of these ways.
fn fixture(model: &str, endings: &[&str]) -> Files {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/models/fixtures").join(model);
    let names = names_below(&folder).into_iter().filter(|name| endings.iter().any(|end| name.ends_with(end)));
    names.map(|name| (name.clone(), fs::read(folder.join(name)).unwrap())).collect()
}

fn with(mut files: Files, more: &[(&str, &str)]) -> Files {
    files.extend(more.iter().map(|&(name, text)| (name.to_owned(), text.into())));
    files
}

fn model(name: &str) -> Files {
    let settings = r#"{"eos_token": "</s>", "chat_template": "x"}"#;
    let tokenizer = r#"{"model": {"vocab": {"a": 0}, "merges": []}}"#;
    let more = [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", settings),
        ("pytorch_model.bin", "unwanted"),
    ];
    with(fixture(name, &["config.json", ".safetensors", ".index.json"]), &more)
}

/// A user with an empty cache, and the Hub that they reach.
struct User {
    hub: Mock,
    home: TempDir,
    variables: HashMap<&'static str, String>,
}

impl User {
    fn of(files: Files) -> Self {
        let hub = Mock::start(files);
        let variables = [("HF_ENDPOINT", hub.endpoint.clone())].into();
        Self { hub, home: TempDir::new().unwrap(), variables }
    }

    fn set(&mut self, name: &'static str, value: &str) {
        self.variables.insert(name, value.to_owned());
    }

    fn config(&self) -> HubConfig {
        let variables = self.variables.clone();
        let mut config = HubConfig::new(
            Box::new(move |name| variables.get(name).map(OsString::from)),
            Some(self.home.path().into()),
        );
        config.patience.pause = Duration::from_millis(1);
        config
    }

    fn client(&self) -> Hub {
        Hub::new(self.config(), gather).unwrap()
    }

    /// `suffix` follows the repository's name.
    fn fetch(&self, suffix: &str, fetch: &Fetch) -> Result<Location> {
        self.client().fetch(&HubName::parse(&format!("{REPOSITORY}{suffix}")).unwrap(), fetch)
    }

    fn get(&self, suffix: &str) -> Result<Location> {
        self.fetch(suffix, &Fetch::new(Need::Everything))
    }

    fn folder(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model")
    }

    fn draft(&self, files: &Files) -> PathBuf {
        self.folder().join("blobs").join(etag(WEIGHTS, &files[WEIGHTS]) + ".incomplete")
    }

    /// The range of each request for weights since the last call; empty for the whole file.
    fn ranges(&self) -> Vec<String> {
        let requests = self.hub.requests().into_iter().filter(Request::is_for_weights);
        requests.map(|mut request| request.headers.remove("range").unwrap_or_default()).collect()
    }

    fn listed(&self) -> Vec<String> {
        self.client().cached_models().into_iter().map(|(name, _)| name).collect()
    }

    /// Nothing that a reader could take for the weights is in the cache.
    #[track_caller]
    fn has_no_weights(&self, files: &Files) {
        let blob = etag(WEIGHTS, &files[WEIGHTS]);
        assert!(
            !names_below(&self.folder()).iter().any(|name| name.ends_with(WEIGHTS) || name.ends_with(&blob))
        );
    }
}

/// The warnings that are given while `work` runs.
fn warnings(work: impl FnOnce()) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    tracing::subscriber::with_default(subscriber.with_writer(log.reopen().unwrap()).finish(), work);
    fs::read_to_string(log).unwrap()
}

#[track_caller]
fn holds(location: Result<Location>, files: &Files) {
    assert!(fs::read(location.unwrap().folder().join(WEIGHTS)).unwrap() == files[WEIGHTS]);
}

#[track_caller]
fn fails(result: Result<Location>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

#[test]
fn a_download_has_pythons_layout_and_is_then_used_with_no_request() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    let reports = Mutex::new(Vec::new());
    let note =
        |report: Download| reports.lock().unwrap().push((report.file.to_owned(), report.done, report.total));
    let location = user.fetch("", &Fetch { progress: Some(&note), ..Fetch::new(Need::Everything) }).unwrap();

    let commit = fs::read_to_string(user.folder().join("refs/main")).unwrap();
    assert_eq!(location, Location::Folder(user.folder().join("snapshots").join(&commit)));
    let names = names_below(location.path());
    assert_eq!(names, ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"]);
    for name in names {
        assert!(fs::read(location.path().join(&name)).unwrap() == files[&name]);
        #[cfg(unix)]
        assert_eq!(
            fs::read_link(location.path().join(&name)).unwrap(),
            Path::new("../../blobs").join(etag(&name, &files[&name]))
        );
    }
    assert!(user.folder().join(".no_exist").join(commit).join("generation_config.json").exists());
    let size = files[WEIGHTS].len() as u64;
    assert_eq!(reports.lock().unwrap().last(), Some(&(WEIGHTS.to_owned(), size, size)));

    user.hub.requests();
    for need in [Need::Everything, Need::Embedding, Need::Weights, Need::Text, Need::Headers] {
        assert_eq!(user.fetch("", &Fetch::new(need)).unwrap(), location);
    }
    assert!(user.hub.requests().is_empty());
    assert_eq!(user.listed(), [REPOSITORY]);
}

#[test]
fn offline_means_no_request() {
    let mut user = User::of(model("qwen3"));
    user.set("HF_HUB_OFFLINE", "TRUE");
    fails(user.get(""), ErrorKind::Model, &["HF_HUB_OFFLINE"]);
    assert!(user.hub.requests().is_empty());
    user.set("HF_HUB_OFFLINE", "0");
    let location = user.get("").unwrap();

    // Another tool leaves no note of the files that do not exist, and the Hub is down.
    fs::remove_dir_all(user.folder().join(".no_exist")).unwrap();
    user.hub.meddle(|_, answer| *answer = Answer::refusal(503, ""));
    user.hub.requests();
    assert_eq!((user.get("").unwrap(), user.hub.requests().len()), (location.clone(), 1));
    user.set("HF_HUB_OFFLINE", "1");
    assert_eq!((user.get("").unwrap(), user.hub.requests().len()), (location, 0));
}

#[test]
fn a_connection_that_keeps_dropping_costs_no_byte_twice() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    user.hub.meddle(|_, answer| answer.cut = Some(5000));
    holds(user.get(""), &files);
    let later = (5000..files[WEIGHTS].len()).step_by(5000).map(|start| format!("bytes={start}-"));
    assert_eq!(user.ranges(), [String::new()].into_iter().chain(later).collect::<Vec<_>>());
}

#[test]
fn a_lost_connection_is_an_error_and_the_next_try_resumes() {
    for ignores_ranges in [false, true] {
        let (user, files) = (User::of(model("qwen3")), model("qwen3"));
        user.hub.meddle(|request, answer| {
            answer.cut = Some(if request.headers.contains_key("range") { 0 } else { 5000 });
        });
        fails(user.get(""), ErrorKind::Io, &[WEIGHTS, "connection was lost", "what has arrived is kept"]);
        user.has_no_weights(&files);

        let whole = files[WEIGHTS].clone();
        user.hub.meddle(move |request, answer| {
            if ignores_ranges && request.is_for_weights() {
                *answer = Answer { status: 200, body: whole.clone(), ..Answer::default() };
            }
        });
        user.hub.requests();
        holds(user.get(""), &files);
        assert_eq!(user.ranges(), ["bytes=5000-"]);
    }
}

#[test]
fn a_stall_is_retried_and_can_be_cancelled() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    user.hub.meddle(|request, answer| {
        answer.stall =
            Duration::from_secs(if request.is_for_weights() && answer.body.len() > 20_000 { 60 } else { 0 });
    });
    let (cancel, started) = (AtomicBool::new(false), Instant::now());
    let half = files[WEIGHTS].len() as u64 / 2;
    let stop = |report: Download| cancel.store(report.done >= half, Relaxed);
    let fetch = Fetch { progress: Some(&stop), cancel: Some(&cancel), ..Fetch::new(Need::Weights) };
    fails(user.fetch("", &fetch), ErrorKind::Cancelled, &["continues"]);
    assert_eq!(user.draft(&files).metadata().unwrap().len(), half);

    let mut config = user.config();
    config.patience.piece = Duration::from_millis(500);
    let client = Hub::new(config, gather).unwrap();
    holds(client.fetch(&HubName::parse(REPOSITORY).unwrap(), &Fetch::new(Need::Weights)), &files);
    assert!(started.elapsed() < Duration::from_secs(25));
}

#[test]
fn wrong_bytes_are_never_kept() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    for name in ["config.json", WEIGHTS] {
        user.hub.meddle(move |request, answer| {
            answer
                .body
                .iter_mut()
                .take(usize::from(request.path.ends_with(name)))
                .for_each(|byte| *byte ^= 1);
        });
        fails(user.get(""), ErrorKind::Io, &[name, "wrong checksum"]);
        user.has_no_weights(&files);
        assert!(!user.draft(&files).exists());
    }
    user.hub.meddle(|_, _| {});
    for damaged in [vec![7; 100], vec![7; files[WEIGHTS].len() + 1]] {
        fs::write(user.draft(&files), damaged).unwrap();
        holds(user.get(""), &files);
        fs::remove_file(user.draft(&files).with_extension("")).unwrap();
    }
}

#[test]
fn a_busy_server_gets_five_tries() {
    for (status, refusals) in [(503, 4), (429, 4), (503, 5)] {
        let (user, mut left) = (User::of(model("qwen3")), 0..refusals);
        user.hub.meddle(move |_, answer| {
            left.next().into_iter().for_each(|_| *answer = Answer::refusal(status, ""))
        });
        match refusals {
            4 => holds(user.get(""), &model("qwen3")),
            _ => fails(user.get(""), ErrorKind::Io, &["503"]),
        }
    }
}

#[test]
fn downloads_at_the_same_time_fetch_a_file_once() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    user.hub.meddle(|request, answer| {
        answer.stall = Duration::from_millis(200) * request.is_for_weights().into()
    });
    // A lock belongs to an open file, so threads contend for it as processes do.
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| holds(user.get(""), &files)))));
    assert_eq!(user.ranges(), [""]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_named_and_left_no_fuller() {
    let (user, files) = (User::of(model("qwen3")), model("qwen3"));
    cache::make_parent(&user.draft(&files)).unwrap();
    std::os::unix::fs::symlink("/dev/full", user.draft(&files)).unwrap();
    fails(user.get(""), ErrorKind::Io, &[WEIGHTS, "is full", "HF_HOME"]);
    user.has_no_weights(&files);
    holds(user.get(""), &files);
}

#[test]
fn misspelt_and_gated_models_are_explained_and_leave_nothing() {
    let mut user = User::of(model("qwen3"));
    fails(user.get("l"), ErrorKind::Model, &["owner/modell", "no such model", "spelling"]);
    fails(user.get("@v9"), ErrorKind::Model, &["no such branch"]);
    user.hub.meddle(|request, answer| {
        if !request.is_for_weights()
            && request.headers.get("authorization").is_none_or(|it| it != "Bearer hf_good")
        {
            *answer = Answer::refusal(403, "GatedRepo");
        }
    });
    fails(user.get(""), ErrorKind::Model, &["gated", "/owner/model", "HF_TOKEN"]);
    user.set("HF_TOKEN", "hf_other");
    fails(user.get(""), ErrorKind::Model, &["gated", "not been given access"]);
    assert_eq!(fs::read_dir(&user.home).unwrap().count(), 0);

    user.set("HF_TOKEN", "");
    user.set("HF_HOME", "~/elsewhere");
    cache::write_whole(&user.home.path().join("elsewhere/token"), b"hf_good\r\n").unwrap();
    user.hub.requests();
    assert!(user.get("").unwrap().path().starts_with(user.home.path().join("elsewhere/hub")));
    let stored: Vec<_> = user.hub.requests().into_iter().filter(Request::is_for_weights).collect();
    assert!(stored.len() == 1 && !stored[0].headers.contains_key("authorization"));
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let (mut user, proxy) = (User::of(model("qwen3")), Mock::start(model("qwen3")));
    user.set("http_proxy", &proxy.endpoint);
    user.fetch("", &Fetch::new(Need::Text)).unwrap();
    assert!(user.hub.requests().is_empty() && proxy.requests()[0].method == "CONNECT");
    user.set("NO_PROXY", "127.0.0.1");
    holds(user.get(""), &model("qwen3"));
    assert!(proxy.requests().is_empty());
}

#[test]
fn what_cannot_run_is_refused_before_its_weights_come() {
    let mut pickled = model("qwen3");
    pickled.remove(WEIGHTS);
    let mut incomplete = model("llama");
    incomplete.remove("model-00003-of-00003.safetensors");
    for (files, word) in [
        (with(model("qwen3"), &[("config.json", r#"{"model_type": "mamba"}"#)]), "mamba"),
        (pickled, "save_pretrained"),
        (incomplete, "model-00003-of-00003.safetensors"),
    ] {
        let user = User::of(files);
        fails(user.get(""), ErrorKind::Model, &[word]);
        assert!(user.ranges().is_empty());
    }
}

#[test]
fn shards_come_as_the_index_names_them_and_headers_come_alone() {
    let user = User::of(with(model("llama"), &[("stray.safetensors", "unwanted")]));
    user.fetch("", &Fetch::new(Need::Text)).unwrap();
    assert!(user.ranges().is_empty());
    let headers = Checkpoint::open_headers(&user.fetch("", &Fetch::new(Need::Headers)).unwrap()).unwrap();
    assert!(!names_below(&user.folder().join("snapshots")).iter().any(|name| name.ends_with(".safetensors")));
    user.hub.requests();
    assert_eq!(Checkpoint::open(&user.get("").unwrap()).unwrap().spec().hidden, headers.spec().hidden);
    assert_eq!(user.ranges().len(), 3);
}

#[test]
fn no_name_from_the_server_leaves_the_models_folder() {
    let stays_within = |user: &User| {
        let names = names_below(user.home.path());
        assert!(
            names.iter().all(|name| name.contains("models--owner--model/") || name.ends_with("CACHEDIR.TAG"))
        );
        assert!(!names.iter().any(|name| name.contains("escaped")), "{names:?}");
    };
    for name in ["../../../escaped", "/escaped", r"..\escaped", "C:escaped", "a/../../escaped"] {
        let index = json!({ "weight_map": { "tensor": name } }).to_string();
        let modules = json!([{ "path": name }]).to_string();
        for (files, suffix) in [
            (with(model("llama"), &[("model.safetensors.index.json", &index)]), ""),
            (with(model("qwen3"), &[("modules.json", &modules)]), ""),
            (with(Files::new(), &[(&format!("{name}-Q8_0.gguf"), "GGUF")]), ":Q8_0"),
        ] {
            let user = User::of(files);
            assert!(user.get(suffix).unwrap_err().to_string().contains("model's folder"), "{name}");
            stays_within(&user);
        }
        for header in ["etag", "x-repo-commit"] {
            let user = User::of(model("qwen3"));
            user.hub.meddle(move |_, answer| drop(answer.headers.insert(header, name.to_owned())));
            fails(user.get(""), ErrorKind::Io, &["no valid"]);
            stays_within(&user);
        }
    }
    for name in ["../model", "owner/..", "owner/model@../../escaped", "owner/model@", "owner--a/model"] {
        assert_eq!(HubName::parse(name), None);
    }
}

#[test]
fn a_tag_picks_a_gguf_model_with_all_its_parts() {
    let parts = fixture("llama", &[".gguf"]).into_iter();
    let mut files: Files =
        parts.map(|(name, bytes)| (name.replace("model", "Q8_0/a b-Q8_0"), bytes)).collect();
    let mut padded = fixture("qwen3", &[".gguf"]).remove("model.gguf").unwrap();
    padded.resize(1 << 20, 0);
    files.insert("model-Q4_K_M.gguf".to_owned(), padded);
    let user = User::of(files);

    fails(user.get(":Q5_0"), ErrorKind::Model, &["Q8_0, Q4_K_M", "owner/model:CHOICE"]);
    Checkpoint::open_headers(&user.fetch(":Q4_K_M", &Fetch::new(Need::Headers)).unwrap()).unwrap();
    assert_eq!((user.ranges(), user.listed()), (vec!["bytes=0-262143".to_owned()], vec![]));
    for (tag, family, parts) in [(":q4_k_m", "qwen3", 1), (":Q8_0", "llama", 3)] {
        assert_eq!(Checkpoint::open(&user.get(tag).unwrap()).unwrap().family().name, family);
        // The first one's header is here already.
        assert_eq!(user.ranges().len(), if parts == 1 { 1 } else { 2 * parts });
        user.get(tag).unwrap();
        assert!(user.hub.requests().is_empty());
    }
    assert_eq!(user.listed(), ["owner/model:Q8_0", "owner/model:Q4_K_M"]);
}

#[test]
fn revisions_never_stand_in_for_each_other() {
    let user = User::of(model("gpt2"));
    let commit = user.hub.push("main", model("qwen2"));
    user.hub.push("refs/pr/1", model("phi3"));
    user.hub.push("main", model("qwen3"));
    user.fetch("", &Fetch::new(Need::Text)).unwrap();
    for round in 0..2 {
        holds(user.get(&format!("@{commit}")), &model("qwen2"));
        holds(user.get("@refs/pr/1"), &model("phi3"));
        holds(user.get(""), &model("qwen3"));
        assert_eq!(user.hub.requests().is_empty(), round == 1);
        // What is cached does not change under its user.
        user.hub.push("main", model("gpt2"));
    }
    assert_eq!(user.listed(), [REPOSITORY, &format!("{REPOSITORY}@{commit}"), "owner/model@refs/pr/1"]);

    let user = User::of(model("gpt2"));
    user.hub.meddle(|_, answer| drop(answer.headers.insert("x-repo-commit", "f".repeat(40))));
    fails(user.get(&format!("@{:040x}", 1)), ErrorKind::Model, &["the server has commit ffff"]);
}

#[test]
fn an_embedding_model_comes_with_its_modules() {
    let modules = json!([
        { "path": "", "type": "sentence_transformers.models.Transformer" },
        { "path": "1_Pooling", "type": "sentence_transformers.models.Pooling" },
        { "path": "2_Dense", "type": "sentence_transformers.models.Dense" },
        { "path": "3_Normalize", "type": "sentence_transformers.models.Normalize" },
    ]);
    let wanted = [
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
        "sentence_roberta_config.json",
    ];
    let files =
        with(model("qwen3"), &[("modules.json", &modules.to_string()), ("onnx/model.onnx", "unwanted")]);
    let user = User::of(with(files, &wanted.map(|name| (name, "{}"))));
    user.fetch("", &Fetch::new(Need::Weights)).unwrap();
    let names = names_below(user.fetch("", &Fetch::new(Need::Embedding)).unwrap().path());
    assert!(wanted.iter().all(|&name| names.contains(&name.to_owned())) && names.len() == 9, "{names:?}");
}
