//! The files of a repository that a vision tower needs.

use surefoot_core::Result;
use surefoot_files::folder::CONFIG;
use surefoot_files::hub::Snapshot;
use surefoot_files::{Images, Location, Need};

use super::finding::mmproj_files;
use super::settings::{PROCESSOR_FILES, read_json};
use crate::Checkpoint;

/// The image processor's settings, if config.json has a tower.
pub fn processor_files(snapshot: &mut Snapshot) -> Result<()> {
    let is_wanted = snapshot.need() == Need::Everything && snapshot.images() != Images::Off;
    if is_wanted && read_json(&snapshot.folder().join(CONFIG), CONFIG)?.get("vision_config").is_some() {
        PROCESSOR_FILES.into_iter().try_for_each(|name| snapshot.get_optional(name).map(drop))?;
    }
    Ok(())
}

/// The one of `names` that is the GGUF `model`'s tower, in its folder or at the top. Of a model that has only its header, that too.
pub fn mmproj(snapshot: &mut Snapshot, names: &[String], model: &Location) -> Result<()> {
    let (folder, need) = (snapshot.folder(), snapshot.need());
    let is_header = !model.path().starts_with(&folder);
    if snapshot.images() == Images::Off || !(need == Need::Everything || need == Need::Headers && is_header) {
        return Ok(());
    }
    let own = names
        .iter()
        .find(|name| model.path().ends_with(name))
        .map_or(folder.clone(), |name| folder.join(name));
    let mut paths = Vec::from_iter(names.iter().map(|name| folder.join(name)));
    paths.retain(|path| [own.parent(), Some(&folder)].contains(&path.parent()));
    let best = mmproj_files(&own, paths).into_iter().next();
    let takes_one = || Checkpoint::open_headers(model).is_ok_and(|it| it.takes_mmproj());
    match names.iter().find(|name| Some(folder.join(name)) == best) {
        Some(name) if snapshot.is_online() && takes_one() => match is_header {
            true => snapshot.headers(std::slice::from_ref(name)).map(drop),
            false => snapshot.get(name).map(drop),
        },
        // The Hub is then asked.
        None if !snapshot.is_online() && snapshot.images() == Images::Required && takes_one() => {
            Err(snapshot.lacks("mmproj file"))
        }
        _ => Ok(()),
    }
}
