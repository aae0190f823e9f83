//! The rules for arguments that are written one by one, as raw text or as literals. llguidance knows JSON alone, so
//! a schema is turned into rules here. They may allow fewer values than the schema does, and never more.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use surefoot_core::{Error, Result};

use super::lark::{COLON, COMMA, Rules, any_key, either, quoted, tight};
use super::strings::{Constraint, any_string, constraint, literal_string};
use super::unusable;
use crate::dialect::{Arguments, CallStyle, Found, Frame, Syntax, key_length};
use crate::reading::schema::{Branch, Resolver, Signature, Types};

/// The steps that one tool's schema may take. It has been checked against the limits, which are close to this.
const MOST_STEPS: usize = 400_000;

/// Keywords that are not enforced in these styles.
const UNENFORCED: [&str; 17] = [
    "oneOf",
    "not",
    "if",
    "contains",
    "uniqueItems",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
];
/// Keywords of which only one value is enforced, where `allOf` or `$ref` bring several together.
const SINGLE: [&str; 10] = [
    "properties",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "enum",
    "const",
    "format",
    "minLength",
    "maxLength",
];
const OF_NUMBERS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

const INTEGER: &str = r"/-?(0|[1-9][0-9]{0,200})/";
const NUMBER: &str = r"/-?(0|[1-9][0-9]{0,200})(\.[0-9]{1,200})?([eE][+-]?[0-9]{1,2})?/";

static ANYTHING: Value = Value::Bool(true);

/// The rules for a value with what follows it: before another key, and as the last.
type Ended = [String; 2];

/// Writes the rules for the arguments of one schema.
pub(super) struct Values<'a> {
    style: &'static CallStyle,
    syntax: &'static Syntax,
    /// The tool's name, if a keyword that cannot be enforced is an error.
    strict: Option<&'a str>,
    resolver: Resolver<'a>,
    /// The rule of each schema, by its address and by whether it is a whole argument, and those still to be defined.
    known: HashMap<(*const Value, bool), String>,
    undefined: Vec<(String, &'a Value, bool)>,
}

/// The rules for arguments that are held to no schema.
pub(super) struct Loose {
    style: &'static CallStyle,
    value: Ended,
    /// For one of a tool's [containers](Signature::containers) in raw text.
    container: Option<Ended>,
    known: HashMap<Vec<String>, String>,
}

/// The frame of a key, less the mark with which raw text has ended.
fn key_frame(style: &CallStyle) -> Frame {
    match style.arguments {
        Arguments::Raw { key, .. } => Frame::new(key).by_marks().swap_remove(0).1,
        Arguments::Literals { key, .. } => Frame::new(key),
        Arguments::Json => Frame::new(""),
    }
}

/// Whether the reader takes `name` for a key.
fn is_key(style: &CallStyle, name: &str) -> bool {
    let frame = key_frame(style);
    matches!(frame.follow(&frame.written(name), &[]), Found::Whole { word, .. } if word == name)
}

/// All the arguments and the tail, where `pairs` start with a key.
fn arguments(style: &CallStyle, pairs: Option<String>, may_be_empty: bool) -> String {
    let (blanks, mark) = match style.arguments {
        Arguments::Raw { key, .. } => ("BLANKS?", quoted(&Frame::new(key).mark())),
        _ => ("", String::new()),
    };
    let ways = pairs.map(|pairs| format!("{mark} {pairs}")).into_iter();
    format!("{blanks} {}", either(ways.chain(may_be_empty.then(|| quoted(style.tail)))))
}

/// A rule for one or more keys, each with a value of its kind.
fn repeated(kinds: &[(String, &Ended)], rules: &mut Rules) -> String {
    let [more, last] =
        [0, 1].map(|end| either(kinds.iter().map(|(key, value)| format!("{key} {}", value[end]))));
    rules.rule(format!("{more}* {last}"))
}

