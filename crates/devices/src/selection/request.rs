//! What the user asked to run on, and the names that a program may add to those.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::{Backend, Error, ErrorKind, Result, Spelling};

use crate::probes::ids::{names, pci_address, uuid_digits};
use crate::probes::{Api, registry};

/// Names a device, or a class of them. Each link of a [`Request`] is one selector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Selector {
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
    /// Two or more of the others, but for `auto`, which a model spans.
    Together(Vec<Selector>),
}

/// The devices to try, in order: `auto`, `gpu`, `cpu`, a route such as `cuda` or `vulkan:1`, a UUID,
/// a PCI address, or several of these with commas between them. The default is `auto`. Devices that are joined by
/// `+` hold a model together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request(Vec<Selector>);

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

    pub(crate) fn selectors(&self) -> &[Selector] {
        &self.0
    }
}

impl Selector {
    /// The devices that it joins, or itself.
    pub(crate) fn parts(&self) -> &[Self] {
        if let Self::Together(parts) = self { parts } else { std::slice::from_ref(self) }
    }
}

impl Default for Request {
    fn default() -> Self {
        Self(vec![Selector::Auto])
    }
}

impl FromStr for Request {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text, "")
    }
}

fn parse(text: &str, source: &str) -> Result<Request> {
    let single = |name: &str| {
        let (lower, ids) = (name.to_ascii_lowercase(), registry::ids());
        let registered = ids.iter().any(|id| names(&lower, id)).then_some(Selector::Registered(lower));
        selector(name).or(registered).ok_or_else(|| {
            let apis = Api::OF_GPUS.map(Api::name).into_iter().chain(ids.iter().map(String::as_str));
            let apis = apis.collect::<Vec<_>>().join(", ");
            let is_command = Spelling::current() == Spelling::Flags;
            let hint = if is_command { " `surefoot devices` lists this machine's." } else { "" };
            Error::new(
                ErrorKind::Usage,
                format!("cannot use the device {name:?}{source}"),
                "that is not the name of a device",
                format!(
                    "Use auto, gpu, cpu, one of {apis} (alone or with a number, as in cuda:1), a UUID, a PCI \
                     address, or several with commas or + between them.{hint}"
                ),
            )
        })
    };
    let link = |link: &str| {
        let mut parts = link.split('+').map(str::trim).map(single).collect::<Result<Vec<_>>>()?;
        let why = match &parts[..] {
            [_] => return Ok(parts.remove(0)),
            _ if parts.contains(&Selector::Auto) => "auto chooses its devices by itself",
            _ if (1..parts.len()).any(|at| parts[..at].contains(&parts[at])) => "it names a device twice",
            _ => return Ok(Selector::Together(parts)),
        };
        let what = format!("cannot use the devices {:?}{source}", link.trim());
        Err(Error::new(ErrorKind::Usage, what, why, "Name each device once, as in cuda:0+cuda:1+cpu."))
    };
    text.split(',').map(link).collect::<Result<_>>().map(Request)
}

fn selector(name: &str) -> Option<Selector> {
    let lower = name.to_ascii_lowercase();
    match lower.as_str() {
        "auto" => return Some(Selector::Auto),
        "gpu" => return Some(Selector::Gpu),
        "cpu" => return Some(Selector::Cpu),
        _ => {}
    }
    let (head, number) = lower.split_once(':').map_or((&*lower, None), |(head, number)| (head, Some(number)));
    if let Some(api) = Api::OF_GPUS.into_iter().find(|api| api.name() == head) {
        return match number {
            None => Some(Selector::Route(api, None)),
            Some(number) => Some(Selector::Route(api, Some(number.parse().ok()?))),
        };
    }
    let digits = uuid_digits(name);
    let is_uuid = (8..=32).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    pci_address(name).map(Selector::Pci).or_else(|| is_uuid.then(|| Selector::Uuid(name.to_owned())))
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Gpu => f.write_str("gpu"),
            Self::Cpu => f.write_str("cpu"),
            Self::Route(api, None) => write!(f, "{api}"),
            Self::Route(api, Some(number)) => write!(f, "{api}:{number}"),
            Self::Uuid(text) | Self::Pci(text) | Self::Registered(text) => f.write_str(text),
            Self::Together(parts) => {
                f.write_str(&parts.iter().map(Self::to_string).collect::<Vec<_>>().join("+"))
            }
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(Selector::to_string).collect::<Vec<_>>().join(","))
    }
}

/// Adds an open back end to the inventory for as long as the process lives.
///
/// Its id has the form `npu:0`, and both that and `npu` then select it. It is scored by its kind and its
/// memory like any other device, so `auto` may choose it, and it takes the same known-answer test.
pub fn register(backend: Arc<dyn Backend>) -> Result<()> {
    let id = backend.describe().id;
    let refuse = |why: &str| {
        let fix = "Give it an id of its own, in lower case and with a number, such as npu:0.";
        Err(Error::new(ErrorKind::Usage, format!("cannot register {id:?}"), why, fix))
    };
    let is_word = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c))
    };
    let is_number = |number: &str| number.parse::<u32>().is_ok_and(|value| value.to_string() == number);
    let Some((name, _)) = id.split_once(':').filter(|&(name, number)| is_word(name) && is_number(number))
    else {
        return refuse("that is not the form of an id");
    };
    if selector(name).is_some() {
        return refuse("that name is Surefoot's own");
    }
    if registry::add(id.clone(), backend) { Ok(()) } else { refuse("another back end has that id") }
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
            ("CUDA:0 + vulkan+cpu, cpu", "cuda:0+vulkan+cpu,cpu"),
        ] {
            assert_eq!(typed.parse::<Request>().unwrap().to_string(), read);
        }
    }

    #[test]
    fn devices_are_joined_once_each_and_by_name() {
        for (typed, why) in [("cpu+CPU", "twice"), ("cuda:0+cpu+cuda:0", "twice"), ("auto+cpu", "by itself")]
        {
            assert!(typed.parse::<Request>().unwrap_err().problem().why().contains(why), "{typed}");
        }
    }

    #[test]
    fn an_unknown_name_lists_the_valid_ones() {
        for typed in [
            "",
            "tpu",
            "cuda:",
            "cuda:-1",
            "cuda:+1",
            "cuda:x",
            "cuda,,cpu",
            "cpu:0",
            "0",
            "01:20.0",
            "cuda+",
        ] {
            let error = typed.parse::<Request>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Usage, "{typed}");
            assert!(error.problem().fix().contains("auto, gpu, cpu, one of cuda, vulkan"), "{error}");
        }
    }
}
