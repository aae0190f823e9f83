//! Where a tower's settings are read from: a folder's JSON files, or the keys of an `mmproj` file.

use std::path::Path;

use surefoot_core::{ErrorKind, Result};
use surefoot_files::gguf::Metadata;
use surefoot_files::message::damaged;
use surefoot_files::text_file;
use surefoot_images::Filter;

use super::spec::Processor;
use super::tiling::Resizing;
use crate::Checkpoint;
use crate::config::Config;

/// transformers 5 keeps the image processor's settings in the second, and earlier versions in the first.
pub(super) const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

pub(super) struct Folder<'a> {
    /// All of config.json.
    pub model: Config<'a>,
    /// Its `vision_config`.
    pub vision: Config<'a>,
    /// The image processor's. What it lacks is as in the published models.
    pub processor: Config<'a>,
}

/// A JSON object; an empty one if the file is not there. Errors about its keys name `file`.
pub(super) fn read_json<'a>(path: &Path, file: &'a str) -> Result<Config<'a>> {
    let values = match text_file::present(path) {
        true => {
            text_file::parse_json(path, &text_file::read(path, text_file::SETTINGS_LIMIT, ErrorKind::Model)?)?
        }
        false => Default::default(),
    };
    Ok(Config { file, values })
}

impl<'a> Folder<'a> {
    pub fn read(folder: &Path, model: Config<'a>) -> Result<Self> {
        let [older, newer] = PROCESSOR_FILES.map(|name| read_json(&folder.join(name), name));
        let newer = newer?.object("image_processor")?;
        let processor = if newer.values.is_empty() { older? } else { newer };
        Ok(Self { vision: model.object("vision_config")?, model, processor })
    }

    /// With the filter that the settings name, or else this one.
    pub fn processor(&self, resizing: Resizing, filter: Filter) -> Result<Processor> {
        let settings = &self.processor;
        for key in ["do_resize", "do_rescale"] {
            if settings.flag(key)? == Some(false) {
                return Err(settings.refuse(key));
            }
        }
        if settings.number("rescale_factor")?.is_some_and(|factor| (factor * 255.0 - 1.0).abs() > 1e-4) {
            return Err(settings.refuse("rescale_factor"));
        }
        // The numbers are pillow's.
        let filter = match settings.size("resample")? {
            None => filter,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(_) => return Err(settings.refuse("resample")),
        };
        if settings.flag("do_normalize")? == Some(false) {
            return Ok(Processor { resizing, filter, mean: [0.0; 3], deviation: [1.0; 3] });
        }
        let channels = [settings.floats("image_mean")?, settings.floats("image_std")?];
        with_channels(Processor::centred(resizing, filter), channels, settings.file)
    }

    pub fn rope_base(&self) -> Result<Option<f32>> {
        self.vision.object("rope_parameters")?.float("rope_theta")
    }
}

fn with_channels(mut processor: Processor, given: [Option<Vec<f32>>; 2], file: &str) -> Result<Processor> {
    for (own, given) in [&mut processor.mean, &mut processor.deviation].into_iter().zip(given) {
        let wrong = |_| damaged(file, "an image's mean or deviation does not have three channels");
        *own = given.map_or(Ok(*own), <[f32; 3]>::try_from).map_err(wrong)?;
    }
    Ok(processor)
}

pub(super) struct Keys<'a> {
    pub metadata: &'a Metadata,
    /// The language model that the file is for.
    pub model: &'a Checkpoint,
}

impl Keys<'_> {
    /// A file that also has a tower for sound has the second key.
    pub fn projector_type(&self) -> Result<Option<&str>> {
        Ok(self
            .metadata
            .string("clip.projector_type")?
            .or(self.metadata.string("clip.vision.projector_type")?))
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.metadata.integer(&format!("clip.vision.{key}"))
    }

    pub fn required(&self, key: &str) -> Result<usize> {
        self.size(key)?
            .ok_or_else(|| damaged(self.metadata.file(), format!("it has no key clip.vision.{key}")))
    }

    pub fn epsilon(&self) -> Result<f32> {
        Ok(self.metadata.float("clip.vision.attention.layer_norm_epsilon")?.unwrap_or(1e-6))
    }

    pub fn processor(&self, resizing: Resizing, filter: Filter) -> Result<Processor> {
        let [mean, deviation] =
            ["mean", "std"].map(|key| self.metadata.floats(&format!("clip.vision.image_{key}")));
        with_channels(Processor::centred(resizing, filter), [mean?, deviation?], self.metadata.file())
    }

    /// A list in the language model's own file.
    pub fn of_model(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let key = format!("{}.{key}", self.model.family().architecture);
        self.model.metadata().map_or(Ok(None), |metadata| metadata.integers(&key))
    }
}
