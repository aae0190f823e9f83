//! Reads text and JSON as people save them: with a byte-order mark, as UTF-16, with any line ends.

use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use surefoot_core::{Bytes, Error, ErrorKind, Result};

use crate::disk::{self, File};
use crate::message::{cannot_read, printable, refuse_impostor};

/// No settings file is larger. Gemma 3's tokenizer_config.json, with 6,400 added tokens, is 1.2 MB.
pub const SETTINGS_LIMIT: u64 = 16_000_000;

/// The text of a file of at most `limit` bytes, with `\n` for every line end. Faults are of `kind`.
pub fn read(path: &Path, limit: u64, kind: ErrorKind) -> Result<String> {
    decode_file(path, read_bytes(path, limit, kind)?, kind)
}

/// [`decode`], with an error that names the file.
pub(crate) fn decode_file(path: &Path, bytes: Vec<u8>, kind: ErrorKind) -> Result<String> {
    decode(bytes)
        .map_err(|why| Error::new(kind, format!("cannot read {}", path.display()), why, "Save it as UTF-8."))
}

/// The contents of a file of at most `limit` bytes. Faults are of `kind`.
pub fn read_bytes(path: &Path, limit: u64, kind: ErrorKind) -> Result<Vec<u8>> {
    let refuse = |why, fix: &str| Error::new(kind, format!("cannot read {}", path.display()), why, fix);
    let mut bytes = Vec::new();
    let size = File::open(path)
        .and_then(|file| {
            let size = file.metadata()?.len();
            if size > limit {
                return Ok(size);
            }
            // A pipe reports no size, so the limit also bounds the read itself.
            bytes.reserve_exact(size as usize);
            Ok(file.take(limit.saturating_add(1)).read_to_end(&mut bytes)? as u64)
        })
        .map_err(|error| refuse(error.to_string(), "Check the path and its permissions."))?;
    if size > limit {
        let why = format!("it is larger than the limit of {}", Bytes(limit));
        return Err(refuse(why, "Check that it is the right file."));
    }
    Ok(bytes)
}

/// Turns the bytes of a text file into text with `\n` for every line end, or says why they are not text.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    // encoding_rs would bring the tables of every other encoding into the browser's module.
    let utf_16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| rest.is_empty()).ok_or("it is damaged UTF-16")
    };
    let mut text = match &bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err("it is UTF-32".to_owned()),
        whole @ [0xff, 0xfe, ..] => utf_16(whole, u16::from_le_bytes)?,
        whole @ [0xfe, 0xff, ..] => utf_16(whole, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let lines = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n');
            format!("line {} is not UTF-8", lines.count())
        })?,
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    if text.contains('\0') {
        return Err("it holds zero bytes, as binary files and UTF-16 with no byte-order mark do".to_owned());
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Whether there is anything at `path`. A dangling link counts, so that it is reported and not skipped.
pub fn present(path: &Path) -> bool {
    !matches!(disk::symlink_metadata(path), Err(error) if error.kind() == io::ErrorKind::NotFound)
}

/// Parses `text`, from a model's file at `path`.
pub fn parse_json<'a, T: Deserialize<'a>>(path: &Path, text: &'a str) -> Result<T> {
    serde_json::from_str(text).or_else(|error| {
        refuse_impostor(&path.display().to_string(), text.as_bytes())?;
        Err(damaged(path, format!("its JSON is not valid ({error})")))
    })
}

/// One of a model's files holds something that it should not.
pub fn damaged(path: &Path, why: impl AsRef<str>) -> Error {
    cannot_read(path.display(), printable(why.as_ref()), "Correct the file, or download it again.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_encodings_and_line_ends_read_the_same() {
        let windows = "\u{feff}naïve\r\n🦀\r\n";
        let little = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.into(), little, big, "naïve\r🦀\r".into(), "naïve\n🦀\n".into()] {
            assert_eq!(decode(bytes).unwrap(), "naïve\n🦀\n");
        }
    }

    #[test]
    fn other_bytes_are_refused_with_the_cause() {
        assert_eq!(decode(b"fine\nna\xefve".to_vec()).unwrap_err(), "line 2 is not UTF-8");
        assert!(decode(b"h\0i\0".to_vec()).unwrap_err().contains("zero bytes"));
        assert!(decode(b"\xff\xfeh\0i".to_vec()).unwrap_err().contains("damaged UTF-16"));
    }

    #[test]
    fn the_limit_is_exact() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "12345").unwrap();
        assert_eq!(read(file.path(), 5, ErrorKind::Input).unwrap(), "12345");
        assert!(read(file.path(), 4, ErrorKind::Input).unwrap_err().to_string().contains("limit of 4 B"));
    }
}
