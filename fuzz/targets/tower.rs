//! A vision tower's settings, over a tiny model of each kind: as config.json, as the processor's, and as an `mmproj` header.

#![no_main]

use std::fs;
use std::path::Path;

use surefoot_core::{ErrorKind, Result};
use surefoot_files::Location;
use surefoot_images::Image;
use surefoot_models::Checkpoint;

const MODELS: [&str; 4] = ["smolvlm", "gemma3", "gemma4", "qwen3_5"];
const FILES: [&str; 3] = ["config.json", "processor_config.json", "mmproj.gguf"];

/// Stands in for the tensors, so that every mutation lands in the header.
const DATA: &[u8] = &[0x3c; 256 << 10];

fn see(model: &Path, changed: &Path) -> Result<()> {
    let checkpoint = Checkpoint::open(&Location::of_path(model)?)?;
    let tower = match changed.extension().is_some_and(|it| it == "gguf") {
        true => Some(checkpoint.tower_in(changed)?),
        false => checkpoint.tower(&Location::Folder(changed.with_file_name("")))?,
    };
    let (Some(tower), image) = (tower, Image::from_rgb(7, 5, vec![9; 105])?) else { return Ok(()) };
    let tiling = tower.tiling(&image)?;
    if tiling.tiles() * tiling.tile_tokens() < 1000 {
        tower.patches(&tower.tiles(&image, &tiling)?[0], &tiling, &mut Default::default());
        tower.angles(&tiling, 0..tiling.tile_tokens(), [3, 4096])?;
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let fixtures =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/surefoot/tests/library/fixtures/vision");
    for (model, file) in MODELS.iter().flat_map(|it| FILES.map(|file| (fixtures.join(it), file))) {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(model.join(FILES[0]), folder.path().join(FILES[0])).unwrap();
        let data = if file == FILES[2] { DATA } else { &[] };
        fs::write(folder.path().join(file), [bytes, data].concat()).unwrap();
        if let Err(error) = see(&model, &folder.path().join(file)) {
            assert!(
                [ErrorKind::Model, ErrorKind::Input, ErrorKind::Shape].contains(&error.kind()),
                "{error}"
            );
        }
    }
});
