//! Compiles the CUDA kernels into the images that the back end embeds. Needs NVRTC and `zstd`.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use surefoot_cuda::images::{IMAGES, fingerprint};
use surefoot_cuda::nvrtc;

use crate::Failure;

/// Compiles the images in `names`, or with none given, all that are stale.
pub fn compile(names: &[String]) -> Result<(), Failure> {
    if let Some(unknown) = names.iter().find(|&name| IMAGES.iter().all(|image| image.name != name)) {
        let known: Vec<_> = IMAGES.iter().map(|image| image.name).collect();
        return Err(format!("there is no image {unknown:?}; there are {}", known.join(", ")).into());
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/backends/cuda");
    let (sources, record) = (root.join("kernels"), root.join("compiled/fingerprints"));
    let now = fingerprint(&sources)?;
    let mut lines: Vec<String> = fs::read_to_string(&record)?.lines().map(str::to_owned).collect();
    for image in &IMAGES {
        let line = format!("{} {now}", image.name);
        if if names.is_empty() { lines.contains(&line) } else { !names.iter().any(|name| name == image.name) }
        {
            continue;
        }
        let path = root.join(format!("compiled/{}.zst", image.name));
        compress(&nvrtc::compile(&sources, image.name)?, &path)?;
        println!("{}: {} bytes", image.name, fs::metadata(path)?.len());
        lines.retain(|old| old.split(' ').next() != Some(image.name));
        lines.push(line);
        lines.sort();
        fs::write(&record, lines.join("\n") + "\n")?;
    }
    Ok(())
}

fn compress(code: &[u8], path: &Path) -> Result<(), Failure> {
    let mut zstd = Command::new("zstd")
        .args(["-19", "--quiet", "--force", "-o"])
        .arg(path)
        .stdin(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run zstd: {error}"))?;
    zstd.stdin.take().ok_or("zstd has no input")?.write_all(code)?;
    if zstd.wait()?.success() { Ok(()) } else { Err("zstd failed".into()) }
}
