//! Turns a kernel's source and a set of definitions into WGSL.
//!
//! WGSL has no preprocessor, so the files in `kernels/` use this small one:
//!
//! | Line or token | Meaning |
//! |---|---|
//! | `#include NAME` | The text of `kernels/parts/NAME.wgsl` |
//! | `#if X`, `#if !X`, `#elif X`, `#else`, `#end` | `X` holds if it is defined and not zero |
//! | `#for i N` … `#end` | Repeats with `$i` from 0; `N` is a number or a definition |
//! | `#each s LIST` … `#end` | Repeats with each entry's own definitions, counting in `$s` |
//! | `#read name: T`, `#write name: T` | Declares the next storage binding |
//! | `$NAME` | A definition's value |

use std::collections::BTreeMap;
use std::fmt::Write;

use surefoot_core::{Error, Result};

/// The files of a folder. A browser gets only those before the semicolon.
macro_rules! sources {
    ($folder:literal: $($name:literal),*; $($native:literal),*) => {
        &[
            $(($name, include_str!(concat!("../kernels/", $folder, $name, ".wgsl"))),)*
            $(
                #[cfg(not(target_family = "wasm"))]
                ($native, include_str!(concat!("../kernels/", $folder, $native, ".wgsl"))),
            )*
        ]
    };
}

pub(crate) static KERNELS: &[(&str, &str)] = sources!("":
    "array_product", "array_elementwise", "attention_decode", "attention_merge", "attention_prefill", "cache_write",
    "delta_convolve", "delta_finish", "delta_net", "embed", "experts_down", "experts_sort", "experts_sum", "experts_up",
    "map", "matmul", "matvec", "norm", "pool", "rope", "route", "sample_draw", "sample_rank";
    "attention_cooperative", "attention_grouped", "convolution", "experts_join", "expression_map", "expression_sum",
    "indexer_choose", "indexer_cooperative", "indexer_score", "indexer_write", "matmul_cooperative", "repack",
    "serial");

