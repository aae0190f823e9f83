//! A request's `options`, and the other fields that say how its reply is made.

use serde_json::{Value, json};
use surefoot::{Options, given, setting};

use crate::error::{ApiError, Result};
use crate::exchange::sampling;
use crate::fields::Fields;

/// These say how to load and run a model, or serve what is never done here, such as cutting a prompt. None can
/// change a result.
const HINTS: [&str; 16] = [
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "numa",
    "low_vram",
    "f16_kv",
    "use_mmap",
    "use_mlock",
    "logits_all",
    "vocab_only",
    "embedding_only",
    "draft_num_predict",
    "num_keep",
    "mirostat_eta",
    "mirostat_tau",
];

/// Ways of sampling that the library lacks, each with the value that turns it off.
const OTHER_SAMPLERS: [(&str, f64); 3] = [("mirostat", 0.0), ("tfs_z", 1.0), ("typical_p", 1.0)];

/// The settings of a reply. Some can be checked only when the model's context is known.
pub struct Settings {
    pub options: Options,
    pub has_schema: bool,
    context: Option<usize>,
    /// How many of the last tokens a penalty is asked to count, where there is one and that is not all.
    window: Option<usize>,
}

impl Settings {
    pub fn read(fields: &mut Fields, options: Options) -> Result<Self> {
        let logprobs = sampling::logprobs(fields)?;
        let schema = match fields.value("format") {
            Some(schema @ Value::Object(_)) => Some(schema),
            Some(format) if format == "json" => Some(json!({ "type": "object" })),
            Some(format) if format != "" => {
                return Err(fields.invalid("format", "must be \"json\" or a JSON Schema"));
            }
            _ => None,
        };
        // These only allow a prompt to be cut, which is never done.
        fields.flag("truncate")?;
        fields.flag("shift")?;
        fields.only("_debug_render_only", json!(false))?;
        let has_schema = schema.is_some();
        let options = given!(options, logprobs: logprobs, answer_schema: schema);
        let given = fields.value("options").unwrap_or_else(|| json!({}));
        let settings = Self::read_options(fields.inner("options", given)?, options)?;
        Ok(Self { has_schema, ..settings })
    }

    fn read_options(mut fields: Fields, options: Options) -> Result<Self> {
        fields.pass(&HINTS);
        for (name, off) in OTHER_SAMPLERS {
            if fields.take::<f64>(name, "a number")?.is_some_and(|value| value != off) {
                return Err(ApiError::unsupported(&fields.path(name), format!("is supported only as {off}")));
            }
        }
        // A negative seed asks for a new one each time.
        if fields.peek("seed").and_then(Value::as_f64).is_some_and(|seed| seed < 0.0) {
            fields.pass(&["seed"]);
        }
        let is_on = |(name, off)| fields.peek(name).and_then(Value::as_f64).is_some_and(|value| value != off);
        let penalties = [("repeat_penalty", 1.0), ("presence_penalty", 0.0), ("frequency_penalty", 0.0)];
        let has_penalty = penalties.into_iter().any(is_on);
        if fields.flag("penalize_newline")? == Some(false) && has_penalty {
            return Err(ApiError::unsupported(&fields.path("penalize_newline"), "is supported only as true"));
        }
        let mut options = sampling::read(&mut fields, options)?;
        options = sampling::stops(&mut fields, "stop", options)?;
        let window = match fields.integer("repeat_last_n", -1..=i64::MAX)? {
            None | Some(-1) => None,
            Some(0) => {
                options = options.repeat_penalty(1.0).presence_penalty(0.0).frequency_penalty(0.0);
                None
            }
            Some(tokens) if has_penalty => usize::try_from(tokens).ok(),
            // The model or the server may have a penalty of its own.
            Some(_) => fields.ignore("repeat_last_n").map(|()| None)?,
        };
        // Both -1 and -2 let the reply go on until the context is full.
        let tokens = fields.integer("num_predict", -2..=i64::MAX)?.and_then(|it| usize::try_from(it).ok());
        let context = fields.count("num_ctx", 0, usize::MAX)?;
        fields.finish()?;
        Ok(Self { options: given!(options, max_tokens: tokens), has_schema: false, context, window })
    }

    /// Refuses what a model with this `context` cannot do.
    pub fn check(&self, context: usize) -> Result<()> {
        if let Some(asked) = self.context.filter(|&asked| asked > context) {
            let fix = format!("Ask for no more, or start the server with a longer {}", setting("context"));
            let why = format!("is {asked}, and this model's context is {context}. {fix}");
            return Err(ApiError::invalid("options.num_ctx", why));
        }
        if self.window.is_some_and(|window| window < self.context.filter(|&it| it > 0).unwrap_or(context)) {
            let why = "is supported with a penalty only as -1 or 0: penalties count the whole context";
            return Err(ApiError::unsupported("options.repeat_last_n", why));
        }
        Ok(())
    }
}
