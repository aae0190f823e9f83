//! Puts tools' definitions in a form that their template can write.
//!
//! Most templates print a definition as JSON, and get it as it came. Some turn it into a notation of their own, know
//! only the plainest schemas, and fail on the rest or show it as "any". Calls are still held to the real schema.

use serde_json::{Map, Value, json};

use super::ChatFormat;
use super::marks::JOINER;
use super::probe::{probe, tool};
use super::turns::text_bytes;
use crate::ChatOptions;

/// A `$ref` is replaced by what it names only within so many levels, and up to so many bytes for all tools.
const MOST_LEVELS: usize = 8;
const MOST_INLINED_BYTES: usize = 200_000;

/// The words of a schema that Gemma 4's template passes over even where they name a parameter.
const KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

/// Rewrites schemas with no `$ref`, no boolean schema, and `nullable` in place of a union with null.
struct Simplifier {
    /// Every property gets one type and a description too.
    fills: bool,
    bytes_left: usize,
    /// The `$ref`s that are being replaced.
    within: Vec<String>,
}

impl Simplifier {
    fn tools(tools: &[Value], fills: bool) -> Vec<Value> {
        let mut simplifier = Self { fills, bytes_left: MOST_INLINED_BYTES, within: vec![] };
        let mut tools = tools.to_vec();
        for parameters in tools.iter_mut().filter_map(|tool| tool.pointer_mut("/function/parameters")) {
            *parameters = simplifier.schema(parameters, parameters, 0).into();
        }
        tools
    }

    fn schema(&mut self, schema: &Value, root: &Value, level: usize) -> Map<String, Value> {
        let is_kept = |(key, _): &(&String, &Value)| !["$defs", "definitions"].contains(&key.as_str());
        let fields = schema.as_object().into_iter().flatten().filter(is_kept);
        let mut plain: Map<_, _> = fields.map(|(key, value)| (key.clone(), value.clone())).collect();
        for property in
            plain.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut)
        {
            let mut simple = self.schema(property, root, level + 1);
            if self.fills {
                simple.entry("description").or_insert("".into());
            }
            *property = simple.into();
        }
        for key in ["items", "additionalProperties"] {
            if let Some(inner) = plain.get_mut(key).filter(|inner| key == "items" || inner.is_object()) {
                *inner = self.schema(inner, root, level + 1).into();
            }
        }
        let mut inherited = vec![];
        if let Some(Value::String(name)) = plain.shift_remove("$ref") {
            inherited.push(self.named(name, root, level));
        }
        if let Some(Value::Array(parts)) = plain.shift_remove("allOf") {
            inherited.extend(parts.iter().map(|part| self.schema(part, root, level + 1)));
        }
        if let Some(Value::Array(mut branches)) =
            plain.shift_remove("anyOf").or_else(|| plain.shift_remove("oneOf"))
        {
            if branches.len() > 1 && branches.extract_if(.., |branch| branch["type"] == "null").count() > 0 {
                plain.insert("nullable".into(), true.into());
            }
            let branches: Vec<_> =
                branches.iter().map(|branch| self.schema(branch, root, level + 1)).collect();
            if branches.len() > 1 {
                plain.insert("oneOf".into(), json!(branches));
            }
            if branches.len() == 1 || self.fills {
                inherited.extend(branches.into_iter().take(1));
            }
        }
        for (key, value) in inherited.into_iter().flatten() {
            match (plain.get_mut(&key), value) {
                (Some(Value::Object(own)), Value::Object(more)) if key == "properties" => own.extend(more),
                (Some(Value::Array(own)), Value::Array(more)) if key == "required" => own.extend(more),
                (Some(_), _) => {}
                (None, value) => drop(plain.insert(key, value)),
            }
        }
        self.settle_type(&mut plain, level);
        // gpt-oss's template adds such a default to a string.
        if plain.contains_key("enum") || plain.contains_key("oneOf") {
            plain
                .get_mut("default")
                .filter(|it| !it.is_string())
                .into_iter()
                .for_each(|it| *it = it.to_string().into());
        }
        plain
    }

    /// What a `$ref` names, or just "an object" if that holds itself or is past a limit.
    fn named(&mut self, name: String, root: &Value, level: usize) -> Map<String, Value> {
        let may_inline = level < MOST_LEVELS && self.within.len() < MOST_LEVELS && self.bytes_left > 0;
        let target = name.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
        let Some(target) = target.filter(|_| may_inline && name != "#" && !self.within.contains(&name))
        else {
            return Map::from_iter([("type".to_owned(), json!("object"))]);
        };
        self.bytes_left = self.bytes_left.saturating_sub(text_bytes(target) + name.len());
        self.within.push(name);
        let plain = self.schema(target, root, level);
        self.within.pop();
        plain
    }

    fn settle_type(&self, plain: &mut Map<String, Value>, level: usize) {
        if let Some(Value::Array(types)) = plain.get("type") {
            let others: Vec<_> = types.iter().filter(|&kind| kind != "null").cloned().collect();
            if let Some(first) = others.first().filter(|_| others.len() == 1 || self.fills) {
                plain.extend((others.len() < types.len()).then(|| ("nullable".to_owned(), json!(true))));
                plain.insert("type".into(), first.clone());
            }
        }
        if self.fills {
            let is_object = level == 0 || plain.contains_key("properties");
            plain.entry("type").or_insert(if is_object { "object" } else { "string" }.into());
        }
    }
}

