//! The grammar of a reply that may think, call tools and answer, in llguidance's form of Lark.
//!
//! It agrees with the [reader](crate::reading): whatever that takes for a call names a tool that exists and has
//! an object for its arguments, and so can be streamed before it is complete.

use crate::dialect::{CallStyle, MOST_BLANKS, Piece, Thinking};
use serde_json::{Value, json};
use surefoot_core::Result;

use super::{limits, unusable};
use crate::reading::Callable;

/// JSON goes on one line, with at most a space after a comma or a colon. Given any more freedom, small models
/// spend most of their tokens on blanks.
const COMMA: &str = r",\x20?";
const COLON: &str = r":\x20?";

/// What a reply may be.
#[derive(Default)]
pub struct Shape<'a> {
    /// The thinking that it may start with, which is free.
    pub thinking: Option<Thinking>,
    /// The JSON Schema of its answer, if that is not free text.
    pub schema: Option<&'a Value>,
    /// The calls that it may make.
    pub tools: Option<ToolShape<'a>>,
}

/// The calls that a reply may make.
pub struct ToolShape<'a> {
    /// The tools.
    pub callable: &'a Callable,
    /// For each, the schema of its arguments and whether that is strict; or `None` for any object.
    pub arguments: Vec<Option<(&'a Value, bool)>>,
    /// The reply has nothing but calls.
    pub must_call: bool,
    /// It may have more than one.
    pub may_call_many: bool,
}

/// A Lark expression for the values of `schema`. Unless it `is_strict`, keywords that cannot be enforced are
/// passed over.
fn json_rule(schema: &Value, is_strict: bool) -> Result<String> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err(unusable("the schema is not a JSON object")),
    };
    schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": COMMA, "key_separator": COLON, "lenient": !is_strict });
    Ok(format!("%json {schema}"))
}

/// A terminal for `pieces`, as the reader matches them.
fn pattern(pieces: &[Piece]) -> String {
    let piece = |piece: &Piece| {
        let spellings: Vec<_> = piece.spellings.iter().map(|text| json!(text).to_string()).collect();
        format!("(LAYOUT ({})){}", spellings.join(" | "), if piece.is_optional { "?" } else { "" })
    };
    pieces.iter().map(piece).collect::<Vec<_>>().join(" ")
}

impl ToolShape<'_> {
    /// Adds `call`, which follows the opening mark, and `calls`, which is a reply of nothing else.
    fn add_calls(&self, rules: &mut Vec<String>) -> Result<()> {
        let Callable { style, names } = self.callable;
        rules.push(format!("object: {}", json_rule(&json!({ "type": "object" }), true)?));
        let mut calls = vec![];
        for (index, (name, arguments)) in names.iter().zip(&self.arguments).enumerate() {
            let rule = arguments.map(|(arguments, is_strict)| json_rule(arguments, is_strict)).transpose()?;
            rules.push(format!("arguments_{index}: {}", rule.as_deref().unwrap_or("object")));
            let head = match style {
                CallStyle::Tagged => json!(style.written_head(name)).to_string(),
                // In the lexemes of any JSON object, or the lexer would commit to a call at its first quote.
                CallStyle::Bare => {
                    let name = json!(format!("\"{name}\""));
                    format!(r#""{{" "\"name\"" /{COLON}/ {name} /{COMMA}/ "\"parameters\"" /{COLON}/"#)
                }
            };
            calls.push(format!("{head} arguments_{index}"));
        }
        let tail = style.close().map_or("}".to_owned(), |close| format!("}}\n{close}"));
        rules.push(format!("call: ({}) {}", calls.join(" | "), json!(tail)));
        let open = json!(style.open());
        rules.push(match style {
            CallStyle::Tagged if self.may_call_many => format!("calls: {open} call (BLANKS {open} call)*"),
            CallStyle::Tagged => format!("calls: {open} call"),
            CallStyle::Bare => format!("calls: {open}? call"),
        });
        Ok(())
    }

    /// Adds `NAME`: free text or calls, where the text is none of the terminal `excluded`.
    fn add_free(&self, name: &str, excluded: Option<&str>, rules: &mut Vec<String>) {
        let (upper, open) = (name.to_uppercase(), json!(self.callable.style.open()));
        let but = excluded.map_or(String::new(), |excluded| format!(" & ~{excluded}"));
        if self.callable.style == CallStyle::Bare {
            rules.push(format!("{upper}_TEXT: /(?s:.+)/ & ~CALLING{but}"));
            return rules.push(format!("{name}: ({upper}_TEXT | begun_call)?"));
        }
        rules.push(format!("{upper}_TEXT: /(?s:.+)/{but}\n{upper}_LEAD: (ANY {open}){but}"));
        rules.push(format!("{name}_lead[lazy]: {upper}_LEAD"));
        let more = if self.may_call_many { "free" } else { "" };
        rules.push(format!("{name}: ({upper}_TEXT | {name}_lead call {more})?"));
    }

    /// Adds `begun_call` and `CALLING`: a bare call is text like any other until it has named a tool.
    fn add_begun_call(&self, rules: &mut Vec<String>) {
        let Callable { style, names } = self.callable;
        let (open, mut calls) = (json!(style.open()), vec![]);
        for (index, name) in names.iter().enumerate() {
            rules.push(format!("HEAD_{index}: SPACE {}", pattern(&style.head(&[name])[1..])));
            calls.push(format!("HEAD_{index} BLANKS? arguments_{index}"));
        }
        rules.push(format!(
            "OPEN: SPACE {open}\nCALLING: SPACE ({open} | {}) ANY",
            pattern(&style.head(names)[1..])
        ));
        rules.push(format!("begun_call: OPEN call | ({}) BLANKS? \"}}\"", calls.join(" | ")));
    }
}

