//! The GGUF models among a repository's files, and the one that `owner/name:Q4_K_M` means.

use surefoot_core::{Result, setting};

use crate::locate::HubName;
use crate::location::{Part, has_gguf_extension, is_side_file};
use crate::message::{cannot_find, printable};

/// No model comes in more parts.
const MOST_PARTS: u32 = 1000;

/// What a name with no tag means: the first of these that the repository has, as in llama.cpp.
const USUAL_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// The starts of the names of folders in which repositories keep draft heads, and now and then whole models.
const DRAFT_FOLDERS: [&str; 5] = ["mtp", "draft", "dflash", "dspark", "eagle3"];

/// One model, in one file or in parts.
#[derive(Debug, PartialEq)]
pub(super) struct Choice {
    /// Its first file's name, in lower case, without the part's number and the extension.
    stem: String,
    pub(super) parts: Vec<String>,
}

/// In the order of their names.
pub(super) fn all(names: &[String]) -> Vec<Choice> {
    let models = names.iter().filter(|name| has_gguf_extension(name) && !is_side_file(name));
    let mut firsts: Vec<_> =
        models.map(|name| Part::of(name).map_or_else(|| name.clone(), |part| part.name(1))).collect();
    firsts.sort();
    firsts.dedup();
    let choice = |name: String| match Part::of(&name).filter(|part| part.count <= MOST_PARTS) {
        Some(part) => Choice {
            stem: part.stem.to_lowercase(),
            parts: (1..=part.count).map(|number| part.name(number)).collect(),
        },
        None => Choice { stem: name[..name.len() - ".gguf".len()].to_lowercase(), parts: vec![name] },
    };
    // A model that was made with an importance matrix may say so too, but then names its format.
    let is_matrix = |choice: &Choice| choice.stem.ends_with("imatrix") && format_in(&choice.stem).is_none();
    firsts.into_iter().map(choice).filter(|choice| !is_matrix(choice)).collect()
}

/// The last word of a name that is a format, such as `q4_k_m`.
fn format_in(stem: &str) -> Option<&str> {
    const PREFIXES: [&str; 8] = ["iq", "tq", "q", "bf", "fp", "f", "mxfp", "nvfp"];
    stem.rsplit(['-', '.', '/']).find(|word| {
        let digits = PREFIXES.iter().find_map(|prefix| word.strip_prefix(prefix));
        digits.is_some_and(|digits| digits.starts_with(|first: char| first.is_ascii_digit()))
    })
}

