//! `/api/chat` and `/api/generate`: from a request to an exchange.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use surefoot::{Message, Task, Tool, serving};

use super::history::History;
use super::messages;
use super::options::Settings;
use super::output::{Output, Route};
use super::target::Target;
use crate::app::App;
use crate::error::{ApiError, Result, quoted};
use crate::exchange::tools::MOST_TOOLS;
use crate::exchange::{Exchange, Names, Subject};
use crate::fields::{Fields, Input};
use crate::models::{Lease, Offer};

struct Request {
    /// `None` only loads or unloads the model.
    subject: Option<Subject>,
    route: Route,
    settings: Settings,
    think: Option<Value>,
    is_streamed: bool,
    /// What nobody has read.
    fields: Fields,
}

pub async fn chat(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    answer(&app, fields, Request::read_chat).await
}

pub async fn generate(State(app): State<Arc<App>>, fields: Fields) -> Result<Response> {
    answer(&app, fields, Request::read_generate).await
}

async fn answer(
    app: &App,
    mut fields: Fields,
    read: fn(Request, &Offer) -> Result<Request>,
) -> Result<Response> {
    let mut target = Target::read(&mut fields, &app.models)?;
    let offer = Arc::clone(&target.offer);
    let prepare = move || read(Request::new(Settings::read(&mut fields, offer.options())?, fields)?, &offer);
    let mut request = app.queue.prepare(prepare).await?;
    let Some(subject) = request.subject.take() else { return load_or_unload(app, target, request).await };
    target.offer.require(Task::Generate)?;
    // The lease is held until the exchange has its own.
    let lease = target.lease(app).await?;
    let (held, offer) = (lease.clone(), Arc::clone(&target.offer));
    let finish = move || {
        let (subject, avoids_thinking) = request.fit(subject, &held)?;
        let Request { route, settings, is_streamed, fields, .. } = request;
        fields.finish()?;
        let names = Names { schema: settings.has_schema.then_some("format"), effort: "think" };
        let exchange = Exchange::new(offer, subject, settings.options, names);
        Ok((Exchange { avoids_thinking, is_streamed, ..exchange }, route))
    };
    let (exchange, route) = app.queue.prepare(finish).await?;
    let started = Arc::new(exchange).start(app).await?;
    drop(lease);
    started.respond(|head| Output::new(target, route, head.provenance)).await
}

async fn load_or_unload(app: &App, mut target: Target, request: Request) -> Result<Response> {
    request.fields.finish()?;
    if !target.keep_alive.is_some_and(|time| time.is_zero()) {
        let lease = target.lease(app).await?;
        if target.offer.task == Task::Generate {
            request.settings.check(lease.model().context())?;
        }
        return Ok(
            Output::new(target, request.route, lease.provenance()).without_reply("load", request.is_streamed)
        );
    }
    if !target.offer.is_on_demand {
        let why = format!(
            "cannot unload {}, which stays loaded while the server runs. To have models come and go, serve their folder, or name none",
            quoted(&target.offer.name)
        );
        return Err(ApiError::unsupported("keep_alive", why));
    }
    app.models.release(&target.offer).await;
    Ok(Output::new(target, request.route, Default::default()).without_reply("unload", request.is_streamed))
}

impl Request {
    fn new(settings: Settings, mut fields: Fields) -> Result<Self> {
        let think = fields.value("think");
        if think.as_ref().is_some_and(|think| !think.is_boolean() && !think.is_string()) {
            return Err(
                fields.invalid("think", "must be true, false, or a level such as low, medium or high")
            );
        }
        if fields.text("template")?.is_some_and(|template| !template.is_empty()) {
            let why = "is not supported. Send the text that it would give as 'prompt', with 'raw'";
            return Err(ApiError::unsupported("template", why));
        }
        let is_streamed = fields.flag("stream")?.unwrap_or(true);
        Ok(Self { subject: None, route: Route::Chat, settings, think, is_streamed, fields })
    }

    fn read_chat(mut self, offer: &Offer) -> Result<Self> {
        let tools = self.fields.list("tools", MOST_TOOLS, Tool::read)?;
        let (messages, continues) = messages::read(&mut self.fields, offer)?;
        if continues && self.settings.has_schema {
            return Err(ApiError::unsupported(
                "format",
                "cannot hold a reply that the last message has begun",
            ));
        }
        self.settings.options = self.settings.options.tools(tools).continue_reply(continues);
        Ok(Self { subject: (!messages.is_empty()).then_some(Subject::Chat(messages)), ..self })
    }

    fn read_generate(mut self, offer: &Offer) -> Result<Self> {
        let fields = &mut self.fields;
        let images = messages::images(fields, offer)?;
        fields.only("suffix", json!(""))?;
        let (prompt, is_raw) =
            (fields.text("prompt")?.unwrap_or_default(), fields.flag("raw")? == Some(true));
        let mut history = History::read(fields)?;
        if prompt.is_empty() && images.is_empty() {
            return Ok(Self { route: Route::Generate(None), ..self });
        }
        if is_raw {
            if !history.is_empty() || !images.is_empty() {
                return Err(fields.invalid("raw", "cannot be used with 'system', 'context' or 'images'"));
            }
            return Ok(Self {
                subject: Some(Subject::Raw(Input::Text(prompt))),
                route: Route::Generate(None),
                ..self
            });
        }
        let messages = history.ask(prompt, images);
        Ok(Self { subject: Some(Subject::Chat(messages)), route: Route::Generate(Some(history)), ..self })
    }

    /// Settles what depends on the model. Gives the subject, and whether thinking is to be avoided.
    fn fit(&mut self, subject: Subject, lease: &Lease) -> Result<(Subject, bool)> {
        let model = lease.generator()?;
        self.settings.check(model.context())?;
        let is_lone = |messages: &[Message]| {
            matches!(messages, [only] if only.images().len() == 0) && matches!(self.route, Route::Generate(_))
        };
        let subject = match subject {
            // As in Ollama, a base model continues the prompt.
            Subject::Chat(messages)
                if is_lone(&messages) && !serving::has_template(model, lease.offer().adapter) =>
            {
                self.route = Route::Generate(None);
                Subject::Raw(Input::Text(messages[0].content().into()))
            }
            subject => subject,
        };
        let Some(think) = self.think.take() else { return Ok((subject, false)) };
        let abilities = match subject {
            Subject::Chat(_) => Some(model.chat_abilities(&lease.offer().options())?).filter(|it| it.thinks),
            Subject::Raw(_) => None,
        };
        let is_off = think == false || think == "none";
        let options = std::mem::take(&mut self.settings.options);
        self.settings.options = match (abilities, think.as_str()) {
            (Some(abilities), _) if is_off && !abilities.can_skip_thinking => {
                self.fields.ignore("think=false").map(|()| options)?
            }
            _ if is_off => options,
            (None, _) => {
                let why = "needs a model that thinks, and a prompt that goes through its chat template";
                return Err(ApiError::unsupported("think", why));
            }
            (Some(_), Some(level)) => options.reasoning_effort(level),
            (Some(abilities), None) if abilities.can_skip_thinking => options.think(true),
            (Some(_), None) => options,
        };
        Ok((subject, is_off))
    }
}
