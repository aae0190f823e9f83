//! An image's file as JSON carries it: in base64, alone or in a data URL.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;

use crate::limits::{Fault, check_bytes};

const GIVE_DATA: &str = "Give the content of its file in base64: no URL is fetched, and no path is opened.";

/// The file in a URL such as `data:image/png;base64,…`. Its type is not read, since clients often give a wrong one.
pub(crate) fn data_url(url: &str) -> Result<Vec<u8>, Fault> {
    let Some((head, data)) = split(url) else {
        let fix = "Give it as data:image/png;base64,DATA: no other URL is fetched, and no path is opened.";
        return Err(Fault { why: "it is not given as a data URL".into(), fix });
    };
    if !head.rsplit(';').next().is_some_and(|last| last.trim().eq_ignore_ascii_case("base64")) {
        return Err(Fault { why: "its data URL does not say ;base64".into(), fix: GIVE_DATA });
    }
    decode(data)
}

/// The file in bare base64, or in a data URL.
pub(crate) fn base64(text: &str) -> Result<Vec<u8>, Fault> {
    if split(text).is_some() { data_url(text) } else { decode(text) }
}

pub(crate) fn to_data_url(format: image::ImageFormat, bytes: &[u8]) -> String {
    format!("data:{};base64,{}", format.to_mime_type(), base64::prelude::BASE64_STANDARD.encode(bytes))
}

fn split(url: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = url.trim_start().split_at_checked("data:".len())?;
    rest.split_once(',').filter(|_| scheme.eq_ignore_ascii_case("data:"))
}

/// The `base64` command breaks its lines, and some libraries write the alphabet for URLs, or no padding.
fn decode(text: &str) -> Result<Vec<u8>, Fault> {
    let mut digits = Cow::Borrowed(text.trim_end().trim_end_matches('=').as_bytes());
    if digits.iter().fold(false, |found, &byte| found | (byte <= b' ') | (byte == b'-') | (byte == b'_')) {
        let usual = |&byte: &u8| match byte {
            b'-' => Some(b'+'),
            b'_' => Some(b'/'),
            _ => (!byte.is_ascii_whitespace()).then_some(byte),
        };
        digits = digits.iter().filter_map(usual).collect();
    }
    check_bytes(digits.len() / 4 * 3)?;
    BASE64_STANDARD_NO_PAD
        .decode(digits)
        .map_err(|_| Fault { why: "it is not valid base64".into(), fix: GIVE_DATA })
}
