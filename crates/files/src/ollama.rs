//! Reads Ollama's store, and never writes to it.
//!
//! `manifests-v2/REGISTRY/NAMESPACE/NAME/TAG` is a JSON list of layers, one of which names the GGUF file in `blobs/`.
//! Or it is a list of such manifests, one for each of Ollama's runners. Before 0.40 the folder was `manifests`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::{Map, Value};
use surefoot_core::Result;

use crate::Location;
use crate::contents::settings;
use crate::location::{file_name, within};
use crate::message::{cannot_find, cannot_open, printable};

/// What a name leaves out, as in `llama3.2` for `registry.ollama.ai/library/llama3.2:latest`.
const USUAL_PLACE: [&[&str]; 2] = [&["registry.ollama.ai", "ollama.com"], &["library"]];
const USUAL_TAG: &str = "latest";

/// A name that is in both is taken from the first, as Ollama takes it.
const MANIFEST_FOLDERS: [&str; 2] = ["manifests-v2", "manifests"];
/// The runners that take GGUF files, in the order in which Ollama prefers them.
const GGUF_RUNNERS: [&str; 2] = ["llamacpp", "ggml"];

/// The `PARAMETER`s that become a model's generation defaults.
const SAMPLING: [&str; 5] = ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"];

/// What a model's Modelfile sets that changes its replies.
#[derive(Debug, Default)]
pub struct Modelfile {
    /// `temperature`, `top_k`, `top_p`, `min_p` and `repeat_penalty`, where they are given.
    pub sampling: [Option<f32>; 5],
    /// The rest, in words.
    unapplied: Vec<String>,
}

impl Modelfile {
    /// That of the model which has this name, if it is one of Ollama's.
    /// Several names may share one GGUF file, each with settings of its own.
    pub fn of(name: &Path) -> Result<Option<Self>> {
        let model = name.to_str().and_then(|name| name.strip_prefix("ollama:")).filter(|_| !name.exists());
        model.map(|model| Ok(look_up(model)?.2)).transpose()
    }
}

/// The folders in which Ollama may keep its models.
/// That is OLLAMA_MODELS if it is set, and otherwise the user's own store and that of Ollama's Linux service.
fn roots() -> Vec<PathBuf> {
    if let Some(root) = env::var_os("OLLAMA_MODELS").filter(|root| !root.is_empty()) {
        return vec![root.into()];
    }
    let service = cfg!(target_os = "linux").then(|| PathBuf::from("/usr/share/ollama"));
    env::home_dir().into_iter().chain(service).map(|home| home.join(".ollama").join("models")).collect()
}

/// Each model's shortest full name, such as `llama3.2:1b`, with its manifest.
pub fn manifests() -> Vec<(String, PathBuf)> {
    let registries =
        roots().into_iter().flat_map(|root| MANIFEST_FOLDERS.map(|name| root.join(name))).flat_map(within);
    let files = registries.flat_map(within).flat_map(within).flat_map(within);
    let mut manifests: Vec<_> = files
        .filter(|path| path.is_file() && !file_name(path).starts_with('.'))
        .map(|path| {
            let mut parts: Vec<_> = path.ancestors().skip(1).take(3).map(file_name).collect();
            parts.reverse();
            (short_name(&parts.join("/"), &file_name(&path)), path.clone())
        })
        .collect();
    manifests.sort_by(|a, b| a.0.cmp(&b.0));
    manifests.dedup_by(|a, b| a.0 == b.0);
    manifests
}

/// The GGUF file of `NAME` or `NAME:TAG`. The name is only compared with those in the store, never opened.
pub fn find(model: &str) -> Result<Location> {
    let (name, location, Modelfile { unapplied, .. }) = look_up(model)?;
    if !unapplied.is_empty() {
        tracing::warn!(
            "the Modelfile of ollama:{} sets {}, which Surefoot does not apply unless you give them too",
            printable(&name),
            printable(&unapplied.join(", "))
        );
    }
    Ok(location)
}

