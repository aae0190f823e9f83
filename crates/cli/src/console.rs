//! Standard output for results and standard error for all else, safe for text from any source.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use surefoot::devices::device_line;
use surefoot::{Device, Error, ErrorKind, Result, Share};

/// The progress bars on standard error.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// One of the two output streams.
#[derive(Clone, Copy, Debug)]
pub enum Stream {
    Out,
    Err,
}

/// A way to make text stand out.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

impl Stream {
    pub fn is_terminal(self) -> bool {
        match self {
            Self::Out => io::stdout().is_terminal(),
            Self::Err => io::stderr().is_terminal(),
        }
    }

    /// Whether it is a terminal that acts on escape codes. A console of Windows does only if it can be switched to that.
    pub fn takes_escapes(self) -> bool {
        let terminal = match self {
            Self::Out => ::console::Term::stdout,
            Self::Err => ::console::Term::stderr,
        };
        self.is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
            && (!cfg!(windows) || terminal().features().colors_supported())
    }

    pub fn has_colour(self) -> bool {
        std::env::var_os("NO_COLOR").unwrap_or_default().is_empty() && self.takes_escapes()
    }

    /// `text` made [`inert`], and styled if this stream is a terminal that shows colour.
    pub fn paint(self, style: Style, text: &str) -> String {
        let text = inert(text);
        if self.has_colour() { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.into_owned() }
    }
}

/// `text` with each control character but tab and line feed made visible, so that it cannot drive a
/// terminal. Names from files and drivers, and all that a model writes, pass through here.
pub fn inert(text: &str) -> Cow<'_, str> {
    let drives = |c: char| c.is_control() && c != '\n' && c != '\t';
    if !text.contains(drives) {
        return text.into();
    }
    let picture = |c: char| match c {
        // Unicode has a picture for each of the C0 controls.
        '\0'..='\x1f' => char::from_u32(0x2400 + c as u32).unwrap_or(char::REPLACEMENT_CHARACTER),
        _ => char::REPLACEMENT_CHARACTER,
    };
    text.chars().filter(|&c| c != '\r').map(|c| if drives(c) { picture(c) } else { c }).collect()
}

/// Writes `text` to standard output as it is, at once. A closed pipe ends the command quietly.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        let kind = if closed { ErrorKind::Cancelled } else { ErrorKind::Io };
        Error::new(kind, "cannot write the result", error.to_string(), "Check where standard output goes.")
    })
}

/// Writes a line to standard output. See [`print`].
pub fn println(line: impl Display) -> Result<()> {
    print(&format!("{line}\n"))
}

/// Writes a line that is already [`inert`] to standard error, above any progress bar.
pub fn eprintln(line: &str) {
    // With standard error closed there is nobody left to tell.
    BARS.suspend(|| drop(writeln!(io::stderr().lock(), "{line}")));
}

/// Tells the user something that is not the result, such as the device or the speed.
pub fn note(text: impl Display) {
    eprintln(&Stream::Err.paint(Style::Dim, &text.to_string()));
}

/// Tells the user where the work runs, with `more` at the end of the line.
pub fn announce(device: &Device, more: &str) {
    device.note().into_iter().for_each(note);
    note(format!("device: {device}{more}"));
}

/// The same for a model that may be split, of which `device` has the head.
pub fn announce_model(device: &Device, shares: &[Share], more: &str) {
    device.note().into_iter().for_each(note);
    note(device_line(shares, more));
}

/// Wipes every progress bar from the screen.
pub fn clear_bars() {
    // Without a terminal there is no bar, and a writer to a full pipe may hold their lock for ever.
    if Stream::Err.is_terminal() {
        let _ = BARS.clear();
    }
}

/// Tells the user why the command failed.
pub fn error(error: &Error) {
    eprintln(&format!("{} {}", Stream::Err.paint(Style::Red, "error:"), inert(&error.to_string())));
}

#[cfg(test)]
mod tests {
    use super::inert;

    #[test]
    fn control_characters_become_visible() {
        assert_eq!(inert("a\x1b[2Jb\x07\u{9b}c\x7f"), "a␛[2Jb␇\u{fffd}c\u{fffd}");
        assert_eq!(inert("one\r\n\ttwo é 🦀"), "one\n\ttwo é 🦀");
    }
}