/// The indices of those that `tag` means: a file's name, or else a whole word of one, best its last.
///
/// Where there are several, one in a draft heads' folder gives way, and so does Unsloth's `UD-` form of the tag.
fn matching(choices: &[Choice], tag: &str) -> Vec<usize> {
    let tag = tag.to_lowercase();
    let words = |stem: &str, at_end: bool| {
        stem.match_indices(&tag).any(|(start, _)| {
            let (before, after) = (&stem[..start], &stem[start + tag.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
                && (after.is_empty() || (!at_end && after.starts_with(['-', '.', '/'])))
        })
    };
    let rules: [&dyn Fn(&Choice) -> bool; 3] = [
        &|choice| choice.parts.iter().any(|part| part.to_lowercase() == tag),
        &|choice| words(&choice.stem, true),
        &|choice| words(&choice.stem, false),
    ];
    let found =
        rules.map(|rule| (0..choices.len()).filter(|&index| rule(&choices[index])).collect::<Vec<_>>());
    let mut found = found.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
    let is_draft = |stem: &str| {
        stem.split_once('/').is_some_and(|(top, _)| DRAFT_FOLDERS.iter().any(|start| top.starts_with(start)))
    };
    let is_dynamic = |stem: &str| stem.ends_with(&format!("-ud-{tag}"));
    for gives_way in [&is_draft as &dyn Fn(&str) -> bool, &is_dynamic] {
        if !found.iter().all(|&index| gives_way(&choices[index].stem)) {
            found.retain(|&index| !gives_way(&choices[index].stem));
        }
    }
    found
}

/// What to write after the colon for `choices[index]`: its quantization where that is enough, or else its file.
pub(super) fn label(choices: &[Choice], index: usize) -> String {
    let format = format_in(&choices[index].stem);
    let mut tags = format.into_iter().flat_map(|format| [format.to_owned(), format!("ud-{format}")]);
    let enough = tags.find(|tag| matching(choices, tag) == [index]);
    enough.map_or_else(|| choices[index].parts[0].clone(), |tag| tag.to_uppercase())
}

/// The tag that stands in where `model` has none.
pub(super) fn usual_tag(choices: &[Choice], model: &HubName) -> Option<&'static str> {
    USUAL_TAGS.into_iter().find(|tag| model.choice.is_none() && !matching(choices, tag).is_empty())
}

/// The files of the one model that `model` means.
pub(super) fn pick(mut choices: Vec<Choice>, model: &HubName) -> Result<Vec<String>> {
    let every = || (0..choices.len()).collect();
    let labels = |indices: Vec<usize>| {
        const MOST_SHOWN: usize = 100;
        indices
            .iter()
            .take(MOST_SHOWN)
            .map(|&index| printable(&label(&choices, index)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let tag = model.choice.or(usual_tag(&choices, model));
    let mut found: Vec<_> = tag.map_or_else(every, |tag| matching(&choices, tag));
    // Some repositories have a model both whole and in parts.
    found.dedup_by_key(|&mut index| &choices[index].stem);
    let choose = format!("Name one as {}:CHOICE.", model.repository);
    let (why, fix) = match found.as_slice() {
        &[only] => return Ok(choices.swap_remove(only).parts),
        [] if choices.is_empty() => (
            "the repository has no GGUF files".to_owned(),
            format!(
                "Name it as {}, and use {} to quantize it while loading.",
                model.repository,
                setting("quant")
            ),
        ),
        [] => (format!("no GGUF file has that name, and the choices are {}", labels(every())), choose),
        _ => (format!("it may mean any of {} GGUF models: {}", found.len(), labels(found)), choose),
    };
    Err(cannot_find(model, why, fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(tag: &str) -> Result<Vec<String>> {
        let names = [
            "README.md",
            "m-BF16.gguf",
            "m.f16.gguf",
            "mmproj-m-f16.gguf",
            "m-Q4_0.gguf",
            "m-Q4_0_4_4.gguf",
            "m-Q4_K_M.gguf",
            "m-Q4_K_M-imat.gguf",
            "m-UD-Q4_K_XL.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "a-Q6_K.gguf",
            "b-Q6_K.gguf",
        ];
        pick(all(&names.map(String::from)), &HubName { repository: "o/m", revision: None, choice: Some(tag) })
    }

    #[test]
    fn a_tag_is_a_whole_word_in_any_case() {
        for (tag, file) in [
            ("F16", "m.f16.gguf"),
            ("bf16", "m-BF16.gguf"),
            ("Q4_0", "m-Q4_0.gguf"),
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("m-Q4_K_M-imat.gguf", "m-Q4_K_M-imat.gguf"),
        ] {
            assert_eq!(picked(tag).unwrap(), [file]);
        }
        assert_eq!(
            picked("Q8_0").unwrap(),
            ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
        );
    }

    #[test]
    fn no_tag_means_the_usual_format_and_never_a_side_file() {
        let side = [
            "imatrix_unsloth.gguf",
            "mmproj-Q8_0.gguf",
            "MTP/mtp-m-Q4_K_M.gguf",
            "dflash-m-Q8_0.gguf",
            "eagle3-m.gguf",
            "m-imatrix.gguf",
        ];
        let picked = |names: &[&str]| {
            let names: Vec<_> = names.iter().chain(&side).map(|&name| name.to_owned()).collect();
            pick(all(&names), &HubName { repository: "o/m", revision: None, choice: None })
        };
        assert_eq!(
            picked(&["m-F16.gguf", "m-MTP-q4_k_m.gguf", "m-Q8_0.gguf"]).unwrap(),
            ["m-MTP-q4_k_m.gguf"]
        );
        assert_eq!(picked(&["m-F16.gguf", "m-Q8_0.gguf"]).unwrap(), ["m-Q8_0.gguf"]);
        for only in ["m-F16.gguf", "m-mxfp4.gguf", "m-IQ2_M-imatrix.gguf", "MTP/m-Q4_K_M.gguf"] {
            assert_eq!(picked(&[only]).unwrap(), [only]);
        }
        assert_eq!(picked(&["draft/m-DFlash2-Q4_K_M.gguf", "m-Q4_K_M.gguf"]).unwrap(), ["m-Q4_K_M.gguf"]);
        assert_eq!(picked(&["m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf"]).unwrap().len(), 2);
        assert!(
            picked(&["m-F16.gguf", "m-Q2_K.gguf"])
                .unwrap_err()
                .to_string()
                .contains("2 GGUF models: F16, Q2_K")
        );
    }

    #[test]
    fn each_format_is_chosen_and_listed_by_its_name() {
        let tags = ["IQ3_XXS", "MXFP4", "MXFP4_MOE", "NVFP4", "Q2_0", "TQ2_0", "UD-IQ2_M", "UD-IQ3_XXS"];
        let names = tags.map(|tag| format!("m-{tag}.gguf"));
        let picked =
            |tag| pick(all(&names), &HubName { repository: "o/m", revision: None, choice: Some(tag) });
        for (tag, name) in tags.into_iter().zip(&names) {
            assert_eq!(picked(tag).unwrap(), [name.as_str()]);
        }
        assert_eq!(picked("iq2_m").unwrap(), ["m-UD-IQ2_M.gguf"]);
        let listed = "IQ3_XXS, MXFP4, MXFP4_MOE, NVFP4, Q2_0, TQ2_0, IQ2_M, UD-IQ3_XXS";
        assert!(picked("Q8_0").unwrap_err().problem().why().ends_with(listed));
    }

    #[test]
    fn no_match_and_several_list_what_would_work() {
        assert!(picked("Q6_K").unwrap_err().to_string().contains("a-Q6_K.gguf, b-Q6_K.gguf"));
        let error = picked("Q4_K").unwrap_err();
        let labels: Vec<_> = error.problem().why().rsplit_once("are ").unwrap().1.split(", ").collect();
        assert_eq!(labels.len(), 10);
        assert!(labels.contains(&"Q4_K_M") && labels.iter().all(|label| picked(label).is_ok()), "{labels:?}");
    }
}
