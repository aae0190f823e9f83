//! `tools` and `tool_choice`. A model knows only functions, so each kind of tool becomes one.

use std::collections::HashMap;

use serde_json::{Value, json};
use surefoot::{Options, ToolChoice};

use crate::error::Result;
use crate::exchange::Content;
use crate::exchange::tools::{Function, MOST_TOOLS, Toolbox};
use crate::fields::Fields;

/// The name of the tool by which a client finds further tools.
pub const SEARCH: &str = "tool_search";

/// The one argument of the function that stands for a custom tool.
pub const INPUT: &str = "input";

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Function,
    /// It takes free text.
    Custom,
    Search,
}

/// A tool as the client knows it.
pub struct Original {
    pub name: String,
    pub namespace: Option<String>,
    pub sort: Sort,
}

/// By the names that the model knows.
pub type Originals = HashMap<String, Original>;

#[derive(Default)]
pub struct Tools {
    toolbox: Toolbox,
    originals: Originals,
}

/// The name by which the model knows a tool. Some ways of writing a call would read a dot or a colon otherwise.
fn flat(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// The same for the tool that `fields` refer to.
pub fn flat_name(fields: &mut Fields) -> Result<String> {
    Ok(flat(fields.text("namespace")?.as_deref(), &fields.require_text("name")?))
}

/// The schema of a custom tool's arguments. A regular expression is enforced, and a grammar is only shown.
fn custom_schema(fields: &mut Fields, description: &mut String) -> Result<Value> {
    let mut input = json!({ "type": "string", "description": "The whole input, as plain text." });
    if let Some(mut format) = fields.object("format")? {
        if format.require_word("type", &["text", "grammar"])? == "grammar" {
            let definition = format.require_text("definition")?;
            if format.require_word("syntax", &["lark", "regex"])? == "regex" {
                input["pattern"] = format!("^(?:{definition})$").into();
            } else {
                *description += &format!("\nThe input must follow this Lark grammar:\n{definition}");
                format.ignore("syntax=lark")?;
            }
        }
        format.finish()?;
    }
    Ok(
        json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT], "additionalProperties": false }),
    )
}

impl Tools {
    /// Adds tools, which the template shows from the start if they are `listed`. Otherwise a conversation loads them,
    /// and this gives the text that tells the model so.
    pub fn add(&mut self, definitions: Vec<Fields>, are_listed: bool) -> Result<String> {
        let functions = self.functions(definitions)?.into_iter();
        let each = |function| match are_listed {
            true => self.toolbox.list(function).map(|()| String::new()),
            false => self.toolbox.load(function),
        };
        functions.map(each).collect::<Result<Content>>().map(|all| all.text)
    }

    fn functions(&mut self, definitions: Vec<Fields>) -> Result<Vec<Function>> {
        let mut functions = vec![];
        for mut fields in definitions {
            if fields.peek("type").is_none_or(|kind| kind != "namespace") {
                functions.extend(self.function(fields, None, None)?);
                continue;
            }
            let (name, mut about) = (fields.require_text("name")?, fields.text("description")?);
            for member in fields.objects("tools", MOST_TOOLS)? {
                // What a namespace is for is said once, before its first tool.
                functions.extend(self.function(member, Some(&name), about.take())?);
            }
            fields.pass(&["type"]);
            fields.finish()?;
        }
        Ok(functions)
    }

    /// `None` for a tool that only OpenAI can run, or whose schema only its models know.
    fn function(
        &mut self,
        mut fields: Fields,
        namespace: Option<&str>,
        about: Option<String>,
    ) -> Result<Option<Function>> {
        let sort = match fields.require_text("type")?.as_str() {
            "function" => Sort::Function,
            "custom" => Sort::Custom,
            SEARCH if fields.text("execution")?.is_some_and(|place| place == "client") => Sort::Search,
            other => return fields.ignore(&format!("type={other}")).map(|()| None),
        };
        let name = if sort == Sort::Search { SEARCH.into() } else { fields.require_text("name")? };
        let mut description = Content::from_iter(about.into_iter().chain(fields.text("description")?)).text;
        let schema = match sort {
            Sort::Custom => Some(custom_schema(&mut fields, &mut description)?),
            _ => fields.value("parameters"),
        };
        let function =
            Function::new(&mut fields, &flat(namespace, &name), &description, ("parameters", schema))?;
        // A tool that could wait until a search finds it is shown at once.
        fields.pass(&["defer_loading", "output_schema"]);
        fields.finish()?;
        self.originals
            .insert(function.name().into(), Original { name, namespace: namespace.map(Into::into), sort });
        Ok(Some(if sort == Sort::Custom { function.strict() } else { function }))
    }

    /// Adds the tools to `options`, with the request's choice among them.
    pub fn add_to(self, options: Options, fields: &mut Fields) -> Result<(Options, Originals)> {
        let options = self
            .toolbox
            .add_to(options)
            .parallel_tool_calls(fields.flag("parallel_tool_calls")?.unwrap_or(true));
        let mode = |word| match word {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        };
        if !fields.peek("tool_choice").is_some_and(Value::is_object) {
            let choice = mode(fields.word("tool_choice", &["auto", "none", "required"])?);
            return Ok((options.tool_choice(choice), self.originals));
        }
        let mut choice = fields.require_object("tool_choice")?;
        let options = match choice.require_word("type", &["function", "custom", "allowed_tools"])? {
            "allowed_tools" => {
                let mut names = vec![];
                for mut tool in choice.objects("tools", MOST_TOOLS)? {
                    match tool.require_text("type")?.as_str() {
                        "function" | "custom" => names.push(flat_name(&mut tool)?),
                        other => tool.ignore(&format!("type={other}"))?,
                    }
                }
                options.tool_choice(mode(choice.word("mode", &["auto", "required"])?)).allowed_tools(names)
            }
            _ => options.tool_choice(ToolChoice::Named(flat_name(&mut choice)?)),
        };
        choice.finish().map(|()| (options, self.originals))
    }
}
