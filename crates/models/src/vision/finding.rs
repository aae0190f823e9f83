//! Finds a model's tower: among its own safetensors, or in an `mmproj` file.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use surefoot_core::Result;
use surefoot_files::folder::CONFIG;
use surefoot_files::gguf::Gguf;
use surefoot_files::location::{file_name, files_in, has_gguf_extension};
use surefoot_files::message::{quoted, shown, unsupported};
use surefoot_files::{Location, StoredTensor};

use super::Tower;
use super::graph::Tensors;
use super::settings::{Folder, Keys, read_json};
use super::towers::{KINDS, Kind};
use crate::Checkpoint;

/// In the order in which they are preferred. F16 has the most bits of those that are half of F32's size.
const PRECISIONS: [&str; 4] = ["f16", "bf16", "f32", "q8_0"];

/// Those of `paths` that are `mmproj` files, with those first whose names have most of the words in the `model`'s.
pub(super) fn mmproj_files(model: &Path, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let words =
        |path: &Path| Vec::from_iter(file_name(path).to_lowercase().split(['-', '.']).map(str::to_owned));
    paths.retain(|path| {
        has_gguf_extension(&file_name(path)) && file_name(path).to_lowercase().contains("mmproj")
    });
    let of_model = words(model);
    paths.sort_by_cached_key(|path| {
        let own = words(path);
        let shared =
            own.iter().filter(|word| of_model.contains(word) && !PRECISIONS.contains(&word.as_str()));
        let precision = PRECISIONS.iter().position(|name| own.iter().any(|word| word == name));
        (
            path.parent() != model.parent(),
            Reverse(shared.count()),
            precision.unwrap_or(usize::MAX),
            path.clone(),
        )
    });
    paths
}

impl Checkpoint {
    /// Whether an `mmproj` file could belong to it.
    pub fn takes_mmproj(&self) -> bool {
        KINDS.iter().any(|kind| kind.architectures.contains(&self.family().architecture))
    }

    /// Its tower, if it has one. It was opened from `location`.
    pub fn tower(&self, location: &Location) -> Result<Option<Tower>> {
        match location {
            Location::Gguf(_) if self.takes_mmproj() => self.tower_beside(location),
            Location::Gguf(_) => Ok(None),
            _ => self.own_tower(location.folder()),
        }
    }

    fn own_tower(&self, folder: &Path) -> Result<Option<Tower>> {
        let (path, file) = (folder.join(CONFIG), shown(&folder.join(CONFIG)));
        let config = read_json(&path, &file)?;
        let Some(name) = config.text("model_type")?.filter(|_| config.get("vision_config").is_some()) else {
            return Ok(None);
        };
        let kind = KINDS.into_iter().find(|kind| kind.model_types.contains(&name));
        let kind = kind.ok_or_else(|| unknown_tower(self.name(), name))?;
        let renamed = |tensor: &StoredTensor| {
            let name = tensor.name().strip_prefix("model.").unwrap_or(tensor.name());
            // SigLIP's head is for comparing images with texts.
            let is_own =
                kind.prefixes.iter().any(|start| name.starts_with(start)) && !name.contains(".head.");
            let renames = kind.renames.iter().copied().flatten();
            is_own.then(|| {
                (renames.fold(name.to_owned(), |name, (old, new)| name.replace(old, new)), tensor.clone())
            })
        };
        let tensors = Tensors {
            file: self.name().to_owned(),
            by_name: self.all_tensors().filter_map(renamed).collect(),
        };
        if tensors.by_name.is_empty() {
            return Ok(None);
        }
        let spec = (kind.from_folder)(&mut Folder::read(folder, config)?, &tensors)?;
        Tower::new(kind, spec, tensors, self).map(Some)
    }

    /// A folder may have the files of many models, so those for another kind or width are passed over.
    fn tower_beside(&self, model: &Location) -> Result<Option<Tower>> {
        let folder = model.folder();
        // A repository may keep each of a model's formats in a folder of that name, and one tower above them.
        let is_for_format = file_name(model.path()).contains(&*file_name(folder));
        let folders = [folder].into_iter().chain(folder.parent().filter(|_| is_for_format));
        let paths = folders.flat_map(|folder| files_in(folder).unwrap_or_default()).collect();
        let mut damage = None;
        for path in mmproj_files(&folder.join(&*file_name(model.path())), paths) {
            let suits = Gguf::read_metadata(&path).and_then(|metadata| {
                let keys = Keys { metadata: &metadata, model: self };
                Ok(self.kind_in(&keys).is_ok() && keys.size("projection_dim")? == Some(self.spec().hidden))
            });
            match suits {
                Ok(true) => return self.tower_in(&path).map(Some),
                Ok(false) => (),
                Err(error) => damage = damage.or(Some(error)),
            }
        }
        damage.map_or(Ok(None), Err)
    }

    fn kind_in(&self, keys: &Keys) -> Result<&'static Kind> {
        let (file, fix) = (keys.metadata.file(), "Name the mmproj file that was published with this model.");
        let name =
            keys.projector_type()?.ok_or_else(|| unsupported(file, "it holds no vision tower", fix))?;
        match KINDS.into_iter().find(|kind| kind.projector_type == name) {
            Some(kind) if kind.architectures.contains(&self.family().architecture) => Ok(kind),
            Some(_) => {
                let why = format!("its tower is {}, and the model is {}", quoted(name), self.family().name);
                Err(unsupported(file, why, fix))
            }
            None => Err(unknown_tower(file, name)),
        }
    }

    /// The tower in an `mmproj` file, which must be for this model.
    pub fn tower_in(&self, path: &Path) -> Result<Tower> {
        let Gguf { metadata, tensors, .. } = Gguf::read(path, self.extent())?;
        let keys = Keys { metadata: &metadata, model: self };
        let kind = self.kind_in(&keys)?;
        let is_for_sound = |name: &str| name.starts_with("a.") || name.starts_with("mm.a.");
        let named = tensors.into_iter().map(|tensor| (tensor.name().to_owned(), tensor));
        let by_name = named.filter(|(name, _)| !is_for_sound(name)).collect();
        let tensors = with_up_before_down(Tensors { file: metadata.file().to_owned(), by_name });
        Tower::new(kind, (kind.from_gguf)(&keys, &tensors)?, tensors, self)
    }
}

/// Early files of Gemma 3 and SmolVLM have the names of a feed-forward block's two matrices the wrong way round.
fn with_up_before_down(tensors: Tensors) -> Tensors {
    let inputs = |module: &str| tensors.side(&format!("v.blk.0.{module}.weight"), 1).ok();
    if inputs("ffn_up") == inputs("attn_q") || inputs("ffn_down") != inputs("attn_q") {
        return tensors;
    }
    let swapped = |name: String| match name.contains("ffn_up") {
        true => name.replace("ffn_up", "ffn_down"),
        false => name.replace("ffn_down", "ffn_up"),
    };
    Tensors {
        by_name: tensors.by_name.into_iter().map(|(name, it)| (swapped(name), it)).collect(),
        ..tensors
    }
}

fn unknown_tower(file: &str, name: &str) -> surefoot_core::Error {
    let why = format!("the vision tower of {} is not supported", quoted(name));
    unsupported(file, why, "Use Qwen 3.5, Gemma 3, Gemma 4 or SmolVLM for images.")
}
