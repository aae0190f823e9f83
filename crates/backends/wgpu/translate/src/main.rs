//! Translates each `NAME.wgsl` of a folder to `NAME.msl`, as wgpu does on macOS. The crate's `variants` test writes
//! those files.

use std::error::Error;
use std::fs;

use naga::back::msl;
use naga::valid::{ShaderStages, SubgroupOperationSet, ValidationFlags, Validator};

fn translate(wgsl: &str) -> Result<String, Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(wgsl)?;
    let info = Validator::new(ValidationFlags::all(), msl::supported_capabilities())
        .subgroup_stages(ShaderStages::COMPUTE)
        .subgroup_operations(SubgroupOperationSet::all())
        .validate(&module)?;
    // That of macOS 12.
    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (text, translation) = msl::write_string(&module, &info, &options, &Default::default())?;
    translation.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(text)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("usage: translate FOLDER")?;
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "wgsl"));
    for path in &paths {
        let text = translate(&fs::read_to_string(path)?);
        fs::write(
            path.with_extension("msl"),
            text.map_err(|error| format!("{}: {error:?}", path.display()))?,
        )?;
    }
    if paths.is_empty() {
        return Err("the folder has no kernel".into());
    }
    println!("{} variants translated to MSL", paths.len());
    Ok(())
}
