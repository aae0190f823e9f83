//! Keeps with a new adapter the tokenizer and the chat template that it was trained with, if they are not its model's.

use std::fs;
use std::path::Path;

use surefoot_core::setting;
use surefoot_engine::{LoadOptions, Lora, Text};
use surefoot_files::Location;
use surefoot_tensor::{io_error, replace_file};
use surefoot_text::TextFiles;

use crate::Result;
use crate::folder::refusal;

/// The files to write into `output`. Any other that is there would be used with the adapter, and is refused.
pub(crate) fn plan(
    output: &Path,
    may_replace: bool,
    model: &Location,
    load: &LoadOptions,
) -> Result<TextFiles> {
    let mut files = match &load.lora {
        Lora::Always(start) => TextFiles::in_folder(start)?,
        _ => TextFiles::default(),
    };
    if let Text::Chat(Some(template)) = &load.text {
        files.set_template(template)?;
    }
    for (name, found) in TextFiles::in_folder(output)?.0 {
        let fix = match files.0.get(&name) {
            Some(ours) if may_replace || *ours == found => continue,
            Some(_) => &format!("Name another folder, or add {}.", setting("overwrite")),
            None if fs::read(model.folder().join(&name)).is_ok_and(|models| models == found) => continue,
            None => "Remove it, or name another folder.",
        };
        let why = format!("its {name} would be used with the adapter, and this run does not train with it");
        return Err(refusal(output, &why, fix));
    }
    Ok(files)
}

pub(crate) fn write(output: &Path, files: &TextFiles) -> Result<()> {
    files.0.iter().try_for_each(|(name, bytes)| {
        let path = output.join(name);
        fs::create_dir_all(path.parent().unwrap_or(output))
            .map_err(|error| io_error("write", &path, &error))?;
        replace_file(&path, bytes)
    })
}
