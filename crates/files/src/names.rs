//! The shorter names by which a model on this machine is known.

/// Ollama's tag for a name that has none.
pub const LATEST: &str = ":latest";

/// How much of the name `full` is left out of `asked`, if that means it. 0 is nothing, and then come its case, its
/// owner, and the quantization of a model of the Hub.
fn distance(full: &str, asked: &str) -> Option<usize> {
    let plain = |name: &str| name.strip_suffix(LATEST).unwrap_or(name).to_lowercase();
    let (whole, wanted) = (plain(full), plain(asked));
    let own = whole.strip_prefix("ollama:").unwrap_or(&whole);
    let owner = own.split([':', '@']).next().and_then(|id| id.rfind('/')).map_or(0, |slash| slash + 1);
    // In Ollama, a name with no tag means `latest` alone.
    let untagged = own.split(':').next().filter(|_| own == whole).unwrap_or(own);
    let forms = [[&*whole, own], [&own[owner..]; 2], [untagged, &untagged[owner..]]];
    if full == asked { Some(0) } else { Some(1 + forms.iter().position(|forms| forms.contains(&&*wanted))?) }
}

/// Those of `known` that `asked` names most closely. More than one means that it is ambiguous.
pub fn matching<T>(known: impl IntoIterator<Item = T>, name: impl Fn(&T) -> &str, asked: &str) -> Vec<T> {
    let found = Vec::from_iter(known.into_iter().filter_map(|it| Some((distance(name(&it), asked)?, it))));
    let closest = found.iter().map(|it| it.0).min();
    found.into_iter().filter(|it| Some(it.0) == closest).map(|it| it.1).collect()
}

/// Whether one of two names is the other, or a shorter form of it.
pub fn are_alike(one: &str, other: &str) -> bool {
    distance(one, other).or(distance(other, one)).is_some()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_closest_names_are_meant() {
        let known = [
            "Org/Tiny",
            "Org/Tiny:Q8_0",
            "Org/Both:Q4_K_M",
            "Org/Both:sub/x.gguf",
            "other/both@refs/pr/1",
            "one/Twin",
            "two/twin",
            "ollama:qwen3:8b",
            "ollama:llama3:latest",
            "ollama:hf.co/someone/thing:Q4_0",
        ];
        for (asked, expected) in [
            ("tiny", &[0][..]),
            ("org/TINY:latest", &[0]),
            ("tiny:q8_0", &[1]),
            ("both", &[2, 3]),
            ("Both:SUB/x.gguf", &[3]),
            ("both@refs/pr/1", &[4]),
            ("twin", &[5, 6]),
            ("ONE/twin", &[5]),
            ("qwen3:8b", &[7]),
            ("llama3", &[8]),
            ("thing:q4_0", &[9]),
            ("qwen3", &[]),
            ("tin", &[]),
            ("tiny:q4_0", &[]),
            ("else/tiny", &[]),
            ("", &[]),
        ] {
            assert_eq!(
                super::matching(known, |it| it, asked),
                Vec::from_iter(expected.iter().map(|&at| known[at]))
            );
        }
    }
}
