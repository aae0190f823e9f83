//! Translates each `NAME.msl.wgsl` and `NAME.hlsl.wgsl` of a folder to `NAME.msl` or `NAME.hlsl`, as
//! wgpu does on macOS and Windows. The crate's `variants` test writes those files.

use std::error::Error;
use std::fs;
use std::path::Path;

use naga::back::{hlsl, msl};
use naga::valid::{ShaderStages, SubgroupOperationSet, ValidationFlags, Validator};

fn translate(wgsl: &str, to_metal: bool) -> Result<String, Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(wgsl)?;
    let capabilities = if to_metal { msl::supported_capabilities() } else { hlsl::supported_capabilities() };
    let info = Validator::new(ValidationFlags::all(), capabilities)
        .subgroup_stages(ShaderStages::COMPUTE)
        .subgroup_operations(SubgroupOperationSet::all())
        .validate(&module)?;
    if to_metal {
        // That of macOS 12.
        let options = msl::Options { lang_version: (2, 4), ..Default::default() };
        let (text, translation) = msl::write_string(&module, &info, &options, &Default::default())?;
        translation.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
        return Ok(text);
    }
    // Without subgroups a kernel must suit the compiler that comes with Windows.
    let shader_model =
        if wgsl.contains("subgroup_size") { hlsl::ShaderModel::V6_4 } else { hlsl::ShaderModel::V5_1 };
    let (options, mut text) = (hlsl::Options { shader_model, ..Default::default() }, String::new());
    let reflection =
        hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None)?;
    reflection.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(text)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("usage: translate FOLDER")?;
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "wgsl"));
    let is_metal = |path: &Path| path.to_string_lossy().ends_with(".msl.wgsl");
    for path in &paths {
        let text = translate(&fs::read_to_string(path)?, is_metal(path));
        fs::write(path.with_extension(""), text.map_err(|error| format!("{}: {error:?}", path.display()))?)?;
    }
    let metal = paths.iter().filter(|path| is_metal(path)).count();
    if metal == 0 || metal == paths.len() {
        return Err("the folder lacks the variants of one language".into());
    }
    println!("{metal} variants translated to MSL, and {} to HLSL", paths.len() - metal);
    Ok(())
}