impl Shape<'_> {
    /// `None` if any text will do. Schemas are checked against the limits first.
    pub fn rules(&self) -> Result<Option<String>> {
        let arguments = self.tools.iter().flat_map(|tools| tools.arguments.iter().flatten());
        limits::check(&Vec::from_iter(arguments.map(|&(arguments, _)| arguments).chain(self.schema)))?;
        let mut rules = vec![format!(
            "ANY: /(?s:.*)/\nBLANKS: /[ \\n]{{1,4}}/\nSPACE: /[ \\t\\r\\n]*/\nLAYOUT: /[ \\t\\r\\n]{{0,{MOST_BLANKS}}}/"
        )];
        self.tools.as_ref().map(|tools| tools.add_calls(&mut rules)).transpose()?;
        rules.extend(self.schema.map(|it| json_rule(it, true).map(|it| format!("value: {it}"))).transpose()?);
        let start = match (&self.tools, self.schema) {
            (None, None) => return Ok(None),
            (None, Some(_)) => self.held("value", &mut rules),
            (Some(tools), _) if tools.must_call => self.held("calls", &mut rules),
            (Some(_), Some(_)) => self.held("(calls | value)", &mut rules),
            (Some(tools), None) => self.free(tools, &mut rules),
        };
        Ok(Some(format!("start: {start}\n{}", rules.join("\n"))))
    }

    /// Adds `thought`, which starts with `lead` if the reply has to open it.
    fn add_thought(thinking: Thinking, lead: &str, rules: &mut Vec<String>) {
        let open =
            if thinking.has_begun { String::new() } else { format!("{lead} {}", json!(thinking.marks.open)) };
        rules.push(format!("thought[lazy]: {open} ANY {}", json!(thinking.marks.close)));
    }

    /// A reply that is `answer` alone, after any thinking. SentencePiece starts a text with a space.
    fn held(&self, answer: &str, rules: &mut Vec<String>) -> String {
        let Some(thinking) = self.thinking.filter(|it| it.is_native) else {
            return format!("\" \"? {answer}");
        };
        Self::add_thought(thinking, "", rules);
        let thought = if thinking.has_begun { "thought BLANKS?" } else { "BLANKS? (thought BLANKS?)?" };
        format!("{thought} {answer}")
    }

    fn free(&self, tools: &ToolShape, rules: &mut Vec<String>) -> String {
        if tools.callable.style == CallStyle::Bare {
            tools.add_begun_call(rules);
        }
        tools.add_free("free", None, rules);
        let Some(thinking) = self.thinking else { return "free".into() };
        Self::add_thought(thinking, "LAYOUT", rules);
        if thinking.has_begun {
            return "thought free".into();
        }
        rules.push(format!("THINKING: LAYOUT {} ANY", json!(thinking.marks.open)));
        tools.add_free("unthinking", Some("THINKING"), rules);
        "thought free | unthinking".into()
    }
}
