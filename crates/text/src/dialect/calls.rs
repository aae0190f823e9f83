//! The table of the ways to call a tool.

/// A way to write calls. A group of them is `open head arguments tail (between head arguments tail)* close`, where
/// all but the arguments is the pattern of a [`Frame`](super::Frame).
#[derive(Debug, PartialEq, Eq)]
pub struct CallStyle {
    /// Where in a reply a group can stand.
    pub place: Place,
    /// Before a group. Among text, whatever follows its first mark is taken for calls.
    pub open: &'static str,
    /// Before the arguments, with the tool's name.
    pub head: &'static str,
    /// How they are written.
    pub arguments: Arguments,
    /// After them. With [`Arguments::Raw`] it is one mark.
    pub tail: &'static str,
    /// Between two calls, if a group can have several.
    pub between: Option<&'static str>,
    /// After a group.
    pub close: &'static str,
    /// The tokens that end a reply, besides those in the model's files.
    pub ends: &'static [&'static str],
    /// The template sorts the arguments, so a schema's order is not the model's.
    pub sorts_keys: bool,
    /// The model at times opens a call without closing its thinking first.
    pub ends_thinking: bool,
    /// A template that shows tools and never writes a call is of this style if its prompt has these words.
    pub asked_by: Option<&'static str>,
}

/// Where calls stand in a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Anywhere in the answer.
    AmongText,
    /// One call takes the answer's place. It is text until it has named a tool.
    Alone,
    /// Each group is a message of the model's [channels](super::Channels).
    Message,
}