/// With the description and the parameters that OpenAI's API lets a tool leave out.
fn completed(mut tools: Vec<Value>) -> Vec<Value> {
    for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        if let Some(parameters) = function.entry("parameters").or_insert(json!({})).as_object_mut() {
            parameters.entry("type").or_insert("object".into());
            parameters.entry("properties").or_insert(json!({}));
        }
    }
    tools
}

/// Puts a [`JOINER`] after a keyword at the start of a property's name. Longer names get it too, so all sort as before.
fn disguise_keywords(schema: &mut Value) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        let disguised = |(mut name, mut property): (String, Value)| {
            let starts = |word: &&str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
            if let Some(word) = KEYWORDS.into_iter().find(starts) {
                name.insert(word.len(), JOINER);
            }
            disguise_keywords(&mut property);
            (name, property)
        };
        *properties = std::mem::take(properties).into_iter().map(disguised).collect();
    }
    for key in ["items", "additionalProperties"] {
        schema.get_mut(key).into_iter().for_each(disguise_keywords);
    }
}

impl ChatFormat {
    fn with_tools(&self, tools: Vec<Value>) -> Option<String> {
        let options = ChatOptions { tools: Some(tools), ..ChatOptions::default() };
        self.template.render(&[json!({ "role": "user", "content": "Go on." })], &options).ok()
    }

    fn writes_schemas_whole(&self) -> bool {
        *self.findings.writes_schemas_whole.get_or_init(|| {
            let property = json!({ "anyOf": [{ "$ref": "#/$defs/b" }, { "type": "null" }] });
            let named = json!({ "b": { "type": "string", "enum": [probe(0)] } });
            let parameters = json!({ "type": "object", "properties": { "a": property }, "$defs": named });
            self.with_tools(vec![tool("Any.", parameters)]).is_some_and(|text| text.contains(&probe(0)))
        })
    }

    fn hides_keywords(&self) -> bool {
        *self.findings.hides_keywords.get_or_init(|| {
            let shows = |name: &str| {
                let properties = json!({ name: { "type": "string", "description": probe(0) } });
                let parameters = json!({ "type": "object", "properties": properties });
                self.with_tools(vec![tool("Any.", parameters)]).is_some_and(|text| text.contains(&probe(0)))
            };
            !KEYWORDS.into_iter().all(shows) && shows("a")
        })
    }

    /// A `tool` that has its tags, in a form of which the template writes each parameter, whatever its name.
    pub(super) fn with_every_parameter(&self, mut tool: Value) -> Value {
        // A browser has no tools.
        if cfg!(not(target_family = "wasm")) && self.hides_keywords() {
            tool.pointer_mut("/function/parameters").into_iter().for_each(disguise_keywords);
        }
        tool
    }

    /// The options for a chat with these tools, which are described if the template's way of calling is not known.
    #[inline(always)] // So that a build which never has tools, as the browser's, links none of this file.
    pub fn offering(&self, tools: Option<Vec<Value>>) -> ChatOptions {
        let describes_tools = self.call_style().is_none();
        let tools = tools.map(|tools| if describes_tools { tools } else { self.fitted(tools) });
        ChatOptions { describes_tools, tools, ..ChatOptions::default() }
    }

    /// The definitions of `tools`, changed no more than the template needs.
    fn fitted(&self, tools: Vec<Value>) -> Vec<Value> {
        let plain =
            if self.writes_schemas_whole() { tools.clone() } else { Simplifier::tools(&tools, false) };
        let forms: [&dyn Fn() -> Vec<Value>; 3] =
            [&|| plain.clone(), &|| completed(plain.clone()), &|| completed(Simplifier::tools(&tools, true))];
        let fitted =
            forms.into_iter().map(|form| form()).find(|form| self.with_tools(form.clone()).is_some());
        fitted.unwrap_or(tools)
    }
}
