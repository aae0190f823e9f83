//! Keeps this machine's paths out of what a client is told. The server's own output still has them.

use std::path::{Path, PathBuf, is_separator};
use std::sync::Arc;

use super::Offer;
use crate::error::ApiError;

/// `error`, with each model's name in place of its path, and with any other file of theirs, or near them, by its name alone.
pub fn without_paths(error: ApiError, offers: &[Arc<Offer>]) -> ApiError {
    let known = offers.iter().map(|offer| (&*offer.name, &*offer.paths));
    error.reworded(|message| replaced(message, &replacements(known)))
}

/// From the paths of each model, of which the first is its own. The longest come first.
fn replacements<'a>(known: impl Iterator<Item = (&'a str, &'a [PathBuf])>) -> Vec<(String, &'a str)> {
    let text = |path: &Path| path.to_string_lossy().trim_end_matches(is_separator).to_owned();
    let mut pairs = vec![];
    for (name, paths) in known {
        // Whoever serves a model by its path has made that its name.
        pairs.push((name.to_owned(), name));
        pairs.extend(paths.first().map(|own| (text(own), name)));
        let folders = paths.iter().flat_map(|path| path.ancestors().skip(1)).map(text);
        let folders = folders.filter(|folder| !folder.is_empty());
        pairs.extend(folders.flat_map(|folder| ['/', '\\'].map(|end| (format!("{folder}{end}"), ""))));
    }
    // One that is a single word, such as `.`, hides nothing.
    pairs.retain(|(path, _)| path.contains(is_separator));
    pairs.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    pairs
}

/// A path starts a word.
fn replaced(message: &str, pairs: &[(String, &str)]) -> String {
    let (mut told, mut rest) = (String::new(), message);
    while !rest.is_empty() {
        if let Some((path, name)) = pairs.iter().find(|(path, _)| rest.starts_with(path)) {
            told += name;
            rest = &rest[path.len()..];
        }
        let (word, after) = rest.split_at(rest.find([' ', '"', '\'', '(']).map_or(rest.len(), |at| at + 1));
        told += word;
        rest = after;
    }
    told
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_take_the_place_of_paths() {
        let hub = ["/home/some one/hub/models--a--b/snapshots/c0ffee", "/etc/templates/own.jinja"]
            .map(PathBuf::from);
        let (given, near) = ([PathBuf::from("/srv/given")], [PathBuf::from("models/near.gguf")]);
        let pairs = replacements([("a/b", &hub[..]), ("/srv/given", &given), ("near", &near)].into_iter());
        for (message, expected) in [
            ("cannot open /home/some one/hub/models--a--b/snapshots/c0ffee: no", "cannot open a/b: no"),
            ("\"/home/some one/hub/models--a--b/snapshots/c0ffee/config.json\"", "\"a/b/config.json\""),
            ("see (/home/some one/hub/other) and /etc/templates/own.jinja", "see (other) and own.jinja"),
            ("it offers '/srv/given', not models/near.gguf", "it offers '/srv/given', not near"),
            ("/v1/models/near lists é", "/v1/models/near lists é"),
        ] {
            assert_eq!(replaced(message, &pairs), expected);
        }
    }
}
