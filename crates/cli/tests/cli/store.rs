//! `pull`, `remove`, shorter names, and a server that offers what is downloaded.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::hub::{User, files_in};
use crate::mock::{Answer, Files, REPOSITORY};
use crate::served::Served;
use crate::{Finish, surefoot, tiny};

const JSON: &[&[&str]] = &[&["--json"]];
const YES: &[&[&str]] = &[&["--json", "--yes"]];

fn model(name: &str) -> Files {
    files_in(tiny::model(name).path())
}

fn quantizations() -> Files {
    [("m-Q4_K_M.gguf", "llama_3"), ("m-Q8_0.gguf", "qwen3")]
        .map(|(name, model)| (name.into(), fs::read(tiny::fixture(model).join("model.gguf")).unwrap()))
        .into()
}

/// What `du` would count, less the folders themselves.
fn bytes_in(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(about) if about.is_dir() => {
            fs::read_dir(path).unwrap().map(|it| bytes_in(&it.unwrap().path())).sum()
        }
        about => about.map_or(0, |it| if it.is_file() { it.len() } else { 0 }),
    }
}

impl User {
    fn folder(&self) -> PathBuf {
        self.home.path().join("models--owner--model")
    }

    fn reply(&self, name: &str) -> Value {
        self.run("run", name, &[&["hi", "--max-tokens", "6", "--json"]]).json()["tokens"].take()
    }

    fn names(&self) -> Vec<Value> {
        Vec::from_iter(
            self.run("list", "--json", &[]).json()["models"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["name"].clone()),
        )
    }

    /// Makes every link a file, as in a cache where there are none.
    fn unlink(&self) {
        for snapshot in fs::read_dir(self.folder().join("snapshots")).unwrap() {
            for file in fs::read_dir(snapshot.unwrap().path()).unwrap().map(|it| it.unwrap().path()) {
                fs::rename(file.canonicalize().unwrap(), &file).unwrap();
            }
        }
    }
}

#[test]
fn pull_fetches_all_that_is_needed_and_later_only_what_has_changed() {
    for has_links in [true, false] {
        let (mut files, user) = (model("llama_3"), User::of(model("llama_3")));
        let first = user.run("pull", REPOSITORY, JSON).json();
        assert_eq!(
            [&first["name"], &first["revision"], &first["updated"]],
            [&json!(REPOSITORY), &json!(format!("{:040}", 1)), &json!(true)]
        );
        user.hub.requests();
        let reply = user.reply(REPOSITORY);
        assert!(user.hub.requests().is_empty());
        assert_eq!(user.run("pull", "MODEL", JSON).json()["updated"], false);

        if !has_links {
            user.unlink();
        }
        let files_len = files["model.safetensors"].len();
        files.insert("generation_config.json".into(), b"{}".into());
        let (commit, weights) = (user.hub.push("main", files), user.served.load(SeqCst));
        let second = user.run("pull", "model", JSON).json();
        assert_eq!([&second["revision"], &second["updated"]], [&json!(commit), &json!(true)]);
        // Only the weights' header is read again.
        assert_eq!(user.served.load(SeqCst) - weights, weights - files_len);
        assert_eq!(user.reply("model"), reply);
    }
}

