//! Paths as a terminal pastes them when files are dropped on it, and as people type them.

use std::path::{Path, PathBuf};

/// The paths in `text`, which no shell has read.
pub fn paths(text: &str) -> Vec<PathBuf> {
    paths_under(text.trim(), std::env::home_dir().as_deref())
}

fn paths_under(text: &str, home: Option<&Path>) -> Vec<PathBuf> {
    let path = |word: &str| match (Path::new(word).strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => word.into(),
    };
    // Windows parts its folders with the character by which other systems escape one.
    let words = shlex::split(&if cfg!(windows) { text.replace('\\', r"\\") } else { text.into() });
    let is_quoted = text.contains(['"', '\'', '\\']);
    match words.map(|words| Vec::from_iter(words.iter().map(|word| path(word)))) {
        // One name that has spaces or an apostrophe may be typed as it is.
        _ if path(text).exists() => vec![path(text)],
        Some(paths) if paths.first().is_some_and(|first| is_quoted || first.exists()) => paths,
        _ => vec![path(text)],
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_quoted_escaped_or_typed_as_it_is() {
        let home = tempfile::tempdir().unwrap();
        let names = ["a.png", "Screen Shot 1\u{202f}PM.png", "Ann's (2).png"];
        names.iter().for_each(|name| std::fs::write(home.path().join(name), "").unwrap());
        let [plain, spaced, odd] = names;
        for (text, expected) in [
            ("~/a.png", &[plain][..]),
            ("HOME/Screen Shot 1\u{202f}PM.png", &[spaced]),
            ("~/Screen\\ Shot\\ 1\u{202f}PM.png", &[spaced]),
            ("\"HOME/Ann's (2).png\"", &[odd]),
            (r"'HOME/Ann'\''s (2).png'", &[odd]),
            ("~/Ann's (2).png", &[odd]),
            (r"HOME/a.png HOME/Ann\'s\ \(2\).png", &[plain, odd]),
            ("~/a.png ~/a.png", &[plain, plain]),
            ("~/no such file.png", &["no such file.png"]),
            ("'~/no such file.png'", &["no such file.png"]),
        ] {
            let text = text.replace("HOME", home.path().to_str().unwrap());
            let expected: Vec<_> = expected.iter().map(|name| home.path().join(name)).collect();
            assert_eq!(paths_under(&text, Some(home.path())), expected, "{text}");
        }
    }
}
