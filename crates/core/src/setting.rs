//! How a message names a setting, so that each front's users read it as they would write it.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How the settings are written in messages. It holds for the whole process, since warnings go to a log that
/// no caller stands in front of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spelling {
    /// `.max_length(..)` and `.device("cpu")`. This is the default.
    Rust,
    /// `--max-length` and `--device cpu`.
    Flags,
    /// `max_length=` and `device="cpu"`.
    Python,
    /// `maxLength` and `device: "cpu"`.
    JavaScript,
}

static ADOPTED: AtomicU8 = AtomicU8::new(Spelling::Rust as u8);

impl Spelling {
    /// Spells the settings this way in all later messages.
    pub fn adopt(self) {
        ADOPTED.store(self as u8, Relaxed);
    }

    /// The one that was adopted last.
    pub fn current() -> Self {
        [Self::Rust, Self::Flags, Self::Python, Self::JavaScript][usize::from(ADOPTED.load(Relaxed))]
    }

    fn spell(self, name: &str, value: Option<&str>) -> String {
        let literal = value.map(|value| match value.parse::<f64>() {
            Ok(_) => value.to_owned(),
            Err(_) => format!("{value:?}"),
        });
        let after = |text: &str, value: Option<&str>| value.map_or(String::new(), |it| format!("{text}{it}"));
        match self {
            Self::Rust => format!(".{name}({})", literal.as_deref().unwrap_or("..")),
            Self::Flags => format!("--{}{}", name.replace('_', "-"), after(" ", value)),
            Self::Python => format!("{name}={}", literal.unwrap_or_default()),
            Self::JavaScript => {
                let capital = |word: &str| word[..1].to_uppercase() + &word[1..];
                let mut words = name.split('_');
                let first = words.next().unwrap_or_default();
                format!(
                    "`{first}{}{}`",
                    words.map(capital).collect::<String>(),
                    after(": ", literal.as_deref())
                )
            }
        }
    }
}

/// A setting, which prints in the [current](Spelling::current) spelling.
#[derive(Clone, Copy, Debug)]
pub struct Setting(&'static str);

/// The setting whose method in Rust is `name`.
#[doc(hidden)]
pub const fn setting(name: &'static str) -> Setting {
    Setting(name)
}

impl Setting {
    /// The setting with a value.
    pub fn to(self, value: impl fmt::Display) -> String {
        Spelling::current().spell(self.0, Some(&value.to_string()))
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Spelling::current().spell(self.0, None))
    }
}

#[cfg(test)]
mod tests {
    use super::Spelling::*;

    #[test]
    fn each_front_has_its_own_spelling() {
        for (spelling, expected) in [
            (Rust, [".max_length(..)", ".max_length(8)", ".device(\"cpu\")"]),
            (Flags, ["--max-length", "--max-length 8", "--device cpu"]),
            (Python, ["max_length=", "max_length=8", "device=\"cpu\""]),
            (JavaScript, ["`maxLength`", "`maxLength: 8`", "`device: \"cpu\"`"]),
        ] {
            let uses = [("max_length", None), ("max_length", Some("8")), ("device", Some("cpu"))];
            assert_eq!(uses.map(|(name, value)| spelling.spell(name, value)), expected);
        }
    }
}
