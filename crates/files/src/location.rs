//! Where a model's files lie on this machine. Files are told apart by their content, not by their names.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use surefoot_core::{Error, Result};

use crate::disk::{self, File};
use crate::message::{cannot_open, on_command_line, printable, refuse_impostor, shown};
use crate::text_file::present;

/// A model on the local disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A folder as transformers saves it: config.json, safetensors and tokenizer files.
    Folder(PathBuf),
    /// One safetensors file. Its config and tokenizer files lie beside it.
    Safetensors(PathBuf),
    /// A GGUF file, or one part of a split one.
    Gguf(PathBuf),
}

impl Location {
    /// Looks at what is at `path`. A folder with no safetensors and one GGUF model stands for that model.
    pub fn of_path(path: &Path) -> Result<Self> {
        let unreadable =
            |error: io::Error| refusal(path, error.to_string(), "Check the path and its permissions.");
        let metadata = disk::metadata(path).map_err(unreadable)?;
        if metadata.is_dir() {
            return Self::of_folder(path, &files_in(path).map_err(unreadable)?);
        }
        if !metadata.is_file() {
            return Err(refusal(path, "it is a pipe or a device", "Save the model to a file first."));
        }
        let head = head(path).map_err(unreadable)?;
        match head.as_slice() {
            // The GGUF reader explains the formats that came before it.
            [b'G', b'G', b'U', b'F', ..] | [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
                Ok(Self::Gguf(path.to_owned()))
            }
            // A header's length, which is far below 4 GB, and then the start of its JSON.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors(path.to_owned())),
            short if short.len() <= 8 => {
                let why =
                    format!("it is cut short: at least 9 bytes are expected, and it has {}", short.len());
                Err(refusal(path, why, "Download or copy it again."))
            }
            _ => {
                refuse_impostor(&shown(path), &head)?;
                let fix = "Name a model's folder, or one of those files.";
                Err(refusal(path, "it is neither GGUF nor safetensors", fix))
            }
        }
    }

    /// The folder or the file.
    pub fn path(&self) -> &Path {
        let (Self::Folder(path) | Self::Safetensors(path) | Self::Gguf(path)) = self;
        path
    }

    /// The folder itself, or the one that holds the file.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Folder(path) => path,
            Self::Safetensors(path) | Self::Gguf(path) => {
                path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
            }
        }
    }

    fn of_folder(folder: &Path, files: &[PathBuf]) -> Result<Self> {
        if has_safetensors(files) {
            return Ok(Self::Folder(folder.to_owned()));
        }
        match gguf_models(files).as_slice() {
            [] if ["config.json", "tokenizer.json", "tokenizer_config.json"]
                .iter()
                .any(|name| present(&folder.join(name))) =>
            {
                Ok(Self::Folder(folder.to_owned()))
            }
            [] => Err(refusal(
                folder,
                "it holds no config.json, no safetensors and no GGUF file",
                &format!(
                    "Name the model's own folder.{}",
                    on_command_line(" `surefoot models DIR` lists the models under a folder.")
                ),
            )),
            [only] => Self::of_path(only),
            several => {
                let names: Vec<_> = several.iter().map(|path| printable(&file_name(path))).collect();
                let why = format!("it holds {} GGUF models ({})", names.len(), names.join(", "));
                Err(refusal(folder, why, "Name one of these files."))
            }
        }
    }
}

/// Enough of a file's start to tell what it is.
const HEAD_BYTES: usize = 256;

fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok(head)
}

fn refusal(path: &Path, why: impl Into<String>, fix: &str) -> Error {
    cannot_open(&shown(path), why, fix)
}

/// A path's last part, as text.
pub fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Whether `name` is that of something directly in a folder, on any system.
pub fn is_plain_name(name: &str) -> bool {
    !name.trim_matches(['.', ' ']).is_empty()
        && !name.contains(|c: char| c.is_control() || "/\\:".contains(c))
}

/// What is directly in a folder, sorted; nothing if it cannot be read.
pub(crate) fn within(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The files directly in a folder, sorted, less hidden ones (macOS leaves `._NAME` beside copies).
pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = disk::entries(folder)?;
    files.retain(|path| {
        !file_name(path).starts_with('.') && disk::metadata(path).is_ok_and(|it| it.is_file())
    });
    files.sort();
    Ok(files)
}

/// Whether any of `files` is named as safetensors.
pub fn has_safetensors(files: &[PathBuf]) -> bool {
    files.iter().any(|path| path.extension().is_some_and(|extension| extension == "safetensors"))
}

/// One path for each GGUF model among sorted `files`: the first part that is there of a split one.
pub fn gguf_models(files: &[PathBuf]) -> Vec<PathBuf> {
    let is_gguf = |path: &&PathBuf| {
        let name = file_name(path);
        // A damaged file with the right name is kept, so that opening it says what is wrong with it.
        !is_side_file(&name)
            && (has_gguf_extension(&name) || head(path).is_ok_and(|head| head.starts_with(b"GGUF")))
    };
    let mut models: Vec<_> = files.iter().filter(is_gguf).cloned().collect();
    models.dedup_by_key(|path| {
        let name = file_name(path);
        Part::of(&name).map_or_else(|| name.to_string(), |part| part.name(1))
    });
    models
}

/// Whether a name ends in `.gguf`, in either case.
pub fn has_gguf_extension(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Vision projectors, importance matrices and draft heads are GGUF files that lie beside models without being one.
pub(crate) fn is_side_file(name: &str) -> bool {
    const DRAFT_HEADS: [&str; 4] = ["mtp-", "dflash-", "dspark-", "eagle3-"];
    let name = name.rsplit('/').next().unwrap_or(name);
    let lower = name.to_ascii_lowercase();
    lower.contains("mmproj")
        || lower.starts_with("imatrix")
        || lower.ends_with(".imatrix.gguf")
        || DRAFT_HEADS.iter().any(|prefix| name.starts_with(prefix))
}

/// A name of the form `STEM-00002-of-00003.gguf`.
pub struct Part<'a> {
    pub(crate) stem: &'a str,
    /// How many parts there are.
    pub count: u32,
}

impl<'a> Part<'a> {
    /// `None` for a name of any other form.
    pub fn of(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let five_digits = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        let count =
            count.parse().ok().filter(|&value| value > 0 && five_digits(count) && five_digits(number))?;
        Some(Self { stem, count })
    }

    /// The name of part `number`, counted from 1.
    pub fn name(&self, number: u32) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}