/// How the arguments of a call are written.
#[derive(Debug, PartialEq, Eq)]
pub enum Arguments {
    /// As a JSON object.
    Json,
    /// Each between marks: a string as it is, and any other value as JSON or as Python prints it.
    Raw {
        /// The frame before a value, which starts with a mark.
        key: &'static str,
        /// What a value may have before and after it, which is no part of it.
        padding: [&'static str; 2],
        /// The mark after it. That ends the value only if another key or the call's tail follows.
        close: &'static str,
    },
    /// As keys and literals, with commas between them.
    Literals {
        /// The frame before a value.
        key: &'static str,
        /// How a value is written.
        syntax: &'static Syntax,
    },
}

/// A language of values. Each has JSON's brackets and numbers, and both JSON's and Python's words.
#[derive(Debug, PartialEq, Eq)]
pub struct Syntax {
    /// What a string can stand between.
    pub quotes: &'static [Quote],
    /// An object's keys need no quotes.
    pub has_bare_keys: bool,
    /// If there are any, a quote ends a whole argument only before one of these. That is for templates that do
    /// not escape it.
    pub closers: &'static str,
}

/// What stands on both sides of a string.
#[derive(Debug, PartialEq, Eq)]
pub struct Quote {
    /// Its text.
    pub mark: &'static str,
    /// A backslash starts an escape.
    pub has_escapes: bool,
}

const SINGLE: Quote = Quote { mark: "'", has_escapes: true };
const DOUBLE: Quote = Quote { mark: "\"", has_escapes: true };

impl Syntax {
    /// JSON, or a value as Python prints it.
    pub const PRINTED: Self = Self { quotes: &[DOUBLE, SINGLE], has_bare_keys: false, closers: "" };
    /// The words for values, each with JSON's.
    pub const WORDS: [(&str, &str); 6] = [
        ("true", "true"),
        ("True", "true"),
        ("false", "false"),
        ("False", "false"),
        ("null", "null"),
        ("None", "null"),
    ];
}

const fn raw(key: &'static str, close: &'static str) -> Arguments {
    Arguments::Raw { key, padding: ["", ""], close }
}

/// What most rows have in common.
const JSON: CallStyle = CallStyle {
    place: Place::AmongText,
    open: "",
    head: r#"{"name": "$name", "arguments": "#,
    arguments: Arguments::Json,
    tail: "}",
    between: None,
    close: "",
    ends: &[],
    sorts_keys: false,
    ends_thinking: false,
    asked_by: None,
};
const LIST: CallStyle = CallStyle { between: Some(", "), close: "]", ..JSON };
const DEEPSEEK: CallStyle = CallStyle {
    open: "<｜tool▁calls▁begin｜>",
    head: "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail: "<｜tool▁call▁end｜>",
    between: Some(""),
    close: "<｜tool▁calls▁end｜>",
    ..JSON
};
const DSML: CallStyle = CallStyle {
    head: r#"<｜DSML｜invoke name="$name">"#,
    arguments: raw(r#"<｜DSML｜parameter name="$key" string="«true¦false»">"#, "</｜DSML｜parameter>"),
    tail: "</｜DSML｜invoke>",
    between: Some("\n"),
    ..JSON
};

impl CallStyle {
    /// Qwen's JSON, which is also Hermes's and Granite 4's, and is asked of models that have no way of their own.
    pub const USUAL: &Self = &Self { open: "<tool_call>\n", close: "\n</tool_call>", ..JSON };
    /// Llama 3's.
    pub const LLAMA: &Self = &Self {
        place: Place::Alone,
        open: "«¦<|python_tag|>»",
        head: r#"{~«¦"type": "function", »"name": "$name", "«parameters¦arguments»": "#,
        ..JSON
    };

    /// Every style. A template has the first that fits what it writes.
    pub const ALL: &[&Self] = &[
        Self::USUAL,
        // Qwen 3.5, Qwen3-Coder, Nemotron 3 and Step. Qwen3-Coder at times leaves out the first mark.
        &Self {
            open: "«<tool_call>\n¦»<function=",
            head: "$name>",
            arguments: Arguments::Raw {
                key: "<parameter=$key>",
                padding: ["\n", "\n"],
                close: "</parameter>",
            },
            tail: "</function>",
            close: "\n</tool_call>",
            ends_thinking: true,
            ..JSON
        },
        // Mistral Nemo; Mistral Small 3.2; Ministral 3 and Devstral.
        &Self { open: "[TOOL_CALLS] [", tail: r#"«, "id": "$id"¦»}"#, ..LIST },
        &Self { open: "[TOOL_CALLS]", head: "$name[CALL_ID]$id[ARGS]", tail: "", ..JSON },
        &Self { open: "[TOOL_CALLS]", head: "$name[ARGS]", tail: "", ..JSON },
        // Gemma 4.
        &Self {
            open: "<|tool_call>",
            head: "call:$name{",
            arguments: Arguments::Literals {
                key: r#"«$key¦<|"|>$key<|"|>¦"$key"»: "#,
                syntax: &Syntax {
                    quotes: &[Quote { mark: r#"<|"|>"#, has_escapes: false }, DOUBLE, SINGLE],
                    has_bare_keys: true,
                    closers: "",
                },
            },
            close: "<tool_call|>",
            ends: &["<|tool_response>", "<turn|>"],
            sorts_keys: true,
            ends_thinking: true,
            ..JSON
        },
        // Harmony.
        &Self {
            place: Place::Message,
            head: "« to=functions.$name<|channel|>commentary¦<|channel|>commentary to=functions.$name\
                ¦ to=functions.$name<|channel|>analysis¦<|channel|>analysis to=functions.$name»\
                « json¦ <|constrain|> $id¦ code¦»<|message|>",
            tail: "",
            ..JSON
        },
        // LFM2 and LFM2.5.
        &Self {
            open: "<|tool_call_start|>~[",
            head: "$name(",
            arguments: Arguments::Literals {
                key: "$key=",
                syntax: &Syntax { closers: ",)", ..Syntax::PRINTED },
            },
            tail: ")",
            close: "]<|tool_call_end|>",
            asked_by: Some("List of tools: "),
            ..LIST
        },
        // Granite 3. Granite 3.1 writes the second mark, though its template asks for the first.
        &Self { open: "«<|tool_call|>¦<tool_call>»~[", asked_by: Some("<|tool_call|>"), ..LIST },
        // Inkling.
        &Self {
            place: Place::Message,
            head: r#"«$name¦»<|content_invoke_tool_json|>{"name": "$name", "args": "#,
            sorts_keys: true,
            ..JSON
        },
        // Muse.
        &Self {
            place: Place::Message,
            head: " to=$name<|message|><atem:function_calls>\n<atem:invoke name=\"$name\">",
            arguments: raw(r#"<atem:parameter name="$key">"#, "</atem:parameter>"),
            tail: "</atem:invoke>",
            close: "\n</atem:function_calls>",
            ..JSON
        },
        // GLM, Laguna, Ling and Spark.
        &Self {
            open: "<tool_call>",
            head: "$name",
            arguments: raw("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>"),
            tail: "</tool_call>",
            ends: &["<|observation|>"],
            ..JSON
        },
        // K2 Horizon.
        &Self {
            open: "<ifm|tool_calls>\n",
            head: "<ifm|tool_call>$name",
            arguments: raw("<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>", "</ifm|arg_value>"),
            tail: "</ifm|tool_call>",
            between: Some("\n"),
            close: "\n</ifm|tool_calls>",
            ..JSON
        },
        // Hy3.
        &Self {
            open: "<tool_calls:opensource>\n",
            head: "<tool_call:opensource>$name<tool_sep:opensource>",
            arguments: raw(
                "<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>",
                "</arg_value:opensource>",
            ),
            tail: "</tool_call:opensource>",
            between: Some("\n"),
            close: "\n</tool_calls:opensource>",
            ..JSON
        },
        // Seed.
        &Self {
            open: "<seed:tool_call>\n",
            head: "<function=$name>",
            arguments: raw("<parameter=$key>", "</parameter>"),
            tail: "</function>",
            close: "\n</seed:tool_call>",
            ..JSON
        },
        // DeepSeek V3 and R1; V3.1; V3.2; V4.
        &Self {
            head: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
            tail: "\n```<｜tool▁call▁end｜>",
            between: Some("\n"),
            ..DEEPSEEK
        },
        &DEEPSEEK,
        &Self { open: "<｜DSML｜function_calls>\n", close: "\n</｜DSML｜function_calls>", ..DSML },
        &Self { open: "<｜DSML｜tool_calls>\n", close: "\n</｜DSML｜tool_calls>", ..DSML },
        // MiniMax M1 and M2.
        &Self { open: "<tool_calls>\n", between: Some("\n"), close: "\n</tool_calls>", ..JSON },
        &Self {
            open: "<minimax:tool_call>\n",
            head: r#"<invoke name="$name">"#,
            arguments: raw(r#"<parameter name="$key">"#, "</parameter>"),
            tail: "</invoke>",
            between: Some("\n"),
            close: "\n</minimax:tool_call>",
            ..JSON
        },
        // MiniCPM 5.
        &Self {
            open: r#"<function name=""#,
            head: r#"$name">"#,
            arguments: Arguments::Raw {
                key: r#"<param name="$key">"#,
                padding: ["<![CDATA[", "]]>"],
                close: "</param>",
            },
            tail: "</function>",
            ..JSON
        },
        // Kimi K2.
        &Self {
            open: "<|tool_calls_section_begin|>",
            head: "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
            tail: "<|tool_call_end|>",
            between: Some(""),
            close: "<|tool_calls_section_end|>",
            ..JSON
        },
        // Command.
        &Self {
            open: "<|START_ACTION|>~[\n    ",
            head: r#"{"tool_call_id": "$id", "tool_name": "$name", "parameters": "#,
            between: Some(",\n    "),
            close: "\n]<|END_ACTION|>",
            ..JSON
        },
        // Nemotron Nano 2; Apriel; Apertus; GigaChat 3.1; Functionary 3.1.
        &Self { open: "<TOOLCALL>~[", close: "]</TOOLCALL>", ..LIST },
        &Self { open: "<tool_calls>~[", close: "]</tool_calls>", ..LIST },
        &Self { open: "<|tools_prefix|>~[", head: r#"{"$name": "#, ends: &["<|tools_suffix|>"], ..LIST },
        &Self { open: "<|function_call|>", ..JSON },
        &Self { open: "<function=", head: "$name>", tail: "</function>", ..JSON },
        Self::LLAMA,
    ];

    /// All its patterns and marks.
    pub(super) fn frames(&self) -> Vec<&'static str> {
        let mut frames = vec![self.open, self.head, self.tail, self.between.unwrap_or_default(), self.close];
        match self.arguments {
            Arguments::Json => {}
            Arguments::Raw { key, close, .. } => frames.extend([key, close]),
            Arguments::Literals { key, syntax } => {
                frames.extend(syntax.quotes.iter().map(|it| it.mark).chain([key]))
            }
        }
        frames
    }
}
