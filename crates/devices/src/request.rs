//! What the user asked to run on.

use std::fmt;
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use surefoot_core::{Error, ErrorKind, Result};

use crate::registry;

/// A way to reach a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Api {
    /// The host's processor.
    Cpu,
    /// NVIDIA's driver.
    Cuda,
    /// Vulkan.
    Vulkan,
    /// Apple's Metal.
    Metal,
    /// Direct3D 12.
    Dx12,
    /// OpenCL.
    OpenCl,
    /// AMD's ROCm. It names a card, which computes through another route.
    Rocm,
    /// DirectML. It names an adapter, which computes through Direct3D 12.
    DirectMl,
    /// A back end that the program has registered.
    Custom,
}

impl Api {
    const OF_GPUS: [Self; 7] =
        [Self::Cuda, Self::Vulkan, Self::Metal, Self::Dx12, Self::OpenCl, Self::Rocm, Self::DirectMl];

    /// The name in a device id, such as the `cuda` of `cuda:0`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
            Self::Metal => "metal",
            Self::Dx12 => "dx12",
            Self::OpenCl => "opencl",
            Self::Rocm => "rocm",
            Self::DirectMl => "directml",
            Self::Custom => "custom",
        }
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One link of a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Auto,
    Gpu,
    Cpu,
    Route(Api, Option<usize>),
    /// A UUID or its start, as typed.
    Uuid(String),
    /// In the form of [`pci_address`].
    Pci(String),
    /// A registered back end's id, with or without its number.
    Registered(String),
}

/// The devices to try, in order: `auto`, `gpu`, `cpu`, a route such as `cuda` or `vulkan:1`, a UUID,
/// a PCI address, or several of these with commas between them. The default is `auto`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request(Vec<Choice>);

static CURRENT: Mutex<Option<Request>> = Mutex::new(None);

impl Request {
    /// What was last given to [`Request::make_current`], else `SUREFOOT_DEVICE`, else `auto`.
    pub fn current() -> Result<Self> {
        if let Some(request) = CURRENT.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            return Ok(request);
        }
        match std::env::var_os("SUREFOOT_DEVICE").filter(|text| !text.is_empty()) {
            Some(text) => parse(&text.to_string_lossy(), " in SUREFOOT_DEVICE"),
            None => Ok(Self::default()),
        }
    }

    /// Makes this the process's default request.
    pub fn make_current(self) {
        *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Some(self);
    }

    /// Whether `name` has a meaning without any registered back end.
    pub(crate) fn is_built_in(name: &str) -> bool {
        choice(name).is_some()
    }

    pub(crate) fn choices(&self) -> &[Choice] {
        &self.0
    }
}

impl Default for Request {
    fn default() -> Self {
        Self(vec![Choice::Auto])
    }
}

impl FromStr for Request {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text, "")
    }
}

fn parse(text: &str, source: &str) -> Result<Request> {
    let choices = text.split(',').map(str::trim).map(|name| {
        let (lower, ids) = (name.to_ascii_lowercase(), registry::ids());
        let registered =
            ids.iter().any(|id| registry::names(&lower, id)).then_some(Choice::Registered(lower));
        choice(name).or(registered).ok_or_else(|| {
            let apis = Api::OF_GPUS.map(Api::name).into_iter().chain(ids.iter().map(String::as_str));
            let apis = apis.collect::<Vec<_>>().join(", ");
            Error::new(
                ErrorKind::Usage,
                format!("cannot use the device {name:?}{source}"),
                "that is not the name of a device",
                format!(
                    "Use auto, gpu, cpu, one of {apis} (alone or with a number, as in cuda:1), a UUID, a PCI \
                     address, or several with commas between them. `surefoot devices` lists this machine's."
                ),
            )
        })
    });
    choices.collect::<Result<_>>().map(Request)
}

fn choice(name: &str) -> Option<Choice> {
    let lower = name.to_ascii_lowercase();
    match lower.as_str() {
        "auto" => return Some(Choice::Auto),
        "gpu" => return Some(Choice::Gpu),
        "cpu" => return Some(Choice::Cpu),
        _ => {}
    }
    let (head, number) = lower.split_once(':').map_or((&*lower, None), |(head, number)| (head, Some(number)));
    if let Some(api) = Api::OF_GPUS.into_iter().find(|api| api.name() == head) {
        return match number {
            None => Some(Choice::Route(api, None)),
            Some(number) if number.starts_with('+') => None,
            Some(number) => Some(Choice::Route(api, Some(number.parse().ok()?))),
        };
    }
    let digits = uuid_digits(name);
    let is_uuid = (8..=32).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    pci_address(name).map(Choice::Pci).or_else(|| is_uuid.then(|| Choice::Uuid(name.to_owned())))
}

/// A UUID without its `GPU-` or `MIG-` and its dashes, in lower case.
pub(crate) fn uuid_digits(uuid: &str) -> String {
    let lower = uuid.to_ascii_lowercase();
    lower.strip_prefix("gpu-").or_else(|| lower.strip_prefix("mig-")).unwrap_or(&lower).replace('-', "")
}

/// `0000:01:00.0`, from an address with a domain of any width or with none.
pub(crate) fn pci_address(text: &str) -> Option<String> {
    let hex = |part: &str| u32::from_str_radix(part, 16).ok().filter(|_| !part.starts_with('+'));
    let (rest, function) = text.rsplit_once('.')?;
    let parts = rest.split(':').map(hex).collect::<Option<Vec<_>>>()?;
    let (domain, bus, slot, function) = match parts[..] {
        [bus, slot] => (0, bus, slot, hex(function)?),
        [domain, bus, slot] => (domain, bus, slot, hex(function)?),
        _ => return None,
    };
    (bus < 256 && slot < 32 && function < 8).then(|| format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Gpu => f.write_str("gpu"),
            Self::Cpu => f.write_str("cpu"),
            Self::Route(api, None) => write!(f, "{api}"),
            Self::Route(api, Some(number)) => write!(f, "{api}:{number}"),
            Self::Uuid(text) | Self::Pci(text) | Self::Registered(text) => f.write_str(text),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(Choice::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        for (typed, read) in [
            ("auto", "auto"),
            (" CUDA:1 , vulkan,cpu", "cuda:1,vulkan,cpu"),
            ("00000000:3B:00.0", "0000:3b:00.0"),
            ("3b:00.0", "0000:3b:00.0"),
            ("GPU-8932f937", "GPU-8932f937"),
            ("rocm:0,directml", "rocm:0,directml"),
        ] {
            assert_eq!(typed.parse::<Request>().unwrap().to_string(), read);
        }
    }

    #[test]
    fn an_unknown_name_lists_the_valid_ones() {
        for typed in
            ["", "tpu", "cuda:", "cuda:-1", "cuda:+1", "cuda:x", "cuda,,cpu", "cpu:0", "0", "01:20.0"]
        {
            let error = typed.parse::<Request>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Usage, "{typed}");
            assert!(error.problem().fix().contains("auto, gpu, cpu, one of cuda, vulkan"), "{error}");
        }
    }
}
