//! The limits on JSON Schemas, which are checked first, since compiling one cannot be stopped.
//!
//! llguidance multiplies a schema out: what stands beside an `anyOf`, or meets it through `allOf` or `$ref`, is
//! copied into each branch. So a small schema can take gigabytes, and its size is counted in the same way here.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use surefoot_core::{Bytes, Error, Result};

use super::unusable;

/// Each of these is for the schemas of one reply together.
pub(super) const MOST_BYTES: usize = 500_000;
pub(super) const DEEPEST_NESTING: usize = 64;
const MOST_VALUES: usize = 20_000;
const MOST_PROPERTIES: usize = 2_000;
const MOST_REFERENCES: usize = 1_000;
const MOST_PATTERN_BYTES: usize = 20_000;
const MOST_PATTERN_PROPERTIES: usize = 32;
const MOST_MULTIPLIED_VALUES: usize = 200_000;

/// The parser has four items for each optional property of an object, and room for 2,000.
const MOST_OPTIONAL: usize = 490;
/// With `minProperties` or `maxProperties` the time grows with the cube.
const MOST_COUNTED_OPTIONAL: usize = 50;
/// Of the schemas that one value must match at once, and of the levels that a schema has multiplied out.
const MOST_COMBINED: usize = 128;

/// So much text counts as one value.
const VALUE_BYTES: usize = 64;

/// The keywords that hold schemas for a value's parts. The first has them by name.
const PARTS: [&str; 6] =
    ["properties", "patternProperties", "additionalProperties", "items", "prefixItems", "additionalItems"];

fn is_constraint(keyword: &str) -> bool {
    ["min", "max", "exclusive"].iter().any(|start| keyword.starts_with(start))
        || ["type", "const", "required", "pattern", "format", "multipleOf"].contains(&keyword)
        || PARTS.contains(&keyword)
}

pub(super) fn too_large() -> Error {
    unusable(format!("it is larger than the limit of {}", Bytes(MOST_BYTES as u64)))
}

