//! The file of settings.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::served::Served;
use crate::{Finish, surefoot, tiny};

const USUAL: &str = r#"version = 1

[models.Poet]
model = "tiny"
device = "cpu"
context = 96
system = "Rhyme."
temperature = 0
top_k = 7

[models.tiny]
seed = 5
"#;

/// A folder with these settings, and a model in its folder `tiny`.
struct Home(TempDir);

impl Home {
    fn with(settings: impl AsRef<[u8]>) -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join("tiny")).unwrap();
        tiny::install("llama_3", &home.path().join("tiny"));
        fs::write(home.path().join("settings.toml"), settings).unwrap();
        Self(home)
    }

    fn surefoot(&self, command: &str, model: &str, arguments: &[&str]) -> Command {
        let mut surefoot = surefoot(command, model, arguments);
        surefoot.env("SUREFOOT_SETTINGS", self.0.path().join("settings.toml")).env_remove("SUREFOOT_DEVICE");
        surefoot.envs(["HF_HUB_CACHE", "OLLAMA_MODELS"].map(|name| (name, self.0.path().join("none"))));
        surefoot.env("DEVICE_SELECTION_MODE", "cpu-only");
        surefoot
    }

    fn model(&self) -> String {
        self.0.path().join("tiny").to_str().unwrap().into()
    }
}

#[test]
fn a_short_name_brings_its_defaults_and_flags_win() {
    let reply = ["hi", "--max-tokens", "6", "--json"];
    let flags = ["--context", "96", "--system", "Rhyme.", "--temperature", "0", "--top-k", "7"];
    let notepads = format!("\u{feff}{}", USUAL.replace('\n', "\r\n"));
    let notepads = notepads.encode_utf16().flat_map(u16::to_le_bytes);
    for home in [Home::with(USUAL), Home::with(Vec::from_iter(notepads))] {
        let outcome = home.surefoot("run", "poet", &reply).finish();
        assert!(
            outcome.err.contains("settings.toml: device, context, system, temperature, top_k\n"),
            "{outcome:?}"
        );
        let (found, expected) =
            (outcome.json(), surefoot("run", home.model(), &reply).args(flags).finish().json());
        for key in ["prompt_tokens", "tokens", "context"] {
            assert_eq!(found[key], expected[key]);
        }
        assert_eq!(found["sampling"]["top_k"], 7);
    }
    let home = Home::with(USUAL);
    let outcome =
        home.surefoot("run", "poet", &reply).args(["--context", "80", "--top-k", "2", "--raw"]).finish();
    assert!(outcome.err.contains("settings.toml: device, temperature\n"), "{outcome:?}");
    let found = outcome.json();
    assert_eq!([&found["context"], &found["sampling"]["top_k"]], [80, 2]);
    assert_eq!(home.surefoot("fit", "poet", &["--json"]).finish().json()["context"], 96);
    // Under its own name, the model has only the table of that name.
    let own = home.surefoot("run", "tiny", &reply).current_dir(&home.0).finish().json();
    assert!(own["sampling"]["seed"] == 5 && own["context"] != 96);
}

#[test]
fn a_fault_in_the_file_is_told_with_its_line() {
    for (text, words) in [
        ("[models.a]\n\ntemprature = 1", &["line 3", "unknown key `temprature`", "`temperature`"][..]),
        ("device = 'cpu'", &["line 1", "unknown key `device`", "[models.NAME]"]),
        ("[models.a]\ncontext = '8k'", &["line 2", "\"8k\""]),
        ("[models.a]\ncontext = 0", &["line 2", "holds nothing"]),
        ("[models.a]\n\n\ntop_p = 7", &["line 4", "from 0 to 1"]),
        ("[models.a]\ndevice = 'cuda:x'", &["line 2"]),
        ("[models.a]\nquant = 'q3'", &["line 2", "q4_k_m"]),
        ("[models.a]\nmodel = \"C:\\Users\\m.gguf\"", &["line 2", "single quotes"]),
        ("[models.a]\nmodel = \"C:\\new\\tiny.gguf\"", &["line 2", "single quotes"]),
        ("[models.qwen3.5]\nseed = 1", &["line 1", "[models.\"qwen3.5\"]"]),
        ("[models.a]\n[models.A]", &["only in case"]),
        ("version = 2", &["line 1", "version 1"]),
    ] {
        let home = Home::with(text);
        home.surefoot("run", &home.model(), &["hi"]).finish().fails(4, words);
    }
}

#[test]
fn a_server_offers_a_short_name_with_its_defaults() {
    let (home, question) = (Home::with(USUAL), json!({ "role": "user", "content": "hi" }));
    let expected = home.surefoot("run", "poet", &["hi", "--max-tokens", "8", "--json"]).finish().json();
    for argument in ["--idle=600", "poet"] {
        let served = Served::start(&mut home.surefoot("serve", argument, &["--port", "0"]));
        assert!(served.notes.contains("settings for Poet"), "{}", served.notes);
        served.lists(&["Poet"]);
        let reply = served.chat("poet", json!([question]));
        assert_eq!(reply["choices"][0]["message"]["content"], expected["answer"]);
        let tokens = expected["prompt_tokens"].as_array().unwrap().len();
        assert_eq!(reply["usage"]["prompt_tokens"], tokens);
        let own = served.chat("poet", json!([{ "role": "system", "content": "R" }, question]));
        assert_eq!(own["usage"]["prompt_tokens"], tokens - "hyme.".len());
        assert_eq!(served.ask("GET /v1/models/poet", json!(null))["context"], 96);
    }
}