pub(crate) static PARTS: &[(&str, &str)] = sources!("parts/":
    "activations", "arrays", "base", "cache", "choices", "formats", "heads", "input", "levels", "product", "ranks",
    "reduce", "sequences", "staging", "state", "step", "team", "tiling";
    "band", "bias", "cache_q8", "distance_bias", "down_bias", "expression", "gating", "indexer", "lattices", "minifloats",
    "selection", "sigmoid_route", "sinks", "tile");

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Definition {
    Number(usize),
    /// An F32's bits.
    Float(u32),
    Text(&'static str),
    List(Vec<Defines>),
}

impl From<usize> for Definition {
    fn from(number: usize) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Definition {
    fn from(holds: bool) -> Self {
        Self::Number(holds.into())
    }
}

impl From<f32> for Definition {
    fn from(float: f32) -> Self {
        Self::Float(float.to_bits())
    }
}

impl From<&'static str> for Definition {
    fn from(text: &'static str) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<Defines>> for Definition {
    fn from(list: Vec<Defines>) -> Self {
        Self::List(list)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Defines(BTreeMap<&'static str, Definition>);

impl Defines {
    pub fn set(&mut self, name: &'static str, value: impl Into<Definition>) -> &mut Self {
        self.0.insert(name, value.into());
        self
    }

    pub fn with(mut self, name: &'static str, value: impl Into<Definition>) -> Self {
        self.set(name, value);
        self
    }

    pub fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }
}

/// One variant of one kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub defines: Defines,
}

/// A storage buffer that a shader declares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Declared {
    pub name: String,
    pub written: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Source {
    pub wgsl: String,
    /// In the order of their binding numbers.
    pub buffers: Vec<Declared>,
    /// The lines that it was made from, by address.
    #[cfg(test)]
    pub lines: std::collections::BTreeSet<*const u8>,
}

impl Kernel {
    /// One that has no variants.
    #[cfg(not(target_family = "wasm"))]
    pub fn plain(name: &'static str) -> Self {
        Self { name, defines: Defines::default() }
    }

    /// Whether it uses cooperative matrices.
    #[cfg(not(target_family = "wasm"))]
    pub fn has_fragments(&self) -> bool {
        self.defines.0.contains_key("FRAGMENT")
    }

    pub fn source(&self) -> Result<Source> {
        let mut expansion =
            Expansion { scopes: vec![&self.defines], counters: vec![], out: Source::default() };
        expansion
            .file(KERNELS, self.name)
            .map_err(|why| Error::internal(format!("cannot prepare the {} kernel", self.name), why))?;
        Ok(expansion.out)
    }
}

struct Expansion<'a> {
    /// The innermost is last.
    scopes: Vec<&'a Defines>,
    counters: Vec<(&'a str, usize)>,
    out: Source,
}

/// One arm of a block: the directive that opens it, and its lines.
type Arm<'a, 'b> = (&'a str, &'b [&'a str]);

/// Splits the block that opens at `lines[0]` into its arms, and gives the lines after its `#end`.
fn block<'a, 'b>(lines: &'b [&'a str]) -> Result<(Vec<Arm<'a, 'b>>, &'b [&'a str]), String> {
    let (mut arms, mut opened, mut depth) = (vec![], 0, 0);
    for (at, line) in lines.iter().enumerate().skip(1) {
        match (line.split(' ').next().unwrap_or_default(), depth) {
            ("#if" | "#for" | "#each", _) => depth += 1,
            ("#end", 1..) => depth -= 1,
            (word @ ("#elif" | "#else" | "#end"), 0) => {
                arms.push((lines[opened], &lines[opened + 1..at]));
                opened = at;
                if word == "#end" {
                    return Ok((arms, &lines[at + 1..]));
                }
            }
            _ => {}
        }
    }
    Err(format!("`{}` has no end", lines[0]))
}

impl<'a> Expansion<'a> {
    fn find(&self, name: &str) -> Option<&'a Definition> {
        self.scopes.iter().rev().find_map(|scope| scope.0.get(name))
    }

    fn holds(&self, directive: &str) -> bool {
        let Some((_, condition)) = directive.split_once(' ') else { return true };
        let defined =
            !matches!(self.find(condition.trim_start_matches('!')), None | Some(Definition::Number(0)));
        defined != condition.starts_with('!')
    }

    fn file(&mut self, files: &[(&str, &'static str)], name: &str) -> Result<(), String> {
        let (_, text) = files.iter().find(|file| file.0 == name).ok_or(format!("there is no file {name}"))?;
        self.lines(&text.lines().collect::<Vec<_>>())
    }

    fn lines(&mut self, mut lines: &[&'a str]) -> Result<(), String> {
        while let [line, rest @ ..] = lines {
            let mut rest = rest;
            #[cfg(test)]
            self.out.lines.insert(line.as_ptr());
            match line.split_once(' ') {
                Some(("#include", name)) => self.file(PARTS, name)?,
                Some((access @ ("#read" | "#write"), declaration)) => {
                    self.declare(declaration, access == "#write")?
                }
                Some(("#if", _)) => {
                    let arms;
                    (arms, rest) = block(lines)?;
                    if let Some((_, body)) = arms.into_iter().find(|(directive, _)| self.holds(directive)) {
                        self.lines(body)?;
                    }
                }
                Some(("#for" | "#each", header)) => {
                    let arms;
                    (arms, rest) = block(lines)?;
                    self.repeat(header, arms[0].1)?;
                }
                _ if line.trim_start().starts_with("//") => {}
                _ => {
                    let line = self.substitute(line)?;
                    self.out.wgsl.extend([&line, "\n"]);
                }
            }
            lines = rest;
        }
        Ok(())
    }

    fn repeat(&mut self, header: &'a str, body: &[&'a str]) -> Result<(), String> {
        let (counter, over) =
            header.split_once(' ').ok_or(format!("`{header}` names nothing to repeat over"))?;
        let entries: Vec<Option<&Defines>> = match (over.parse(), self.find(over)) {
            (Ok(count), _) | (_, Some(&Definition::Number(count))) => vec![None; count],
            (_, Some(Definition::List(list))) => list.iter().map(Some).collect(),
            _ => return Err(format!("{over} is neither a number nor a list")),
        };
        let depth = self.scopes.len();
        for (count, entry) in entries.into_iter().enumerate() {
            self.scopes.extend(entry);
            self.counters.push((counter, count));
            self.lines(body)?;
            self.counters.pop();
            self.scopes.truncate(depth);
        }
        Ok(())
    }

    fn declare(&mut self, declaration: &str, written: bool) -> Result<(), String> {
        let declaration = self.substitute(declaration)?;
        let (binding, access) = (self.out.buffers.len(), if written { "read_write" } else { "read" });
        self.out.wgsl += &format!("@group(0) @binding({binding}) var<storage, {access}> {declaration};\n");
        let name = declaration.split(':').next().unwrap_or_default().to_owned();
        self.out.buffers.push(Declared { name, written });
        Ok(())
    }

    /// A counter's name is one small letter; a definition's is capitals, digits and underscores.
    fn substitute(&self, line: &str) -> Result<String, String> {
        let mut pieces = line.split('$');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let in_name = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
            let length = piece.find(|c| !in_name(c)).unwrap_or(piece.len()).max(1);
            let (name, rest) = piece.split_at_checked(length).ok_or("a `$` names nothing")?;
            let counter = self.counters.iter().rev().find(|counter| counter.0 == name);
            match (counter, self.find(name)) {
                (Some((_, count)), _) => write!(text, "{count}{rest}"),
                (_, Some(Definition::Number(number))) => write!(text, "{number}u{rest}"),
                (_, Some(&Definition::Float(bits))) => write!(text, "({:e}f){rest}", f32::from_bits(bits)),
                (_, Some(Definition::Text(value))) => write!(text, "{value}{rest}"),
                _ => return Err(format!("{name} has no value")),
            }
            .map_err(|error| error.to_string())?;
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &'static str, defines: &Defines) -> Result<Source, String> {
        let mut expansion = Expansion { scopes: vec![defines], counters: vec![], out: Source::default() };
        expansion.file(&[("test", text)], "test").map(|()| expansion.out)
    }

    #[test]
    fn blocks_nest_and_inner_definitions_win() {
        let list = vec![Defines::default().with("N", 2), Defines::default().with("WIDE", true)];
        let defines = Defines::default().with("N", 1).with("LIST", list).with("HALF", 0.5);
        let text = "#each s LIST\n#for i N\n#if WIDE\nw$s$i\n#elif !NONE\nn$s_$i $N\n#else\nnever\n#end\n#end\n#end\n\
                    #write out$N: T\n$HALF";
        let source = expand(text, &defines).unwrap();
        let expected =
            "n0_0 2u\nn0_1 2u\nw10\n@group(0) @binding(0) var<storage, read_write> out1u: T;\n(5e-1f)\n";
        assert_eq!(source.wgsl, expected);
        assert_eq!(source.buffers, [Declared { name: "out1u".to_owned(), written: true }]);
    }

    #[test]
    fn mistakes_are_named() {
        let nothing = Defines::default();
        assert_eq!(expand("$GONE", &nothing).unwrap_err(), "GONE has no value");
        assert_eq!(expand("#if A\nx", &nothing).unwrap_err(), "`#if A` has no end");
    }
}