impl Loose {
    /// The rule for the arguments of a tool, and its call's tail.
    pub fn of(&mut self, signature: &Signature, rules: &mut Rules) -> String {
        let keys = signature.containers().filter(|key| self.container.is_some() && is_key(self.style, key));
        let rule = self.known.entry(keys.map(quoted).collect()).or_insert_with_key(|keys| {
            let frame = key_frame(self.style);
            let (mut any, mut kinds) = (tight(&frame, ""), vec![]);
            if let Some(container) = self.container.as_ref().filter(|_| !keys.is_empty()) {
                let named = rules.terminal(tight(&frame, &either(keys.clone())));
                any += &format!(" & ~{named}");
                kinds.push((named, container));
            }
            kinds.push((rules.terminal(any), &self.value));
            let pairs = repeated(&kinds, rules);
            rules.rule(arguments(self.style, Some(pairs), true))
        });
        rule.clone()
    }
}

impl<'a> Values<'a> {
    fn new(style: &'static CallStyle, root: &'a Value, strict: Option<&'a str>) -> Self {
        let syntax =
            if let Arguments::Literals { syntax, .. } = style.arguments { syntax } else { &Syntax::PRINTED };
        let resolver = Resolver { root, steps: MOST_STEPS };
        Self { style, syntax, strict, resolver, known: HashMap::new(), undefined: vec![] }
    }

    pub fn loose(style: &'static CallStyle, rules: &mut Rules) -> Result<Loose> {
        let mut values = Values::new(style, &ANYTHING, None);
        let (value, mut container) = (values.argument(&ANYTHING, rules)?, None);
        if let Arguments::Raw { .. } = style.arguments {
            let literals = values.literals(&Branch::default(), Types::CONTAINER, true, rules)?;
            container = Some(values.raw(Some(r"ANY & ~(SPACE /[\[{]/ REST)".into()), true, literals, rules));
        }
        values.finish(rules)?;
        Ok(Loose { style, value, container, known: HashMap::new() })
    }

    /// The rule for the arguments of the tool `name`, and its call's tail.
    pub fn held(
        style: &'static CallStyle,
        name: &'a str,
        schema: &'a Value,
        is_strict: bool,
        rules: &mut Rules,
    ) -> Result<String> {
        let mut values = Self::new(style, schema, is_strict.then_some(name));
        let mut ways = vec![];
        for branch in values.branches(schema)? {
            let (pairs, may_be_empty) = values.members(&branch, true, rules)?;
            ways.push(arguments(style, pairs, may_be_empty));
        }
        values.finish(rules)?;
        Ok(rules.rule(some_of(ways)?))
    }

    /// Defines the rules that were asked for. They wait in a list, since references can nest without bound.
    fn finish(&mut self, rules: &mut Rules) -> Result<()> {
        while let Some((name, schema, is_argument)) = self.undefined.pop() {
            let mut ways = vec![];
            for branch in self.branches(schema)? {
                ways.extend(self.literals(&branch, Types::ALL, is_argument, rules)?);
            }
            rules.define(&name, &some_of(ways)?);
        }
        Ok(())
    }

    /// An error if the tool is strict.
    fn pass_over(&self, what: &str) -> Result<()> {
        let why = |name| {
            format!("{what} of the tool '{name}' cannot be enforced in this model's way of writing calls")
        };
        self.strict.map_or(Ok(()), |name| Err(unusable(why(name))))
    }

