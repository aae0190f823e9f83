//! What a tool's JSON Schema says of the types of its arguments, for the styles that do not write them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// The steps that one tool's schema may take. The types of what lies beyond them count as unknown.
const STEPS_FOR_TYPES: usize = 50_000;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const INTEGER: Self = Self(2);
    pub const FRACTION: Self = Self(4);
    pub const BOOLEAN: Self = Self(8);
    pub const NULL: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const NUMBER: Self = Self::INTEGER.or(Self::FRACTION);
    pub const CONTAINER: Self = Self::ARRAY.or(Self::OBJECT);
    pub const ALL: Self = Self(127);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether it has any of `other`.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn named(name: &Value) -> Self {
        match name.as_str().unwrap_or_default() {
            "string" => Self::STRING,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "boolean" => Self::BOOLEAN,
            "null" => Self::NULL,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => Self::ALL,
        }
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(number) if number.is_f64() => Self::NUMBER,
            Value::Number(_) => Self::INTEGER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// The type of the value that this JSON text is, or starts.
    pub fn of_text(json: &str) -> Self {
        match json.bytes().next() {
            Some(b'"') => Self::STRING,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'n') => Self::NULL,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            Some(_) if json.contains(['.', 'e', 'E']) => Self::FRACTION,
            Some(_) => Self::INTEGER,
            None => Self::ALL,
        }
    }
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// One way to match a schema: by matching the own keywords of all these.
#[derive(Clone, Default)]
pub(crate) struct Branch<'a>(pub Vec<&'a Map<String, Value>>);

impl<'a> Branch<'a> {
    /// Each value that it has for `keyword`.
    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |schema| schema.get(keyword))
    }

    pub fn types(&self) -> Types {
        let union =
            |values: &[Value], of: fn(&Value) -> Types| values.iter().map(of).fold(Types::NONE, Types::or);
        let named = self.all("type").map(|names| union(listed(names), Types::named));
        let given = self.all("enum").map(|values| union(listed(values), Types::of));
        let all = named.chain(given).chain(self.all("const").map(Types::of));
        let types = all.fold(Types::ALL, |all, more| Types(all.0 & more.0));
        if self.all("nullable").any(|it| it == true) { types.or(Types::NULL) } else { types }
    }
}

/// Follows `$ref`, `allOf`, `anyOf` and `oneOf` within one schema, for a bounded number of steps.
pub(crate) struct Resolver<'a> {
    pub root: &'a Value,
    pub steps: usize,
}

impl<'a> Resolver<'a> {
    /// `None` if a reference leads nowhere, or the steps are used up.
    pub fn branches(&mut self, schema: &'a Value) -> Option<Vec<Branch<'a>>> {
        let mut branches = vec![];
        self.expand(vec![schema], Branch::default(), &mut branches).map(|()| branches)
    }

    fn expand(
        &mut self,
        mut pending: Vec<&'a Value>,
        mut branch: Branch<'a>,
        all: &mut Vec<Branch<'a>>,
    ) -> Option<()> {
        while let Some(schema) = pending.pop() {
            if schema == false {
                return Some(());
            }
            let lists = ["type", "enum", "allOf"].map(|keyword| listed(&schema[keyword]).len());
            let properties = schema["properties"].as_object().map_or(0, Map::len);
            self.steps = self.steps.checked_sub(properties + lists.iter().sum::<usize>())?;
            branch.0.extend(schema.as_object());
            if let Some(reference) = schema["$ref"].as_str() {
                pending.push(self.root.pointer(reference.strip_prefix('#')?)?);
            }
            pending.extend(schema["allOf"].as_array().into_iter().flatten());
            if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                return choices.iter().try_for_each(|choice| {
                    self.steps = self.steps.checked_sub(pending.len() + branch.0.len())?;
                    self.expand([&pending[..], &[choice]].concat(), branch.clone(), all)
                });
            }
        }
        all.push(branch);
        Some(())
    }

    fn types(&mut self, schema: &'a Value) -> Types {
        let types = self.branches(schema).iter().flatten().map(Branch::types).fold(Types::NONE, Types::or);
        if types == Types::NONE { Types::ALL } else { types }
    }
}

/// The types of one tool's arguments.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    named: BTreeMap<String, Types>,
    others: Types,
}

impl Signature {
    pub fn of(schema: &Value) -> Self {
        let mut resolver = Resolver { root: schema, steps: STEPS_FOR_TYPES };
        let mut signature = Self { named: BTreeMap::new(), others: Types::ALL };
        let alone = || vec![Branch(Vec::from_iter(schema.as_object()))];
        for branch in resolver.branches(schema).unwrap_or_else(alone) {
            for (name, schema) in branch.all("properties").filter_map(Value::as_object).flatten() {
                let types = signature.named.entry(name.clone()).or_insert(Types::NONE);
                *types = types.or(resolver.types(schema));
            }
            if let Some(schema) = branch.all("additionalProperties").next() {
                signature.others = resolver.types(schema);
            }
        }
        signature
    }

    pub fn types(&self, key: &str) -> Types {
        self.named.get(key).copied().unwrap_or(self.others)
    }

    /// The arguments that can be a list or an object, and cannot be a string. Where one of these starts with a
    /// bracket, the grammar keeps it well formed, so the reader need not wait for its end.
    pub fn containers(&self) -> impl Iterator<Item = &str> {
        let is_container = |types: Types| types.has(Types::CONTAINER) && !types.has(Types::STRING);
        self.named.iter().filter(move |&(_, &types)| is_container(types)).map(|(key, _)| key.as_str())
    }
}
