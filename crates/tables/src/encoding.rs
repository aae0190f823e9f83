//! The documented guesses at the encoding of a file that names none.
//!
//! chardetng cannot make them: it knows no UTF-16, and takes UTF-8 with one bad byte for another encoding.

use std::io::{self, BufRead};

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::shared::{CHUNK, SharedFile};

/// Windows-1252 text is valid UTF-8 only by chance, in fewer than one of this many places.
const CHANCE: u64 = 10;

/// An encoding and the reason for it, unless the file that starts with `head` is taken to be UTF-8.
pub fn guess(file: &SharedFile, head: &[u8]) -> io::Result<Option<(&'static Encoding, &'static str)>> {
    let zeros = |first| head.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let why = "every second byte of its plain letters is zero";
    Ok(match (zeros(0), zeros(1)) {
        (even, odd) if odd > 1 + 4 * even => Some((UTF_16LE, why)),
        (even, odd) if even > 1 + 4 * odd => Some((UTF_16BE, why)),
        _ => is_legacy(file)?.then_some((WINDOWS_1252, "it is not UTF-8")),
    })
}

/// Whether a file has bytes that are not UTF-8, and next to none that are. A file with both is damaged.
fn is_legacy(file: &SharedFile) -> io::Result<bool> {
    let (mut reader, mut decoder) = (file.reader(0), UTF_8.new_decoder_without_bom_handling());
    let (mut text, mut valid, mut invalid) = (vec![0; CHUNK], 0, 0);
    loop {
        let bytes = reader.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read, written) = decoder.decode_to_utf8_without_replacement(bytes, &mut text, is_last);
        reader.consume(read);
        if !text[..written].is_ascii() {
            valid += text[..written].iter().filter(|&&byte| byte >= 0xc0).count() as u64;
        }
        if let DecoderResult::Malformed(len, _) = result {
            invalid += u64::from(len);
        }
        if is_last {
            return Ok(invalid > CHANCE * valid);
        }
    }
}
