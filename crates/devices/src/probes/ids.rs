//! What identifies a device: its vendor, its UUID, its PCI address and its routes.

pub(crate) const NVIDIA: u32 = 0x10de;
pub(crate) const AMD: u32 = 0x1002;
pub(crate) const INTEL: u32 = 0x8086;
pub(crate) const APPLE: u32 = 0x106b;

pub(crate) fn vendor_name(vendor: u32) -> Option<&'static str> {
    Some(match vendor {
        NVIDIA => "NVIDIA",
        AMD => "AMD",
        INTEL => "Intel",
        APPLE => "Apple",
        0x13b5 => "Arm",
        0x5143 | 0x4d4f_4351 => "Qualcomm",
        0x14e4 => "Broadcom",
        0x1010 => "Imagination",
        0x1414 => "Microsoft",
        0x1ae0 => "Google",
        0x1_0005 => "Mesa",
        0x1_0006 => "PoCL",
        _ => return None,
    })
}

/// The usual form of a UUID, with no prefix; `None` for the zeros that stand for none.
pub(crate) fn uuid_text(bytes: [u8; 16]) -> Option<String> {
    let dash = |at| if [4, 6, 8, 10].contains(&at) { "-" } else { "" };
    (bytes != [0; 16])
        .then(|| bytes.iter().enumerate().map(|(at, byte)| format!("{}{byte:02x}", dash(at))).collect())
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

/// Whether `name` is the whole of `id`, or its part before the number.
pub(crate) fn names(name: &str, id: &str) -> bool {
    id == name || id.split(':').next() == Some(name)
}