    fn branches(&mut self, schema: &'a Value) -> Result<Vec<Branch<'a>>> {
        let branches = self.resolver.branches(schema);
        let branches =
            branches.ok_or_else(|| unusable("a $ref leads nowhere, or the references multiply too far"))?;
        for branch in &branches {
            let is_set = |keyword: &&&str| {
                branch.all(keyword).any(|value| !(**keyword == "uniqueItems" && value == false))
            };
            let differs =
                |keyword: &&&str| branch.all(keyword).any(|it| Some(it) != branch.all(keyword).next());
            if let Some(keyword) = UNENFORCED.iter().find(is_set) {
                self.pass_over(&format!("the keyword {keyword}"))?;
            }
            if let Some(keyword) = SINGLE.iter().chain(&OF_NUMBERS).chain(&["pattern"]).find(differs) {
                self.pass_over(&format!("a second {keyword} for one value"))?;
            }
        }
        Ok(branches)
    }

    /// The rule for a literal of `schema`, which `is_argument` or is a part of one.
    fn literal(&mut self, schema: &'a Value, is_argument: bool, rules: &mut Rules) -> String {
        let name = self.known.entry((schema, is_argument)).or_insert_with(|| {
            let name = rules.declare();
            self.undefined.push((name.clone(), schema, is_argument));
            name
        });
        name.clone()
    }

    fn constraint(&self, branch: &Branch) -> Result<Constraint> {
        let constraint = constraint(branch);
        constraint.unenforced.iter().try_for_each(|what| self.pass_over(what)).map(|()| constraint)
    }

    /// The literals of `branch` that have one of the `wanted` types.
    fn literals(
        &mut self,
        branch: &Branch<'a>,
        wanted: Types,
        is_argument: bool,
        rules: &mut Rules,
    ) -> Result<Vec<String>> {
        let (types, mut ways) = (branch.types(), vec![]);
        let has = |one| types.has(one) && wanted.has(one);
        if let Some(values) = listed(branch) {
            let (simple, others): (Vec<_>, Vec<_>) = values
                .iter()
                .filter(|it| has(Types::of(it)))
                .partition(|it| !Types::of(it).has(Types::CONTAINER));
            // In one terminal, or a long list would fill the parser's row.
            ways.extend(
                (!simple.is_empty())
                    .then(|| rules.terminal(either(simple.iter().map(|it| self.exactly(it))))),
            );
            ways.extend(others.into_iter().map(|value| self.exactly(value)));
            return Ok(ways);
        }
        if has(Types::STRING) {
            ways.extend(any_string(self.syntax, &self.constraint(branch)?, is_argument, rules));
        }
        if has(Types::NUMBER) {
            let (kind, any) = if has(Types::FRACTION) { ("number", NUMBER) } else { ("integer", INTEGER) };
            let bounds = OF_NUMBERS.iter().filter_map(|&it| Some((it, branch.all(it).next()?.clone())));
            let schema = Value::from_iter(bounds.chain([("type", json!(kind))]));
            let is_bounded = schema.as_object().is_some_and(|keywords| keywords.len() > 1);
            ways.push(if is_bounded { rules.json(&schema, self.strict.is_some())? } else { any.into() });
        }
        ways.extend(
            Syntax::WORDS.iter().filter(|(_, json)| has(Types::of_text(json))).map(|(word, _)| quoted(word)),
        );
        if has(Types::ARRAY) {
            let items = branch.all("items").next().unwrap_or(&ANYTHING);
            if items.is_array() {
                self.pass_over("a list of items")?;
            }
            let [least, most] =
                ["minItems", "maxItems"].map(|it| branch.all(it).next().and_then(Value::as_u64));
            let (least, most) = (least.unwrap_or(0), if items == false { Some(0) } else { most });
            ways.extend((least == 0).then(|| r#""[" "]""#.into()));
            if most.is_none_or(|most| most >= least.max(1)) {
                let item = self.literal(items, false, rules);
                let [least, most] = [Some(least), most].map(|count| {
                    count.map(|it| it.saturating_sub(1).min(u16::MAX.into()).to_string()).unwrap_or_default()
                });
                let more =
                    if most == "0" { String::new() } else { format!("(/{COMMA}/ {item}){{{least},{most}}}") };
                ways.push(format!(r#""[" {item} {more} "]""#));
            }
        }
        if has(Types::OBJECT) {
            let (pairs, may_be_empty) = self.members(branch, false, rules)?;
            ways.push(format!(
                r#""{{" {}"#,
                either(pairs.into_iter().chain(may_be_empty.then(|| quoted("}"))))
            ));
        }
        Ok(ways)
    }

    /// The ways to write one value as a literal.
    fn exactly(&self, value: &Value) -> String {
        let joined = |parts: Vec<String>| parts.join(&format!(" /{COMMA}/ "));
        match value {
            Value::String(text) => literal_string(self.syntax, text),
            Value::Array(items) => {
                format!(r#"("[" {} "]")"#, joined(items.iter().map(|it| self.exactly(it)).collect()))
            }
            Value::Object(fields) => {
                let field = |(key, value): (&String, _)| {
                    format!("{} /{COLON}/ {}", self.inner_key(key), self.exactly(value))
                };
                format!(r#"("{{" {} "}}")"#, joined(fields.iter().map(field).collect()))
            }
            Value::Number(number) => quoted(&number.to_string()),
            _ => {
                let json = value.to_string();
                either(Syntax::WORDS.iter().filter(|it| it.1 == json).map(|(word, _)| quoted(word)))
            }
        }
    }

    fn inner_key(&self, name: &str) -> String {
        let is_bare = self.syntax.has_bare_keys
            && !name.is_empty()
            && key_length(&format!("{name}:"), ':') == Some(name.len());
        either(is_bare.then(|| quoted(name)).into_iter().chain([literal_string(self.syntax, name)]))
    }

    /// The rule for the members of an object of `branch` up to its end, if it can have any; and whether it can have
    /// none. They are the call's arguments, or those of an object within one.
    fn members(
        &mut self,
        branch: &Branch<'a>,
        are_arguments: bool,
        rules: &mut Rules,
    ) -> Result<(Option<String>, bool)> {
        let others = branch.all("additionalProperties").next().unwrap_or(&ANYTHING);
        let properties = branch.all("properties").next().and_then(Value::as_object).into_iter().flatten();
        let mut members = Vec::from_iter(properties.map(|(name, schema)| (name.as_str(), schema, false)));
        let mut places = BTreeMap::from_iter(members.iter().enumerate().map(|(at, it)| (it.0, at)));
        for name in branch.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str) {
            let at = *places.entry(name).or_insert(members.len());
            members.extend((at == members.len()).then_some((name, others, true)));
            members[at].2 = true;
        }
        members.retain(|&(_, schema, is_required)| is_required || schema != false);
        if self.style.sorts_keys {
            members.sort_by_key(|(name, ..)| name.to_lowercase());
        }
        let (frame, mut pairs, mut may_end) = (key_frame(self.style), None::<String>, true);
        if members.is_empty() && others != false {
            let key = match are_arguments {
                true => rules.terminal(tight(&frame, "")),
                false => {
                    let bare = self.syntax.has_bare_keys.then(|| any_key(':'));
                    format!(
                        "{} /{COLON}/",
                        either(
                            any_string(self.syntax, &Constraint::default(), false, rules)
                                .into_iter()
                                .chain(bare)
                        )
                    )
                }
            };
            let value = self.member(others, are_arguments, rules)?;
            pairs = Some(repeated(&[(key, &value)], rules));
        }
        // From the last to the first, each rule takes this member or, if it is optional, starts at a later one.
        for (name, schema, is_required) in members.into_iter().rev() {
            let key = match are_arguments {
                true if is_key(self.style, name) => tight(&frame, &quoted(name)),
                true => {
                    return Err(unusable(format!(
                        "this model cannot write the name of the argument {}",
                        quoted(name)
                    )));
                }
                false => format!("{} /{COLON}/", self.inner_key(name)),
            };
            let (key, [more, last]) = (rules.terminal(key), self.member(schema, are_arguments, rules)?);
            let ends = pairs.iter().map(|later| format!("{more} {later}")).chain(may_end.then_some(last));
            let this = format!("{key} {}", either(ends));
            pairs = Some(rules.rule(either([this].into_iter().chain(pairs.filter(|_| !is_required)))));
            may_end &= !is_required;
        }
        Ok((pairs, may_end))
    }

    fn member(&mut self, schema: &'a Value, is_argument: bool, rules: &mut Rules) -> Result<Ended> {
        if is_argument {
            return self.argument(schema, rules);
        }
        let value = self.literal(schema, false, rules);
        Ok([format!("{value} /{COMMA}/"), format!("{value} \"}}\"")])
    }

    fn argument(&mut self, schema: &'a Value, rules: &mut Rules) -> Result<Ended> {
        let Arguments::Raw { padding, close, .. } = self.style.arguments else {
            let value = self.literal(schema, true, rules);
            return Ok([format!("{value} /{COMMA}/"), format!("{value} {}", quoted(self.style.tail))]);
        };
        let branches = self.branches(schema)?;
        let is_free = |branch: &Branch| listed(branch).is_none();
        let has_free_text =
            branches.iter().any(|branch| is_free(branch) && branch.types().has(Types::STRING));
        let (mut texts, mut literals, mut starts, mut is_any_text) = (vec![], vec![], String::new(), false);
        for branch in &branches {
            let mut wanted = Types::NUMBER.or(Types::CONTAINER).or(Types::BOOLEAN).or(Types::NULL);
            if branch.types().has(Types::STRING) {
                match listed(branch) {
                    Some(values) => texts.extend(values.iter().filter_map(Value::as_str).map(quoted)),
                    None => self
                        .constraint(branch)?
                        .regex
                        .map_or_else(|| is_any_text = true, |regex| texts.push(regex)),
                }
            }
            // The lexer cannot go back, so text must part at once from a literal that has more to it than its type.
            if has_free_text {
                let has_any = |keywords: &[&str]| keywords.iter().any(|it| branch.all(it).next().is_some());
                let kinds = [
                    (Types::ARRAY, r"\[", has_any(&["items", "minItems", "maxItems"])),
                    (Types::OBJECT, "{", has_any(&["properties", "required", "additionalProperties"])),
                    (Types::NUMBER, r"0-9\-", has_any(&OF_NUMBERS)),
                ];
                wanted = Types::BOOLEAN.or(Types::NULL);
                for (types, start, is_held) in kinds.into_iter().filter(|it| branch.types().has(it.0)) {
                    if is_held || !is_free(branch) {
                        (wanted, starts) = (wanted.or(types), starts + start);
                    }
                }
            }
            literals.extend(self.literals(branch, wanted, true, rules)?);
        }
        let [before, after] = padding.map(quoted);
        let text = match is_any_text {
            true => Some("ANY".to_owned()),
            false if texts.is_empty() => None,
            false => {
                let text = rules.terminal(format!("{} & ~(ANY {} REST)", either(texts), quoted(close)));
                let bare = format!(" | {text} & ~({before} REST) & ~(ANY {after})");
                Some(format!(
                    "({before} {text} {after}{})",
                    if padding[0].trim().is_empty() { "" } else { &bare }
                ))
            }
        };
        let but =
            if starts.is_empty() { String::new() } else { format!(" & ~({before}? /[{starts}]/ REST)") };
        if text.is_none() && literals.is_empty() {
            return Err(no_value());
        }
        Ok(self.raw(text.map(|text| text + &but), is_any_text, literals, rules))
    }

    /// A value between marks, which is raw `text` or one of `literals`. Text that `has_marks` may contain the
    /// closing one.
    fn raw(&self, text: Option<String>, has_marks: bool, literals: Vec<String>, rules: &mut Rules) -> Ended {
        let Arguments::Raw { key, padding, close } = self.style.arguments else { return Ended::default() };
        let ends = [&Frame::new(key).mark(), self.style.tail]
            .map(|next| format!("{} LAYOUT {}", quoted(close), quoted(next)));
        let blanks = if padding[0] == "\n" { r#""\n"?"# } else { "" };
        let literal = (!literals.is_empty()).then(|| rules.rule(format!("{blanks} {}", either(literals))));
        [(&ends[0], &ends[1]), (&ends[1], &ends[0])].map(|(end, other)| {
            let but = if has_marks { format!(" & ~(ANY {other} REST)") } else { String::new() };
            let text = text.as_ref().map(|text| rules.lazy(format!("(({text}) {end}){but}")));
            let literal =
                literal.as_ref().map(|it| format!("{it} {}", rules.terminal(format!("{blanks} {end}"))));
            rules.rule(either(text.into_iter().chain(literal)))
        })
    }
}

/// The values of `branch`, if it lists them.
fn listed<'a>(branch: &Branch<'a>) -> Option<&'a [Value]> {
    let constant = branch.all("const").next().map(std::slice::from_ref);
    constant.or_else(|| branch.all("enum").next()?.as_array().map(Vec::as_slice))
}

fn no_value() -> Error {
    unusable("no value fits a part of it")
}

fn some_of(ways: Vec<String>) -> Result<String> {
    if ways.is_empty() { Err(no_value()) } else { Ok(either(ways)) }
}
