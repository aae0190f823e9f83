//! `tools`, `tool_choice` and `response_format`.

use serde_json::{Value, json};
use surefoot_engine::{Callable, ToolShape};
use surefoot_models::dialect::CallStyle;

use crate::error::{ApiError, Result, quoted};
use crate::fields::Fields;

const MOST_TOOLS: usize = 128;
const LONGEST_NAME: usize = 128;

/// The JSON Schema of a reply's content, if that is not free text.
pub fn answer_schema(fields: &mut Fields) -> Result<Option<Value>> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let kinds = "text, json_object or json_schema";
    let schema = match format.require::<String>("type", kinds)?.as_str() {
        "text" => None,
        "json_object" => Some(json!({ "type": "object" })),
        "json_schema" => {
            let mut described = format.require_object("json_schema")?;
            let schema = described.require("schema", "a JSON Schema")?;
            described.pass(&["name", "description", "strict"]);
            described.finish().map(|()| Some(schema))?
        }
        _ => return Err(format.invalid("type", format!("must be {kinds}"))),
    };
    format.finish().map(|()| schema)
}

struct Tool {
    /// As the client gave it, which is how templates want it.
    definition: Value,
    name: String,
    parameters: Value,
    is_strict: bool,
    may_be_called: bool,
}

impl Tool {
    fn read(tool: Fields) -> Result<Self> {
        let path = tool.path("");
        let definition = Value::Object(tool.rest());
        let mut tool = Fields::new(path.trim_end_matches('.'), definition.clone())?;
        tool.only("type", json!("function"))?;
        let mut function = tool.require_object("function")?;
        let name: String = function.require("name", "a string")?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte));
        if !is_plain || !(1..=LONGEST_NAME).contains(&name.len()) {
            let why = format!("must have 1 to {LONGEST_NAME} of the letters, digits and the signs _-.:");
            return Err(function.invalid("name", why));
        }
        let parameters = function.value("parameters");
        let mut parameters = parameters.unwrap_or_else(|| json!({ "additionalProperties": false }));
        if !parameters.is_object() || parameters.get("type").is_some_and(|kind| kind != "object") {
            return Err(function.invalid("parameters", "must be the JSON Schema of an object"));
        }
        parameters["type"] = json!("object");
        let is_strict = function.flag("strict")?.unwrap_or(false);
        Ok(Self { definition, name, parameters, is_strict, may_be_called: true })
    }
}

/// The tools that a reply may call.
pub struct Tools {
    all: Vec<Tool>,
    must_call: bool,
    may_call_many: bool,
}

impl Tools {
    /// `None` if no call may be made. The model is then not told of any tool.
    pub fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let all =
            fields.objects("tools", MOST_TOOLS)?.into_iter().map(Tool::read).collect::<Result<Vec<_>>>()?;
        let is_repeated =
            |(index, tool): &(usize, &Tool)| all[..*index].iter().any(|other| other.name == tool.name);
        if let Some((_, tool)) = all.iter().enumerate().find(is_repeated) {
            return Err(fields.invalid("tools", format!("has {} twice", quoted(&tool.name))));
        }
        let may_call_many = fields.flag("parallel_tool_calls")?.unwrap_or(true);
        let mut tools = Self { all, must_call: false, may_call_many };
        match fields.value("tool_choice") {
            None => {}
            Some(Value::String(mode)) if mode == "none" => return Ok(None),
            Some(Value::String(mode)) => tools.set_mode(&mode, "tool_choice")?,
            Some(choice) => tools.choose(Fields::new("tool_choice", choice)?)?,
        }
        let has_any = tools.allowed().next().is_some();
        if tools.must_call && !has_any {
            return Err(fields.invalid("tool_choice", "demands a call, and there is no tool to call"));
        }
        Ok(has_any.then_some(tools))
    }

    fn set_mode(&mut self, mode: &str, path: &str) -> Result<()> {
        self.must_call = mode == "required";
        if self.must_call || mode == "auto" {
            return Ok(());
        }
        Err(ApiError::invalid(path, format!("cannot be {}. Give auto or required", quoted(mode))))
    }

    fn choose(&mut self, mut choice: Fields) -> Result<()> {
        let chosen = match choice.object("allowed_tools")? {
            Some(mut allowed) => {
                self.set_mode(
                    &allowed.require::<String>("mode", "auto or required")?,
                    &allowed.path("mode"),
                )?;
                allowed.objects("tools", MOST_TOOLS)?
            }
            None => {
                (self.must_call, self.may_call_many) = (true, false);
                vec![choice]
            }
        };
        self.all.iter_mut().for_each(|tool| tool.may_be_called = false);
        for mut one in chosen {
            one.only("type", json!("function"))?;
            let mut function = one.require_object("function")?;
            let name: String = function.require("name", "a string")?;
            let unknown =
                || function.invalid("name", format!("is {}, which is not in 'tools'", quoted(&name)));
            self.all.iter_mut().find(|tool| tool.name == name).ok_or_else(unknown)?.may_be_called = true;
        }
        Ok(())
    }

    pub fn definitions(&self) -> Vec<Value> {
        self.all.iter().map(|tool| tool.definition.clone()).collect()
    }

    fn allowed(&self) -> impl Iterator<Item = &Tool> {
        self.all.iter().filter(|tool| tool.may_be_called)
    }

    pub fn callable(&self, style: CallStyle) -> Callable {
        Callable { style, names: self.allowed().map(|tool| tool.name.clone()).collect() }
    }

    pub fn shape<'a>(&'a self, callable: &'a Callable) -> ToolShape<'a> {
        let Self { must_call, may_call_many, .. } = *self;
        // A schema also fixes the order of the arguments, so a model that calls freely is spared it.
        let schema =
            |tool: &'a Tool| (tool.is_strict || must_call).then_some((&tool.parameters, tool.is_strict));
        ToolShape { callable, arguments: self.allowed().map(schema).collect(), must_call, may_call_many }
    }
}
