//! The terminals for strings that are not written as JSON's.

use serde_json::Value;

use super::lark::{Rules, either, quoted};
use crate::dialect::{Quote, Syntax};
use crate::reading::schema::Branch;

const DATE: &str =
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";

fn format(name: &str) -> Option<String> {
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "email" => r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+".into(),
        "uri" => r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&()*+,;=-]|%[0-9A-Fa-f]{2})+".into(),
        _ => return None,
    })
}

/// A terminal for the texts in which `pattern` finds a match.
fn search(pattern: &str) -> String {
    let (mut branches, mut start, mut depth, mut in_class, mut is_escaped) = (vec![], 0, 0, false, false);
    for (at, character) in pattern.char_indices() {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '[' | ']' => in_class = character == '[',
            '(' if !in_class => depth += 1,
            ')' if !in_class => depth -= 1,
            '|' if !in_class && depth == 0 => {
                branches.push(&pattern[std::mem::replace(&mut start, at + 1)..at])
            }
            _ => {}
        }
    }
    either(branches.into_iter().chain([&pattern[start..]]).map(|branch| {
        let (before, branch) = branch.strip_prefix('^').map_or(("ANY", branch), |rest| ("", rest));
        let is_anchor = |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
        let (branch, after) =
            branch.strip_suffix('$').filter(is_anchor).map_or((branch, "ANY"), |rest| (rest, ""));
        format!("{before} /(?:{})/ {after}", llguidance::regex_to_lark(branch, "dw"))
    }))
}

/// What a schema asks of a string.
#[derive(Default)]
pub(super) struct Constraint {
    /// The terminal for its text, unless any will do.
    pub regex: Option<String>,
    /// Its number of characters as a regular expression repeats them, if that is all that is asked.
    length: Option<String>,
    /// What these leave out.
    pub unenforced: Option<String>,
}

pub(super) fn constraint(branch: &Branch) -> Constraint {
    let [pattern, named] =
        ["pattern", "format"].map(|keyword| branch.all(keyword).next().and_then(Value::as_str));
    let known = named.and_then(format).map(|regex| format!("/{regex}/"));
    let unenforced = named.filter(|_| known.is_none()).map(|name| format!("the format {}", quoted(name)));
    let [least, most] = ["minLength", "maxLength"].map(|keyword| {
        branch.all(keyword).next().and_then(Value::as_u64).map(|count| count.min(i32::MAX as u64).to_string())
    });
    let length = (least.is_some() || most.is_some())
        .then(|| format!("{{{},{}}}", least.as_deref().unwrap_or("0"), most.unwrap_or_default()));
    let counted = length.as_ref().map(|length| format!("/(?s:.{length})/"));
    let length = length.filter(|_| pattern.is_none() && known.is_none());
    let regex =
        pattern.map(search).into_iter().chain(known).chain(counted).reduce(|all, more| all + " & " + &more);
    Constraint { regex: regex.map(|all| format!("({all})")), length, unenforced }
}

/// The ways to write a string under `constraint`. It `is_argument` or is in one.
pub(super) fn any_string(
    syntax: &Syntax,
    constraint: &Constraint,
    is_argument: bool,
    rules: &mut Rules,
) -> Vec<String> {
    let closers = if is_argument { syntax.closers } else { "" };
    let way = |&Quote { mark, has_escapes }: &Quote| {
        let quote = quoted(mark);
        if let Some(length) = constraint.length.as_ref().filter(|_| has_escapes) {
            return rules.terminal(format!(r#"/{mark}([^{mark}\\]|\\[nrt\\'"]){length}{mark}/"#));
        }
        match (&constraint.regex, has_escapes) {
            (None, false) => rules.lazy(format!("{quote} ANY {quote}")),
            (Some(regex), false) => {
                rules.terminal(format!("{quote} ({regex} & ~(ANY {quote} REST)) {quote}"))
            }
            (None, true) if closers.is_empty() => {
                rules.terminal(format!(r"/(?s:{mark}([^{mark}\\]|\\.)*{mark})/"))
            }
            (None, true) => rules.terminal(format!(
                r"/(?s:{mark}([^{mark}\\]|\\.|{mark}+([^{closers}{mark}\\]|\\.))*{mark}+)/"
            )),
            // Without escapes, the text is the same as what it stands for.
            (Some(regex), true) => rules.terminal(format!(r"{quote} ({regex} & /[^{mark}\\]*/) {quote}")),
        }
    };
    syntax.quotes.iter().map(way).collect()
}

/// The ways to write exactly this string.
pub(super) fn literal_string(syntax: &Syntax, text: &str) -> String {
    let way = |&Quote { mark, has_escapes }: &Quote| {
        let escaped = || text.replace('\\', r"\\").replace(mark, &format!(r"\{mark}")).replace('\n', r"\n");
        let inside = if has_escapes { Some(escaped()) } else { (!text.contains(mark)).then(|| text.into()) };
        inside.map(|inside| quoted(&format!("{mark}{inside}{mark}")))
    };
    either(syntax.quotes.iter().filter_map(way))
}