/// The model's full name, its GGUF file and its settings.
fn look_up(model: &str) -> Result<(String, Location, Modelfile)> {
    let (name, tag) =
        model.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((model, USUAL_TAG));
    let wanted = short_name(name, tag);
    let manifests = manifests();
    if let Some((name, manifest)) = manifests.iter().find(|(name, _)| name.eq_ignore_ascii_case(&wanted)) {
        return open(name, manifest).map(|(location, modelfile)| (name.clone(), location, modelfile));
    }
    let roots = roots();
    let shown: Vec<_> = roots.iter().map(|root| root.display().to_string()).collect();
    let names: Vec<_> = manifests.iter().map(|(name, _)| name.as_str()).collect();
    let denied = |root: &&PathBuf| {
        let mut listings = MANIFEST_FOLDERS.iter().map(|name| fs::read_dir(root.join(name)));
        listings
            .any(|listing| listing.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied))
    };
    let pull =
        format!("Run `ollama pull {}`, or set OLLAMA_MODELS to the store that has it.", printable(&wanted));
    let (why, fix) = match roots.iter().find(denied) {
        Some(root) => (
            format!("you may not read {}", root.display()),
            "Join the group that owns it (usually ollama), and log in again.".to_owned(),
        ),
        None if names.is_empty() => (format!("there are no models in {}", shown.join(" or ")), pull),
        None => (format!("Ollama's store has only {}", printable(&names.join(", "))), pull),
    };
    Err(cannot_find(format!("ollama:{}", printable(model)), why, fix))
}

fn short_name(name: &str, tag: &str) -> String {
    let name = USUAL_PLACE.iter().fold(name, |name, usual| {
        name.split_once('/').filter(|(first, _)| usual.contains(first)).map_or(name, |(_, rest)| rest)
    });
    format!("{name}:{tag}")
}

/// The GGUF file that a manifest names, and its other settings that would change replies.
pub fn open(name: &str, manifest: &Path) -> Result<(Location, Modelfile)> {
    let name = printable(name);
    let refuse = |why: &str, fix: &str| cannot_open(&format!("ollama:{name}"), why, fix);
    let again = format!("Run `ollama pull {name}` again.");
    let blob = |layer: &Value| {
        let digest = layer["digest"].as_str().and_then(|digest| digest.strip_prefix("sha256:"));
        let digest =
            digest.filter(|digest| digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let digest = digest.ok_or_else(|| refuse("a digest in its manifest is no SHA-256", &again))?;
        let root = manifest.ancestors().nth(5).unwrap_or(Path::new(""));
        let blob = root.join("blobs").join(format!("sha256-{digest}"));
        if !blob.exists() {
            return Err(refuse(&format!("its file {} is missing", blob.display()), &again));
        }
        Ok(blob)
    };
    let mut contents = settings(manifest)?;
    if let Some(Value::Array(children)) = contents.remove("manifests") {
        let for_runner = |runner: &str| {
            children
                .iter()
                .find(|child| child["runner"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(runner)))
        };
        let children: Vec<_> = GGUF_RUNNERS.into_iter().filter_map(for_runner).collect();
        let read = |child: &Value| match child.as_object().filter(|_| child["layers"].is_array()) {
            Some(inline) => Ok(inline.clone()),
            None => settings(&blob(child)?),
        };
        // Only the form for one runner is pulled.
        let pulled: Option<Map<_, _>> = children.iter().find_map(|child| read(child).ok());
        contents = pulled.ok_or_else(|| {
            let why = "its GGUF form is not in the store, as when Ollama has pulled it for MLX";
            refuse(why, "Pull a tag that has only GGUF files, or name the model on Hugging Face.")
        })?;
    }
    let layers = contents.get("layers").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let layer = |kind: &str| {
        layers.iter().find(|layer| layer["mediaType"] == format!("application/vnd.ollama.image.{kind}"))
    };
    if layer("adapter").is_some() {
        let fix = "Merge the adapter into the model, or name the model that it was made from.";
        return Err(refuse("it has an adapter, without which it would give other answers", fix));
    }
    let model = layer("model").ok_or_else(|| {
        refuse(
            "its manifest names no GGUF file, as with models that run in Ollama's cloud or on MLX",
            "Pull a local model.",
        )
    })?;
    let location = Location::of_path(&blob(model)?)?;
    let texts = [("system", "SYSTEM"), ("messages", "MESSAGE")];
    let mut unapplied: Vec<_> = texts
        .into_iter()
        .filter(|(kind, _)| layer(kind).is_some())
        .map(|(_, name)| name.to_owned())
        .collect();
    let mut parameters =
        layer("params").map(|layer| settings(&blob(layer)?)).transpose()?.unwrap_or_default();
    let sampling = SAMPLING.map(|key| {
        let number = parameters.get(key)?.as_f64()?;
        parameters.shift_remove(key).and(Some(number as f32))
    });
    // Its stop strings are the tokens that end a turn, which the GGUF file has too.
    let others = parameters.into_iter().filter(|(key, _)| key != "stop");
    unapplied.extend(others.map(|(key, value)| format!("{key} {value}")));
    Ok((location, Modelfile { sampling, unapplied }))
}