fn at_most(count: usize, most: usize, what: &str) -> Result<()> {
    if count <= most {
        Ok(())
    } else {
        Err(unusable(format!("it has {count} {what}, and the limit is {most}")))
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// What a schema has as it is written.
#[derive(Default)]
struct Tally<'a> {
    values: usize,
    text: usize,
    depth: usize,
    properties: usize,
    pattern_bytes: usize,
    pattern_properties: usize,
    references: BTreeSet<&'a str>,
}

impl<'a> Tally<'a> {
    fn add(&mut self, value: &'a Value, depth: usize) {
        (self.values, self.depth) = (self.values + 1, self.depth.max(depth));
        self.text +=
            value.as_str().map_or(0, str::len) + entries(value).map(|(key, _)| key.len()).sum::<usize>();
        let unlisted = items(&value["required"]).iter().filter_map(Value::as_str);
        self.properties += unlisted.filter(|name| value["properties"].get(name).is_none()).count();
        self.properties += entries(&value["properties"]).count();
        let patterns = entries(&value["patternProperties"]).map(|(pattern, _)| pattern.as_str());
        self.pattern_bytes += patterns.chain(value["pattern"].as_str()).map(str::len).sum::<usize>();
        self.pattern_properties += entries(&value["patternProperties"]).count();
        self.references.extend(value["$ref"].as_str());
        let children = items(value).iter().chain(entries(value).map(|(_, field)| field));
        children.for_each(|child| self.add(child, depth + 1));
    }

    fn size_of(value: &'a Value) -> usize {
        let mut tally = Self::default();
        tally.add(value, 0);
        tally.values + tally.text / VALUE_BYTES
    }
}

/// A value must match one of these schemas, or be one of these values.
#[derive(Clone, Copy)]
enum Choice<'a> {
    Schemas(&'a [Value]),
    Values(&'a [Value]),
}

/// Walks a schema as it is when multiplied out.
struct Expansion<'a> {
    root: &'a Value,
    /// A reference that stands alone is compiled once, and not copied.
    seen: BTreeSet<&'a str>,
    unvisited: Vec<&'a Value>,
    size: usize,
}

impl<'a> Expansion<'a> {
    fn count(&mut self, values: usize) -> Result<()> {
        self.size += values;
        let why = || format!("multiplied out, it is past the limit of {MOST_MULTIPLIED_VALUES} values");
        if self.size <= MOST_MULTIPLIED_VALUES { Ok(()) } else { Err(unusable(why())) }
    }

    fn target(&self, reference: &str) -> Option<&'a Value> {
        self.root.pointer(reference.strip_prefix('#')?)
    }

    /// Counts a value that must match all `schemas`, the own keywords of all `plain` ones, and all `choices`.
    fn visit(
        &mut self,
        mut schemas: Vec<&'a Value>,
        mut plain: Vec<&'a Value>,
        mut choices: Vec<Choice<'a>>,
        depth: usize,
    ) -> Result<()> {
        while let Some(schema) = schemas.pop() {
            self.count(1)?;
            plain.extend(entries(schema).any(|(keyword, _)| is_constraint(keyword)).then_some(schema));
            choices.extend(
                ["anyOf", "oneOf"].iter().filter_map(|it| schema.get(it)).map(items).map(Choice::Schemas),
            );
            choices.extend(schema.get("enum").map(items).map(Choice::Values));
            schemas.extend(items(&schema["allOf"]).iter().filter(|it| it.is_object()));
            let Some(reference) = schema["$ref"].as_str() else { continue };
            let is_alone = schemas.is_empty() && plain.is_empty() && choices.is_empty();
            match self.target(reference) {
                Some(target) if is_alone => {
                    self.unvisited.extend(self.seen.insert(reference).then_some(target))
                }
                Some(target) => schemas.push(target),
                None if is_alone => {}
                None => self.count(Tally::size_of(self.root))?,
            }
        }
        at_most(depth.max(plain.len() + choices.len()), MOST_COMBINED, "schemas that combine or nest")?;
        let Some(choice) = choices.pop() else { return self.visit_plain(&plain, depth) };
        let (Choice::Schemas(branches) | Choice::Values(branches)) = choice;
        for branch in branches {
            let is_schema = matches!(choice, Choice::Schemas(_));
            self.count(if is_schema { 0 } else { Tally::size_of(branch) })?;
            self.visit(
                Vec::from_iter(is_schema.then_some(branch)),
                plain.clone(),
                choices.clone(),
                depth + 1,
            )?;
        }
        Ok(())
    }

    fn visit_plain(&mut self, plain: &[&'a Value], depth: usize) -> Result<()> {
        let (mut named, mut required) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        let (mut patterned, mut placed) = (vec![], Vec::<Vec<_>>::new());
        for schema in plain {
            let held = ["const", "pattern", "required"].iter().filter_map(|keyword| schema.get(keyword));
            let names: usize = entries(&schema["properties"]).map(|(name, _)| name.len()).sum();
            self.count(1 + held.map(Tally::size_of).sum::<usize>() + names / VALUE_BYTES)?;
            entries(&schema["properties"])
                .for_each(|(name, part)| named.entry(name.as_str()).or_default().push(part));
            required.extend(items(&schema["required"]).iter().filter_map(Value::as_str));
            patterned.extend(entries(&schema["patternProperties"]).map(|(_, part)| vec![part]));
            for listed in ["prefixItems", "items"].map(|keyword| items(&schema[keyword])) {
                placed.resize(placed.len().max(listed.len()), vec![]);
                placed.iter_mut().zip(listed).for_each(|(parts, part)| parts.push(part));
            }
        }
        let optional = named.keys().filter(|name| !required.contains(*name)).count();
        at_most(optional, MOST_OPTIONAL, "optional properties in one object")?;
        if plain.iter().any(|schema| schema.get("minProperties").or(schema.get("maxProperties")).is_some()) {
            at_most(
                optional,
                MOST_COUNTED_OPTIONAL,
                "optional properties beside minProperties or maxProperties",
            )?;
        }
        // What one schema says of all other properties or items applies to those that another lists.
        let others = |keywords: &'static [&str]| {
            plain
                .iter()
                .flat_map(move |schema| keywords.iter().map(move |it| &schema[it]))
                .filter(|it| it.is_object())
        };
        let [properties, rest] = [&["additionalProperties"][..], &["items", "additionalItems"]].map(others);
        let (properties, rest) = (Vec::from_iter(properties), Vec::from_iter(rest));
        let listed = named.into_values().chain(patterned).map(|parts| (parts, &properties));
        let listed = listed.chain(placed.into_iter().map(|parts| (parts, &rest)));
        let met =
            listed.map(|(parts, others)| if plain.len() > 1 { [&parts[..], others].concat() } else { parts });
        for parts in met.chain([properties.clone(), rest.clone()]).filter(|parts| !parts.is_empty()) {
            self.visit(parts, vec![], vec![], depth + 1)?;
        }
        Ok(())
    }
}

/// Refuses the schemas of one reply if they are past a limit.
pub(super) fn check(schemas: &[&Value]) -> Result<()> {
    let mut tally = Tally::default();
    schemas.iter().for_each(|schema| tally.add(schema, 0));
    if tally.text > MOST_BYTES {
        return Err(too_large());
    }
    at_most(tally.depth, DEEPEST_NESTING, "levels of nesting")?;
    at_most(tally.properties, MOST_PROPERTIES, "properties")?;
    at_most(tally.references.len(), MOST_REFERENCES, "different references")?;
    at_most(tally.values, MOST_VALUES, "JSON values")?;
    at_most(tally.pattern_bytes, MOST_PATTERN_BYTES, "bytes of patterns")?;
    at_most(tally.pattern_properties, MOST_PATTERN_PROPERTIES, "patternProperties")?;
    let mut size = 0;
    for &root in schemas {
        let mut expansion = Expansion { root, seen: BTreeSet::new(), unvisited: vec![root], size };
        while let Some(schema) = expansion.unvisited.pop() {
            expansion.visit(vec![schema], vec![], vec![], 0)?;
        }
        size = expansion.size;
    }
    Ok(())
}
