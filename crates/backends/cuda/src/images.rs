//! The kernels as they are embedded: compiled ahead for each generation of card, and compressed.

use std::io::{self, Read};
use std::path::Path;
use std::{env, fs};

use ruzstd::decoding::StreamingDecoder;
use surefoot_core::{Error, Result, setting};
use surefoot_gpu::cannot_open;

use crate::nvrtc::{self, is_ptx};
use crate::target::Generation;

/// Names an image to run in place of the card's own, so that a new card can test an old one's kernels.
const IMAGE_VARIABLE: &str = "SUREFOOT_CUDA_IMAGE";

/// Names a folder of kernel sources to compile when the device is opened, or a cubin made of them, for tuning.
const SOURCES_VARIABLE: &str = "SUREFOOT_CUDA_SOURCES";

/// The kernels for one kind of card.
#[derive(Debug)]
pub struct Image {
    /// The compiler's name for its target: `sm_` for machine code, `compute_` for PTX.
    pub name: &'static str,
    capability: [usize; 2],
    pub(crate) generation: Generation,
    compressed: &'static [u8],
}

macro_rules! image {
    ($name:literal, $capability:expr, $generation:ident) => {
        Image {
            name: $name,
            capability: $capability,
            generation: Generation::$generation,
            compressed: include_bytes!(concat!("../compiled/", $name, ".zst")),
        }
    };
}

/// Every image. A card gets the first that it can run.
pub static IMAGES: [Image; 7] = [
    image!("sm_120", [12, 0], Ampere),
    image!("sm_100", [10, 0], Ampere),
    image!("sm_90a", [9, 0], Hopper),
    image!("sm_80", [8, 0], Ampere),
    image!("sm_75", [7, 5], Turing),
    image!("compute_80", [8, 0], Ampere),
    image!("compute_75", [7, 5], Turing),
];

impl Image {
    /// Machine code runs within its major version; the driver compiles PTX for any later card.
    fn runs_on(&self, capability: [usize; 2]) -> bool {
        self.capability <= capability && (is_ptx(self.name) || self.capability[0] == capability[0])
    }

    fn best(capability: [usize; 2], named: Option<&str>, id: &str) -> Result<&'static Self> {
        let mut usable = IMAGES.iter().filter(|image| image.runs_on(capability));
        let names: Vec<_> = usable.clone().map(|image| image.name).collect();
        usable.find(|image| named.is_none_or(|name| name == image.name)).ok_or_else(|| {
            if let Some(name) = named.filter(|_| !names.is_empty()) {
                let fix = format!("Unset it, or name one of {}.", names.join(", "));
                return cannot_open(id, format!("{IMAGE_VARIABLE} is {name:?}"), fix);
            }
            let [major, minor] = capability;
            let why = format!("it has compute capability {major}.{minor}, and the kernels need 7.5");
            cannot_open(id, why, format!("Use {}.", setting("device").to("vulkan")))
        })
    }

    pub(crate) fn choose(capability: [usize; 2], id: &str) -> Result<&'static Self> {
        Self::best(capability, env::var(IMAGE_VARIABLE).ok().filter(|name| !name.is_empty()).as_deref(), id)
    }

    /// The name that the user sees.
    pub(crate) fn label(&self) -> &'static str {
        self.name.trim_end_matches('a')
    }

    /// Whether its kernels wait for their inputs themselves, and so may be started early.
    pub(crate) fn awaits_inputs(&self) -> bool {
        self.capability >= [9, 0]
    }

    fn embedded(&self) -> Result<Vec<u8>> {
        let mut code = vec![];
        StreamingDecoder::new(self.compressed)
            .map_err(io::Error::other)
            .and_then(|mut decoder| decoder.read_to_end(&mut code))
            .map_err(|error| {
                Error::internal(format!("cannot unpack the {} kernels", self.name), error.to_string())
            })?;
        Ok(code)
    }

    /// A cubin, or PTX that ends in a zero.
    pub(crate) fn code(&self) -> Result<Vec<u8>> {
        match env::var_os(SOURCES_VARIABLE) {
            Some(cubin) if Path::new(&cubin).is_file() => fs::read(&cubin).map_err(|error| {
                cannot_open("cuda", format!("{SOURCES_VARIABLE} cannot be read: {error}"), "Unset it.")
            }),
            Some(sources) => nvrtc::compile(sources.as_ref(), self.name),
            None => self.embedded(),
        }
    }
}

/// Whether a card of this compute capability gets kernels that have yet to be compiled.
pub fn must_compile(capability: [usize; 2]) -> bool {
    let has_sources = env::var_os(SOURCES_VARIABLE).is_some_and(|path| Path::new(&path).is_dir());
    has_sources || Image::choose(capability, "cuda").is_ok_and(|image| is_ptx(image.name))
}

/// A hash of the sources and the compiler's options, by which stale images are noticed.
pub fn fingerprint(sources: &Path) -> io::Result<String> {
    let mut paths = fs::read_dir(sources)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut text = nvrtc::OPTIONS.concat().into_bytes();
    for path in paths {
        text.extend(fs::read(path)?);
    }
    // FNV-1a, which no release of Rust can change. A checkout on Windows may have other line ends.
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Ok(format!("{:016x}", text.iter().filter(|&&byte| byte != b'\r').fold(0xcbf2_9ce4_8422_2325, mix)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_fresh_and_small() {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
        let (now, compiled) = (fingerprint(&sources).unwrap(), include_str!("../compiled/fingerprints"));
        for image in &IMAGES {
            let line = format!("{} {now}", image.name);
            assert!(
                compiled.lines().any(|made| made == line),
                "{} is stale: run `cargo xtask kernels`",
                image.name
            );
            let code = image.embedded().unwrap();
            assert!(if is_ptx(image.name) { code.ends_with(b"\0") } else { code.starts_with(b"\x7fELF") });
            // See `stream_16` in `kernels/instructions.cuh`.
            let is_illegal = |bytes: &[u8; 16]| {
                let bits = u128::from_le_bytes(*bytes);
                (bits & 0xfff, bits >> 64 & 0xffff_ffc0) == (0xdae, 0x0b90_1c40)
            };
            let has_illegal =
                image.generation == Generation::Hopper && code.as_chunks().0.iter().any(is_illegal);
            assert!(
                !has_illegal,
                "ptxas has split the address of a copy with a cache hint in {}",
                image.name
            );
        }
        assert!(IMAGES.iter().map(|image| image.compressed.len()).sum::<usize>() < 15_000_000);
    }

    #[test]
    fn each_card_gets_code_that_it_can_run() {
        let cards = [
            ([7, 5], "sm_75"),
            ([8, 0], "sm_80"),
            ([8, 9], "sm_80"),
            ([9, 0], "sm_90a"),
            ([10, 3], "sm_100"),
            ([11, 0], "compute_80"),
            ([12, 1], "sm_120"),
            ([13, 0], "compute_80"),
        ];
        for (capability, name) in cards {
            assert_eq!(Image::best(capability, None, "cuda:0").unwrap().name, name);
        }
        assert_eq!(Image::best([9, 0], Some("compute_75"), "cuda:0").unwrap().name, "compute_75");
        let refusal = |capability, named| Image::best(capability, named, "cuda:0").unwrap_err().to_string();
        assert!(refusal([7, 0], None).contains("compute capability 7.0"));
        assert!(refusal([9, 0], Some("sm_75")).contains("one of sm_90a, compute_80, compute_75"));
    }
}
