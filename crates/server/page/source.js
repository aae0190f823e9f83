// Replies from the server that sent this page. The browser demo has a file of its own in this one's place.
/** @import { Source } from "./types.d.ts" */
/** @typedef {{ id: string, memory: number }[]} Placement */
import { start } from "./app.js";
import { element, part, say, size, updateChildren } from "./dom.js";
import { complain, fitted, said } from "./problems.js";
import { preference } from "./store.js";

/** Models come and go, and are loaded and unloaded. */
const LIST_MILLISECONDS = 3000;
const ADVICE = "Choose another model, or see what the server has printed.";

const choice = element("select", { "aria-label": "Model", hidden: true });
const keyField = element("input", { type: "password", pattern: "[ -~]+", required: true, autocomplete: "off" });
const unlock = element("form", { hidden: true }, element("label", {}, "API key", keyField), element("button", { type: "submit" }, "Unlock"));

/** What the server lists of each model that generates. @type {any[]} */
let models = [];
/** Why there is no list now. */
let fault = "The list of models has not come yet.";
/** @type {string} */
let chosen = "";
/** It lasts as long as the tab. @type {string} */
let key = preference("key", undefined, "sessionStorage") ?? "";

/** The server's words, for the page. @param {{ message: string, code?: string, param?: string }} error @param {string} model */
function refusal({ message, code, param }, model) {
  const isAboutImage = code === "unsupported_parameter" && param?.startsWith("messages") && message.includes("an image");
  const own = {
    no_chat_template: `${model} cannot chat, because it has no chat template. Choose another model, such as one called Instruct.`,
    model_not_found: `The server no longer has ${model}. Choose another model.`,
  };
  const blind = `${model} cannot see images here. Choose a model that can, or edit the message to remove the image.`;
  const words = isAboutImage ? blind : (own[/** @type {keyof typeof own} */ (code)] ?? fitted(message, ADVICE));
  return new Error(words, { cause: code });
}

/** Fetches from the server, and throws if it refuses. @param {string} path @param {RequestInit} options @param {string} model */
async function call(path, options, model = chosen) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (response.status === 401) unlock.hidden = false;
  if (response.ok) return response;
  if (response.status === 401) throw new Error(key ? "The server does not accept this API key." : "This server needs its API key.");
  const body = await response.json().catch(() => null);
  throw refusal(body?.error ?? { message: `The server answers with status ${response.status}.` }, model);
}

/** The JSON of each server-sent event, up to the one that ends the stream. @param {Response} response @param {string} model */
async function* events(response, model) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value } = (await reader?.read().catch(() => undefined)) ?? {};
    if (value === undefined) throw new Error("The connection was lost before the reply ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw refusal(event.error, model);
      yield event;
    }
  }
}

/** @param {{ device: { id: string, name: string }, placement: Placement }} model */
function placed({ device, placement }) {
  return placement.length > 1 ? placement.map(({ id, memory }) => `${id} (${size(memory)})`).join(" + ") : `${device.id} (${device.name})`;
}

/** @param {any} model */
function status(model) {
  if (!model?.loaded) return model ? "This model loads with the first message." : "";
  const { device, placement, memory, context } = model;
  const free = placement.length === 1 && memory.total && `${size(memory.free)} of ${size(memory.total)} free`;
  const facts = [placed(model), device.kernels, `weights ${size(memory.weights)}`, `cache ${size(memory.cache)}`, free, `context ${context}`];
  return facts.filter(Boolean).join(" · ");
}

function drawModels() {
  const listed = (/** @type {string} */ name) => models.find(({ id }) => id === name);
  chosen ||= (listed(preference("model")) ?? models.find(({ loaded }) => loaded) ?? models[0])?.id ?? "";
  const model = listed(chosen);
  // No other model takes the place of one that has gone.
  const gone = chosen && !model ? [element("option", { value: chosen }, `${chosen} (not on this server)`)] : [];
  updateChildren(choice, [...gone, ...models.map(({ id }) => element("option", { value: id }, id))]);
  if (choice.value !== chosen) choice.value = chosen;
  choice.hidden = models.length === 0;
  /** @type {{ problem: Record<string, string> }[]} */
  const passedOver = model?.passed_over ?? [];
  const warnings = passedOver.map(({ problem: { what, why, fix } }) => fitted(`${what}: ${why}. ${fix}`, "The server has printed a remedy."));
  say("#warnings", fault || warnings.join("\n"));
  say("#status", fault ? "" : status(model));
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models", { signal: AbortSignal.timeout(10 * LIST_MILLISECONDS) })).json();
    unlock.hidden = true;
    models = data.filter((/** @type {{ task: string }} */ { task }) => task === "generate");
    fault = models.length > 0 ? "" : "This server has no model that chats. On its machine, run surefoot to see some that fit, and pull one.";
  } catch (error) {
    fault = said(error);
  }
  drawModels();
}

/** @type {Source["write"]} */
async function stream({ messages, sampling, think }, reply, signal) {
  const body = { model: reply.model, messages, ...sampling, reasoning_effort: think, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal }, reply.model);
  let reason = "";
  for await (const event of events(response, reply.model)) {
    const { delta, finish_reason: finish } = event.choices[0] ?? {};
    reply.thinking += delta?.reasoning_content ?? "";
    reply.text += delta?.content ?? "";
    if (finish) [reason, reply.placement, reply.speed] = [finish, placed(event), event.timings.decode ?? undefined];
    if (event.usage) [reply.tokens, reply.used] = [event.usage.completion_tokens, event.usage.total_tokens];
  }
  reply.end = reason !== "length" ? "stop" : reply.tokens === sampling.max_tokens ? "length" : "context";
}

part("#choice").append(choice);
part("#panel").append(unlock);
choice.addEventListener("change", () => {
  chosen = preference("model", choice.value);
  drawModels();
});
unlock.addEventListener("submit", async (event) => {
  event.preventDefault();
  key = preference("key", keyField.value.trim(), "sessionStorage");
  complain("");
  await listModels();
  if (unlock.hidden && [keyField, document.body].some((it) => it === document.activeElement)) part("#message").focus();
});
setInterval(() => document.hidden || listModels(), LIST_MILLISECONDS);
addEventListener("focus", listModels);

await listModels();
if (!unlock.hidden && document.activeElement === document.body) keyField.focus();
await start({
  takesImages: true,
  model() {
    if (models.length === 0) throw new Error(fault);
    return chosen;
  },
  prefer(model) {
    chosen = model;
    drawModels();
  },
  async write(request, reply, signal) {
    try {
      await stream(request, reply, signal);
    } catch (error) {
      if (!(error instanceof Error) || error.cause !== "context_length_exceeded") throw error;
      reply.end = "context";
    } finally {
      // The model may have been loaded only now. A server that hangs must not hold up a stop.
      await Promise.race([listModels(), new Promise((resolve) => setTimeout(resolve, 500))]);
      const model = models.find(({ id, loaded }) => id === reply.model && loaded);
      reply.context = model?.context;
      if (model && (reply.text || reply.thinking)) reply.placement ??= placed(model);
    }
  },
});
