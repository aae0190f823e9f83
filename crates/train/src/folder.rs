//! The output folder: the adapter, the loss curve, and the checkpoint.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use safetensors::tensor::{Dtype, TensorView};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use surefoot_core::setting;
use surefoot_files::ADAPTER_FILES;
use surefoot_files::draft::FolderLock;
use surefoot_tensor::{io_error, replace_file};

use crate::{Error, ErrorKind, Result, Tensor};

const CHECKPOINT: &str = "checkpoint.safetensors";
const CURVE: &str = "loss.svg";

/// The checkpoint's metadata has its version under the first key, and its [`History`] under the second.
const KEYS: [&str; 2] = ["surefoot_checkpoint", "history"];
const VERSION: &str = "2";
const TENSORS: [&str; 3] = ["values", "first_moments", "second_moments"];

/// What a run has done so far.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct History {
    /// All that decides its course.
    pub settings: Map<String, Value>,
    /// Seconds since 1970.
    pub started: i64,
    pub losses: Vec<f32>,
    /// Each after so many steps.
    pub validation_losses: Vec<(usize, f32)>,
    /// It was read from a checkpoint that has the same layout, and needs [migrating](super::resume::migrate).
    #[serde(skip)]
    pub is_version_1: bool,
}

/// The error for an output folder that cannot be used.
pub(crate) fn refusal(path: &Path, why: &str, fix: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("cannot train into {}", path.display()), why, fix)
}

pub(crate) struct Folder {
    path: PathBuf,
    _lock: FolderLock,
}

impl Folder {
    /// Refuses to replace anything unasked, and keeps other runs out until it is dropped.
    pub fn new(path: &Path, resumes: bool, overwrites: bool) -> Result<Self> {
        let overwrite = setting("overwrite");
        let has = |name: &str| path.join(name).symlink_metadata().is_ok();
        let refuse = |why: &str, fix: &str| Err(refusal(path, why, fix));
        if path.exists() && !path.is_dir() {
            return refuse("it is a file", "Name a folder.");
        }
        if has("config.json") {
            return refuse("it holds a model", "Name a new folder.");
        }
        // An empty path is the current folder.
        let lock = FolderLock::take(&Path::new(".").join(path));
        let Some(lock) = lock.map_err(|error| io_error("train into", path, &error))? else {
            return refuse("another run is using it", "Wait for that run to end, or name another folder.");
        };
        let folder = Self { path: path.into(), _lock: lock };
        match (has(CHECKPOINT), ADAPTER_FILES.into_iter().any(has)) {
            (true, _) if resumes => Ok(folder),
            (_, true) if !overwrites => {
                refuse("it holds an adapter", &format!("Name another folder, or add {overwrite}."))
            }
            (true, _) if !overwrites => refuse(
                "it holds the checkpoint of an unfinished run",
                &format!("Add {}, or {overwrite} to start afresh.", setting("resume")),
            ),
            _ => Ok(folder),
        }
    }

    pub fn damaged(&self, why: impl Into<String>) -> Error {
        let what = format!("cannot resume from {}", self.path.join(CHECKPOINT).display());
        let fix = format!("Start afresh, with {} in place of {}.", setting("overwrite"), setting("resume"));
        Error::new(ErrorKind::Model, what, why, fix)
    }

    /// The history, and the bytes of the optimizer's three F32 vectors, if there is a checkpoint.
    pub fn checkpoint(&self) -> Result<Option<(History, [Vec<u8>; 3])>> {
        let path = self.path.join(CHECKPOINT);
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let bytes = fs::read(&path).map_err(|error| io_error("read", &path, &error))?;
        let broken = || self.damaged(format!("its {} bytes are not a whole checkpoint", bytes.len()));
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|_| broken())?;
        let [version, history] = KEYS.map(|key| header.metadata().as_ref().and_then(|notes| notes.get(key)));
        let is_version_1 = match version.ok_or_else(broken)?.as_str() {
            "1" => true,
            VERSION => false,
            _ => return Err(self.damaged("a later release of Surefoot wrote it")),
        };
        let history = history.and_then(|text| serde_json::from_str(text).ok()).ok_or_else(broken)?;
        let file = SafeTensors::deserialize(&bytes).map_err(|_| broken())?;
        let [a, b, c] =
            TENSORS.map(|name| file.tensor(name).map(|view| view.data().to_vec()).map_err(|_| broken()));
        Ok(Some((History { is_version_1, ..history }, [a?, b?, c?])))
    }

    /// Replaces the checkpoint whole or not at all, and then the curve.
    pub fn save(&self, history: &History, state: &[Tensor; 3]) -> Result<()> {
        let failed = |why: String| Error::internal("cannot save a checkpoint", why);
        let contents = state.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()?;
        let views = contents.iter().map(|bytes| TensorView::new(Dtype::F32, vec![bytes.len() / 4], bytes));
        let notes =
            [VERSION.to_owned(), serde_json::to_string(history).map_err(|error| failed(error.to_string()))?];
        let notes = HashMap::from_iter(KEYS.map(String::from).into_iter().zip(notes));
        let file = views
            .collect::<Result<Vec<_>, _>>()
            .and_then(|views| safetensors::serialize(TENSORS.into_iter().zip(views), Some(notes)));
        fs::create_dir_all(&self.path).map_err(|error| io_error("make", &self.path, &error))?;
        replace_file(&self.path.join(CHECKPOINT), &file.map_err(|error| failed(error.to_string()))?)?;
        let curve = crate::curve::draw(&history.losses, &history.validation_losses);
        replace_file(&self.path.join(CURVE), curve.as_bytes())
    }

    pub fn finish(&self, files: [Vec<u8>; 2]) -> Result<()> {
        let mut named = ADAPTER_FILES.iter().zip(files);
        named.try_for_each(|(name, bytes)| replace_file(&self.path.join(name), &bytes))
    }
}
