//! The rules for the calls of one style.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use surefoot_core::Result;

use super::lark::{COLON, COMMA, Rules, either, lenient, quoted, tight};
use super::unusable;
use super::values::Values;
use crate::dialect::{Arguments, CallStyle, Found, Frame, Framing, Piece, Place};
use crate::reading::Callable;

/// The calls that a reply may make.
pub struct ToolShape<'a> {
    /// The tools.
    pub callable: &'a Callable,
    /// For each, the schema of its arguments and whether that is strict; or `None` for any arguments.
    pub arguments: Vec<Option<(&'a Value, bool)>>,
    /// The reply has nothing but calls.
    pub must_call: bool,
    /// It may have more than one.
    pub may_call_many: bool,
}

/// The rules by which a reply gets to its calls.
#[derive(Clone)]
pub(super) struct Calls {
    pub style: &'static CallStyle,
    pub may_call_many: bool,
    /// A whole group of calls.
    pub group: String,
    /// Each mark that opens a group, with the rest of the group.
    pub marked: Vec<(String, String)>,
    /// For [`Place::Alone`]: the starts that free text must not have, and the calls that start so.
    pub alone: Option<(String, String)>,
}

/// `text`, which is the start of a JSON object, in the terminals of any JSON object. As one terminal, it would
/// commit the lexer to a call at its first quote, where an answer could stand instead.
fn as_json_terminals(text: &str) -> String {
    let sign = |sign| match sign {
        ':' => Some(format!("/{COLON}/")),
        ',' => Some(format!("/{COMMA}/")),
        '{' => Some(quoted("{")),
        _ => None,
    };
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => Vec::from_iter(part.chars().filter_map(sign)),
        _ => vec![quoted(&format!("\"{part}\""))],
    };
    Vec::from_iter(text.split('"').enumerate().flat_map(part)).join(" ")
}

/// A frame whose layout is a terminal of its own, since the same blanks may lead to another call or to the end.
fn in_pieces(pattern: &str) -> String {
    tight(&Frame::new(pattern), "")
}

impl ToolShape<'_> {
    /// The rule for each tool's arguments. That of [pairs](Values) includes the call's tail.
    fn add_arguments(&self, rules: &mut Rules) -> Result<Vec<String>> {
        let Callable { style, names, signatures, .. } = self.callable;
        if style.arguments == Arguments::Json {
            let any = json!({ "type": "object" });
            let rule = |schema: &Option<(&Value, bool)>| {
                let (mut schema, is_strict) =
                    schema.map_or((any.clone(), true), |(it, strict)| (it.clone(), strict));
                if style.sorts_keys {
                    schema.sort_all_objects();
                }
                rules.json(&schema, is_strict)
            };
            return self.arguments.iter().map(rule).collect();
        }
        let mut loose = Values::loose(style, rules)?;
        let tools = names.iter().zip(&self.arguments).zip(signatures.iter());
        let rule = |((name, schema), signature): ((&String, &Option<_>), _)| match *schema {
            Some((schema, is_strict)) => Values::held(style, name, schema, is_strict, rules),
            None => Ok(loose.of(signature, rules)),
        };
        tools.map(rule).collect()
    }

    pub(super) fn add(&self, framing: Framing, rules: &mut Rules) -> Result<Calls> {
        let Callable { style, names, .. } = self.callable;
        let (open, head) = (Frame::new(style.open), Frame::new(style.head));
        for header in framing.channels().iter().flat_map(|it| [it.thinking, it.answer]).map(Frame::new) {
            let is_taken =
                |name: &&String| matches!(header.follow(&head.written(name), &[]), Found::Whole { .. });
            if let Some(name) = names.iter().find(is_taken) {
                return Err(unusable(format!(
                    "this model has another use for the name of the tool '{name}'"
                )));
            }
        }
        // Tools with the same rule share a terminal, so hundreds of them cost the lexer little more than one.
        let mut kinds = BTreeMap::<_, Vec<&str>>::new();
        for (rule, name) in self.add_arguments(rules)?.into_iter().zip(names.iter()) {
            kinds.entry(rule).or_default().push(name);
        }
        let repeats_name = head.spellings[0].iter().filter(|&piece| *piece == Piece::Name).count() > 1;
        let tail = if style.arguments == Arguments::Json { rules.frame(style.tail) } else { String::new() };
        let (mut calls, mut starts, mut begun) = (vec![], vec![], vec![]);
        for (arguments, names) in kinds {
            let each = |write: &dyn Fn(&str) -> String| either(names.iter().map(|name| write(name)));
            let any_name = rules.terminal(each(&quoted));
            let heads = if style.place == Place::Alone {
                let start = rules.terminal(lenient(&head, &any_name));
                begun.push(format!("{start} BLANKS? {arguments}"));
                starts.push(start);
                each(&|name| as_json_terminals(&head.written(name)))
            } else if repeats_name {
                rules.terminal(each(&|name| tight(&head, &quoted(name))))
            } else {
                rules.terminal(tight(&head, &any_name))
            };
            calls.push(format!("{heads} {arguments}"));
        }
        let call = rules.rule(format!("{} {tail}", either(calls)));
        let between = style.between.filter(|_| self.may_call_many).map(in_pieces);
        let more = between.map(|between| format!("({between} {call})*")).unwrap_or_default();
        let close = in_pieces(style.close);
        let body = rules.rule(format!("{call} {more} {close}"));
        let rest = |(mark, rest)| (mark, format!("{} {body}", rules.terminal(tight(&rest, ""))));
        let marked = Vec::from_iter(open.by_marks().into_iter().map(rest));
        let alone = (style.place == Place::Alone).then(|| {
            let mut calls = vec![format!("{} BLANKS? {tail}", either(begun))];
            for (mark, rest) in &marked {
                calls.push(format!("{} {rest}", rules.terminal(format!("LAYOUT {}", quoted(mark)))));
                starts.push(quoted(mark));
            }
            (rules.terminal(either(starts)), rules.rule(either(calls)))
        });
        let group = format!("{} {body}", rules.frame(style.open));
        let may_call_many = self.may_call_many && alone.is_none();
        Ok(Calls { style, may_call_many, group: rules.rule(group), marked, alone })
    }
}