#[test]
fn an_update_that_fails_leaves_the_old_model_whole() {
    let user = User::of(model("llama_3"));
    let (old, reply) = (user.run("pull", REPOSITORY, JSON).json(), user.reply(REPOSITORY));
    let mut unsupported = model("qwen3");
    unsupported.insert("config.json".into(), br#"{"model_type": "martian"}"#.into());
    user.hub.push("main", unsupported);
    user.run("pull", REPOSITORY, JSON).fails(4, &["martian"]);
    assert_eq!(user.reply(REPOSITORY), reply);

    user.hub.push("main", model("qwen3"));
    for damages in [true, false] {
        user.hub.meddle(move |request, answer| match answer.body.last_mut() {
            Some(last) if request.is_for_weights() && damages => *last ^= 1,
            _ if request.is_for_weights() => *answer = Answer::refusal(400, ""),
            _ => {}
        });
        assert_ne!(user.run("pull", REPOSITORY, JSON).code, Some(0));
        assert_eq!((user.reply(REPOSITORY), user.names()), (reply.clone(), vec![json!(REPOSITORY)]));
    }
    user.hub.meddle(|_, _| {});
    user.run("pull", REPOSITORY, JSON).succeeds();
    let new = user.reply(REPOSITORY);
    assert_ne!(new, reply);

    let (old, before) =
        (format!("{REPOSITORY}@{}", old["revision"].as_str().unwrap()), bytes_in(&user.folder()));
    let freed = user.run("remove", &old, YES).json()["freed"].as_u64().unwrap();
    assert!(
        freed > model("llama_3")["model.safetensors"].len() as u64
            && freed == before - bytes_in(&user.folder())
    );
    user.hub.requests();
    assert!(user.reply(REPOSITORY) == new && user.hub.requests().is_empty());
    user.run("remove", &format!("{REPOSITORY}@{:040}", 3), YES)
        .fails(2, &["also those of the revision main"]);
}

#[test]
fn remove_takes_one_quantization_or_all_and_frees_what_it_says() {
    for has_links in [true, false] {
        let user = User::of(quantizations());
        let [small, large] = ["Q4_K_M", "Q8_0"].map(|tag| format!("{REPOSITORY}:{tag}"));
        user.run("pull", &large, JSON).succeeds();
        // Without a tag it is the one that is here.
        assert_eq!(user.run("pull", REPOSITORY, JSON).json()["name"], large);
        user.run("pull", &small, JSON).succeeds();
        if !has_links {
            user.unlink();
        }
        let total = bytes_in(&user.folder());
        assert_eq!(user.run("list", "--json", &[]).json()["total_size"], total);
        user.run("remove", &small, JSON).fails(2, &["--yes"]);
        user.run("remove", "model:Q2_K", YES).fails(4, &["cannot find"]);

        let size = quantizations()["m-Q4_K_M.gguf"].len() as u64;
        assert_eq!(user.run("remove", "model:q4_k_m", YES).json(), json!({ "name": small, "freed": size }));
        assert_eq!((bytes_in(&user.folder()), user.names()), (total - size, vec![json!(large)]));
        assert_eq!(user.run("remove", "Model", YES).json()["freed"], total - size);
        assert!(!user.folder().exists());
        user.run("remove", REPOSITORY, YES).fails(4, &["not downloaded"]);
    }
}

#[test]
fn remove_and_pull_touch_nothing_outside_the_cache() {
    let (user, mine) = (User::of(model("llama_3")), tiny::model("llama_3"));
    let before = files_in(mine.path());
    for (command, flags) in [("remove", YES), ("pull", JSON)] {
        user.run(command, mine.path().to_str().unwrap(), flags).fails(2, &["a folder of yours"]);
        user.run(command, "ollama:llama3", flags).fails(2, &["only read", "`ollama "]);
    }
    surefoot("pull", REPOSITORY, &[])
        .env("HF_HUB_CACHE", user.home.path())
        .finish()
        .fails(2, &["HF_HUB_OFFLINE"]);
    #[cfg(unix)]
    {
        use std::os::unix::fs::symlink;
        symlink(mine.path(), user.folder()).unwrap();
        user.run("remove", REPOSITORY, YES).fails(2, &["is a link"]);
        fs::remove_file(user.folder()).unwrap();
        user.run("pull", REPOSITORY, JSON).succeeds();
        symlink(mine.path(), user.folder().join("snapshots/mine")).unwrap();
        symlink(mine.path().join("config.json"), user.folder().join("blobs/mine")).unwrap();

        let lock = fs::File::create(user.home.path().join(".locks/models--owner--model/a.lock")).unwrap();
        lock.lock().unwrap();
        user.run("remove", REPOSITORY, YES).fails(1, &["is downloading it"]);
        drop(lock);
        user.run("remove", REPOSITORY, YES).succeeds();
    }
    assert!(files_in(mine.path()) == before && !user.folder().exists());
}

/// The same files as those of `user`'s one model, under the name `other/Model`.
fn add_twin(user: &User) {
    for (name, bytes) in files_in(&user.folder()) {
        let path = user.home.path().join("models--other--Model").join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
}

#[test]
fn a_model_that_is_here_answers_to_its_name_alone() {
    let user = User::of(model("llama_3"));
    // Its headers do not make it a model that is here.
    user.run("fit", REPOSITORY, JSON).succeeds();
    user.run("run", "model", &[&["hi"]]).fails(4, &["cannot find"]);
    let reply = user.reply(REPOSITORY);
    user.hub.requests();
    assert_eq!([user.reply("mOdEl"), user.reply("OWNER/Model")], [reply.clone(), reply]);
    assert!(user.run("tokenize", "model", &[&["a"]]).succeeds().err.contains("model: owner/model"));
    add_twin(&user);
    for (command, flags) in [("run", &[&["hi"][..]][..]), ("remove", YES), ("pull", JSON)] {
        user.run(command, "model", flags).fails(4, &["any of other/Model, owner/model"]);
    }
    assert!(user.hub.requests().is_empty());
}

#[test]
fn a_server_with_no_model_offers_what_is_downloaded_as_it_comes_and_goes() {
    let (user, hello) = (User::of(model("llama_3")), json!([{ "role": "user", "content": "hi" }]));
    let served = Served::start(&mut user.command("serve", "--port=0", &[]));
    let refusal =
        |model: &str| served.chat(model, hello.clone())["error"]["message"].as_str().unwrap().to_owned();
    assert!(refusal(REPOSITORY).contains("no models here yet") && user.hub.requests().is_empty());

    user.run("pull", REPOSITORY, JSON).succeeds();
    user.hub.requests();
    served.lists(&[REPOSITORY]);
    assert_eq!(served.chat("MODEL", hello.clone())["model"], REPOSITORY);
    assert_eq!(
        served.ask("POST /api/show", json!({ "model": "model:latest" }))["details"]["family"],
        "llama"
    );
    let mine = tiny::model("llama_3");
    assert!(refusal(mine.path().to_str().unwrap()).contains("There is no model"));
    assert!(refusal("owner/model:Q8_0").contains("There is no model"));

    add_twin(&user);
    served.lists(&["other/Model", REPOSITORY]);
    assert_eq!(served.ask("GET /v1/models/owner/model", Value::Null)["loaded"], true);
    assert!(refusal("model").contains("any of 'other/Model', 'owner/model'"), "{}", refusal("model"));
    user.run("remove", REPOSITORY, YES).succeeds();
    served.lists(&["other/Model"]);
    assert_eq!(served.chat("model", hello.clone())["model"], "other/Model");
    assert!(user.hub.requests().is_empty());
}

#[test]
fn the_command_alone_suggests_models_and_completions_know_every_command() {
    let mut alone = std::process::Command::new(env!("CARGO_BIN_EXE_surefoot"));
    let shown = String::from_utf8(alone.env("SUREFOOT_DEVICE", "cpu").output().unwrap().stdout).unwrap();
    assert!(
        shown.starts_with("The best device here is cpu (") && shown.contains("SmolLM2-135M-Instruct"),
        "{shown}"
    );
    for shell in ["bash", "zsh", "fish", "PowerShell", "elvish"] {
        let script = surefoot("completions", shell, &[]).finish().succeeds().out;
        assert!(["pull", "remove", "list", "kv-cache"].iter().all(|word| script.contains(word)), "{shell}");
    }
}
