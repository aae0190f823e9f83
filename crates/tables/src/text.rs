//! A text file in any of the usual encodings, a line at a time and with any line ends.

use std::io::{self, BufRead, BufReader};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use surefoot_core::{Bytes, Problem, Setting, setting};

use crate::encoding::guess;
use crate::fault::Fault;
use crate::shared::{CHUNK, SharedFile};

pub const ENCODING: Setting = setting("encoding");

#[derive(Clone)]
pub struct TextFile {
    file: SharedFile,
    encoding: &'static Encoding,
    /// No row has more bytes, which bounds the memory that one takes.
    pub longest_row: usize,
}

impl TextFile {
    /// A byte-order mark wins over `stated`. The user is warned of a guess, and given the `remedy`.
    pub fn new(
        file: SharedFile,
        head: &[u8],
        stated: Option<&'static Encoding>,
        longest_row: usize,
        remedy: &str,
    ) -> Result<Self, Fault> {
        if matches!(head, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
            return Err(Fault::new("it is UTF-32", "Save it as UTF-8."));
        }
        let mut encoding = Encoding::for_bom(head).map(|(encoding, _)| encoding).or(stated);
        if encoding.is_none()
            && let Some((guessed, why)) = guess(&file, head)?
        {
            let what = format!("the input's encoding is guessed to be {}", guessed.name());
            tracing::warn!("{}", Problem::new(what, why, remedy));
            encoding = Some(guessed);
        }
        Ok(Self { file, encoding: encoding.unwrap_or(UTF_8), longest_row })
    }

    /// Reads from the start.
    pub fn lines(&self) -> Lines {
        Lines {
            reader: self.file.reader(0),
            decoder: self.encoding.new_decoder_with_bom_removal(),
            text: String::new(),
            used: 0,
            returns: 0,
            stop: None,
            number: 0,
            longest_row: self.longest_row,
        }
    }
}

/// Why nothing follows the text that has been decoded.
#[derive(Clone, Copy)]
enum Stop {
    End,
    Malformed,
    ZeroByte,
}

/// Decoded text with `\n` for every line end, by lines or in pieces.
pub struct Lines {
    reader: BufReader<SharedFile>,
    /// It stops at bad bytes. The reader of encoding_rs_io would put U+FFFD for them, which a sound file may hold.
    decoder: Decoder,
    /// Decoded text, of which `used` bytes have been given out.
    text: String,
    used: usize,
    /// Carriage returns after `text`, which wait for what follows them.
    returns: usize,
    stop: Option<Stop>,
    /// How many lines have ended: after [`Lines::next`], the number of that line.
    pub number: u64,
    pub longest_row: usize,
}

impl Lines {
    /// The next line, without its end.
    pub fn next(&mut self) -> Result<Option<String>, Fault> {
        let mut line = String::new();
        loop {
            let rest = self.peek()?;
            let (end, len) = (memchr::memchr(b'\n', rest.as_bytes()), rest.len());
            line += &rest[..end.unwrap_or(len)];
            self.used += end.map_or(len, |end| end + 1);
            if line.len() > self.longest_row {
                return Err(self.too_long(format!("line {}", self.number + 1)));
            }
            // DOS marks the end of a file with a character.
            if len == 0 && (line.is_empty() || line == "\x1a") {
                return Ok(None);
            }
            if len == 0 || end.is_some() {
                break;
            }
        }
        self.number += 1;
        // Files that were joined end to end keep their marks.
        if line.starts_with('\u{feff}') {
            line.remove(0);
        }
        Ok(Some(line))
    }

    pub fn too_long(&self, row: impl std::fmt::Display) -> Fault {
        let why = format!("{row} is longer than the limit of {}", Bytes(self.longest_row as u64));
        Fault::new(why, "Split it into shorter texts.")
    }

    /// Some of the text that comes next, and none only at the end of the file.
    pub fn peek(&mut self) -> Result<&str, Fault> {
        while self.used == self.text.len() {
            let line = self.number + 1;
            match self.stop {
                None => self.refill()?,
                Some(Stop::End) => break,
                Some(Stop::Malformed) => {
                    let why = format!("line {line} is not valid {}", self.decoder.encoding().name());
                    let by_option =
                        format!("If the whole file has another encoding, name that with {ENCODING}.");
                    return Err(Fault::new(why, "Mend it, or save the file as UTF-8.").or(by_option));
                }
                Some(Stop::ZeroByte) => {
                    let fix = "Give a text file, not a compressed or other binary one.";
                    return Err(Fault::new(format!("line {line} holds a zero byte"), fix));
                }
            }
        }
        Ok(&self.text[self.used..])
    }

    /// Moves past so many bytes of what [`Lines::peek`] gave.
    pub fn consume(&mut self, count: usize) {
        self.number += memchr::memchr_iter(b'\n', &self.text.as_bytes()[self.used..][..count]).count() as u64;
        self.used += count;
    }

    fn refill(&mut self) -> io::Result<()> {
        let text = &mut self.text;
        text.clear();
        text.reserve(CHUNK);
        text.extend(std::iter::repeat_n('\r', self.returns));
        let bytes = self.reader.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read) = self.decoder.decode_to_string_without_replacement(bytes, text, is_last);
        self.reader.consume(read);
        let zero = memchr::memchr(0, text.as_bytes()).inspect(|&zero| text.truncate(zero));
        self.stop = match (zero, result) {
            (Some(_), _) => Some(Stop::ZeroByte),
            (_, DecoderResult::Malformed(..)) => Some(Stop::Malformed),
            _ => is_last.then_some(Stop::End),
        };
        let returns = text.bytes().rev().take(2).take_while(|&byte| byte == b'\r').count();
        (self.used, self.returns) = (0, if self.stop.is_none() { returns } else { 0 });
        text.truncate(text.len() - self.returns);
        if text.contains('\r') {
            // Python's csv module ends a line with two returns on Windows, unless it is told not to.
            *text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
        }
        Ok(())
    }
}
