//! A text file in any of the usual encodings, a line at a time and with any line ends.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use surefoot_core::{Bytes, Problem, Result};

use super::Fault;
use super::shared::{CHUNK, SharedFile};

/// No row is longer, which bounds the memory that one takes.
pub const LONGEST_ROW: usize = 16_000_000;

/// Windows-1252 text is valid UTF-8 only by chance, in fewer than one of this many places.
const CHANCE: u64 = 10;

pub struct TextFile {
    file: SharedFile,
    encoding: &'static Encoding,
}

impl TextFile {
    /// A byte-order mark wins over `stated`. The problem tells of an encoding that was guessed.
    pub fn new(
        file: SharedFile,
        head: &[u8],
        stated: Option<&'static Encoding>,
    ) -> Result<(Self, Option<Problem>), Fault> {
        if matches!(head, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
            return Err(Fault::new("it is UTF-32", "Save it as UTF-8."));
        }
        if let Some(encoding) = Encoding::for_bom(head).map(|(encoding, _)| encoding).or(stated) {
            return Ok((Self { file, encoding }, None));
        }
        let zeros = |first| head.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
        let (encoding, why) = match (zeros(0), zeros(1)) {
            (even, odd) if odd > 1 + 4 * even => (UTF_16LE, "every second byte of its plain letters is zero"),
            (even, odd) if even > 1 + 4 * odd => (UTF_16BE, "every second byte of its plain letters is zero"),
            _ if is_legacy(&file)? => (WINDOWS_1252, "it is not UTF-8"),
            _ => return Ok((Self { file, encoding: UTF_8 }, None)),
        };
        let what = format!("the input's encoding is guessed to be {}", encoding.name());
        Ok((Self { file, encoding }, Some(Problem::new(what, why, "If it has another, give --encoding."))))
    }

    /// Reads from the start.
    pub fn lines(&self) -> Lines {
        Lines::new(self.file.reader(0), self.encoding)
    }
}

/// Whether a file has bytes that are not UTF-8, and next to none that are. A file with both is damaged.
fn is_legacy(file: &SharedFile) -> io::Result<bool> {
    let (mut reader, mut bytes, mut valid, mut invalid) = (file.reader(0), vec![], 0, 0);
    while reader.by_ref().take(CHUNK as u64).read_to_end(&mut bytes)? > 0 {
        // The rest of a character that the chunk cuts.
        while let Some(&byte @ 0x80..=0xbf) = reader.fill_buf()?.first().filter(|_| bytes.len() < CHUNK + 3) {
            bytes.push(byte);
            reader.consume(1);
        }
        for chunk in bytes.utf8_chunks() {
            valid += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count() as u64;
            invalid += chunk.invalid().len() as u64;
        }
        bytes.clear();
    }
    Ok(invalid > CHANCE * valid)
}

pub struct Lines {
    reader: BufReader<SharedFile>,
    decoder: Decoder,
    /// Decoded text, of which `used` bytes have been given out.
    text: String,
    used: usize,
    /// Why nothing follows `text`: the end of the file, or bytes that cannot be decoded.
    stop: Option<DecoderResult>,
    after_return: bool,
    /// The number of the last line that was given, from 1.
    pub number: u64,
}

impl Lines {
    fn new(reader: BufReader<SharedFile>, encoding: &'static Encoding) -> Self {
        let (decoder, text) = (encoding.new_decoder_with_bom_removal(), String::with_capacity(CHUNK));
        Self { reader, decoder, text, used: 0, stop: None, after_return: false, number: 0 }
    }

    /// The next line, without its end.
    pub fn next(&mut self) -> Result<Option<String>, Fault> {
        let mut line = String::new();
        loop {
            let rest = &self.text[self.used..];
            if !rest.is_empty() && std::mem::take(&mut self.after_return) && rest.starts_with('\n') {
                self.used += 1;
                continue;
            }
            let end = rest.bytes().position(|byte| matches!(byte, b'\n' | b'\r' | 0));
            line += &rest[..end.unwrap_or(rest.len())];
            let fault = |why: String, fix| Err(Fault::new(format!("line {} {why}", self.number + 1), fix));
            match (end.map(|end| (end, rest.as_bytes()[end])), &self.stop) {
                _ if line.len() > LONGEST_ROW => {
                    let why = format!("is longer than the limit of {}", Bytes(LONGEST_ROW as u64));
                    return fault(why, "Split it into shorter texts.");
                }
                (Some((_, 0)), _) => {
                    let fix = "Give a text file, not a compressed or other binary one.";
                    return fault("holds a zero byte".into(), fix);
                }
                (Some((end, byte)), _) => {
                    (self.used, self.after_return) = (self.used + end + 1, byte == b'\r');
                    break;
                }
                (None, Some(DecoderResult::Malformed(..))) => {
                    let why = format!("is not valid {}", self.decoder.encoding().name());
                    return fault(why, "Mend it, or name the file's encoding with --encoding.");
                }
                (None, Some(_)) => {
                    self.used = self.text.len();
                    // DOS marks the end of a file with a character.
                    if line.is_empty() || line == "\x1a" {
                        return Ok(None);
                    }
                    break;
                }
                (None, None) => self.refill()?,
            }
        }
        self.number += 1;
        // Files that were joined end to end keep their marks.
        Ok(Some(line.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(line)))
    }

    fn refill(&mut self) -> io::Result<()> {
        self.text.clear();
        self.used = 0;
        let bytes = self.reader.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut self.text, is_last);
        self.reader.consume(read);
        self.stop = (is_last || matches!(result, DecoderResult::Malformed(..))).then_some(result);
        Ok(())
    }
}
