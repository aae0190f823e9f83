//! Keeps the time of published templates linear in the conversation, without changing what they write.
//!
//! Jinja has no `break` unless a program turns it on. So Gemma 4's template and gpt-oss's look at every other message
//! for each message, and at some thousand messages that takes seconds.

use minijinja::machinery::{self, Instruction, Instructions, Token};

use super::compile::WHITESPACE;

/// The name of a namespace that lasts for one rendering.
pub(super) const MEMO: &str = "_memo";

/// How gpt-oss's template finds out whether an answer follows a call.
const SEARCH_FOR_ANSWER: &str = "{% for future_message in loop_messages[loop.index:] %}\
    {% if future_message.role == 'assistant' and 'tool_calls' not in future_message %}\
    {% set future_final_message.found = true %}{% endif %}{% endfor %}";
/// The same by the place of the last answer, which is found once. It stands within the first tag's start and the last
/// one's end, since those say which blanks are trimmed.
const LOOK_UP_ANSWER: &str = " if _memo.last_answer is undefined %}{% set _memo.last_answer = 0 %}\
    {% for it in loop_messages %}{% if it.role == 'assistant' and 'tool_calls' not in it %}\
    {% set _memo.last_answer = loop.index %}{% endif %}{% endfor %}{% endif %}\
    {% if _memo.last_answer > loop.index %}{% set future_final_message.found = true %}{% endif ";

/// The tokens of a template up to any fault, each in a form that can be compared, and with its bytes.
fn tokens(source: &str) -> Vec<(String, std::ops::Range<usize>)> {
    let all = machinery::tokenize(source, false, Default::default(), WHITESPACE).map_while(Result::ok);
    all.filter(|(token, _)| !matches!(token, Token::TemplateData("")))
        .map(|(token, span)| (format!("{token:?}"), span.start_offset as usize..span.end_offset as usize))
        .collect()
}

/// `source` with [`LOOK_UP_ANSWER`] in place of the search, however that is laid out. Its lines keep their numbers.
pub(super) fn search_once(mut source: String) -> String {
    if !source.contains("future_final_message") {
        return source;
    }
    let (all, wanted) = (tokens(&source), tokens(SEARCH_FOR_ANSWER));
    let found = all.windows(wanted.len()).find(|run| run.iter().zip(&wanted).all(|(a, b)| a.0 == b.0));
    if let Some([_, (_, first), .., (_, last), _]) = found {
        let place = first.start..last.end;
        let line_ends = "\n".repeat(source[place.clone()].matches('\n').count());
        source.replace_range(place, &[LOOK_UP_ANSWER, &line_ends].concat());
    }
    source
}

/// Makes a loop end once a flag such as `ns.found` has it skip its whole body. Nothing can then change the flag, so
/// the other rounds would be skipped too.
pub(super) fn end_early(code: &mut Instructions) {
    for start in 0..code.len() as u32 {
        if let Some((skip, end)) = skipping_jump(code, start)
            && let Some(Instruction::Jump(target) | Instruction::JumpIfFalse(target)) = code.get_mut(skip)
        {
            *target = end;
        }
    }
}

/// If such a loop starts here: where its jump over the body is, and where it ends.
fn skipping_jump(code: &Instructions, start: u32) -> Option<(u32, u32)> {
    use Instruction::*;
    let at = |offset| code.get(start + offset);
    let (&Iterate(end), StoreLocal(item), Lookup(holder), GetAttr(_)) = (at(0)?, at(1)?, at(2)?, at(3)?)
    else {
        return None;
    };
    // A loop with an `else` has another instruction at its end.
    if holder == item || *holder == "loop" || !matches!(code.get(end)?, PopLoopFrame) {
        return None;
    }
    let (test, next_round) = (4 + u32::from(matches!(at(4)?, Not)), end - 1);
    match (at(test)?, at(test + 1)?) {
        (&JumpIfFalse(target), _) if target == next_round => Some((start + test, end)),
        (JumpIfFalse(_), &Jump(target)) if target == next_round => Some((start + test + 1, end)),
        _ => None,
    }
}
